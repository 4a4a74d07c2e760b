// One nowait region copies many structs, and another reads one of the later copies with no dependence.
// finding: race
// needs: check
#ifdef FIXED
#define ORDER depend(inout : to)
#else
#define ORDER
#endif

enum { N = 40000 };
static struct {
  double values[5];
} from[N], to[N];

int main(void) {
  double seen = 1;
#pragma omp target data map(to : from, to)
  {
#pragma omp target nowait ORDER
    for (int i = 0; i < N; i++) to[i] = from[i]; // FAULT
#pragma omp target nowait map(from : seen) ORDER
    seen = to[N - 100].values[2]; // FAULT
#pragma omp taskwait
  }
  return seen != 0;
}
