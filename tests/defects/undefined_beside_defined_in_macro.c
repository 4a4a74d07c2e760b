// Two reads share one line and column, as those of a struct's copy do, and only one is of written data.
// finding: uninitialized-read
// needs: check
// help: target update to(a)
#define LARGER(x, y) ((x) > (y) ? (x) : (y))
#ifdef FIXED
#define HOW to
#else
#define HOW alloc
#endif

int main(void) {
  int a[2] = {1, 2}, largest = 0;
#pragma omp target data map(HOW : a)
  {
#pragma omp target update to(a[0 : 1])
#pragma omp target map(from : largest)
    largest = LARGER(a[0], a[1]); // FAULT
  }
  return largest != 2;
}
