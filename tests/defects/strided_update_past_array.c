// The length of a strided section counts elements that are selected, so this one is twice its array.
// finding: out-of-bounds
// needs: run
// help: shorten the section
// variable: a
#ifdef FIXED
#define COUNT 8
#else
#define COUNT 16
#endif

int main(void) {
  double a[16] = {0};
#pragma omp target data map(alloc : a)
  {
#pragma omp target update to(a[0 : COUNT : 2]) // FAULT
  }
}
