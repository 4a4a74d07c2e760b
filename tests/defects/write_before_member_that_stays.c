// A kernel writes before data that is no argument of its own, and that is never unmapped.
// finding: out-of-bounds
// needs: run
// help: widen `s.a[0:12]`
#include <stdlib.h>

#ifdef FIXED
#define FIRST 0
#else
#define FIRST -5
#endif

int main(void) {
  struct { int *a; } s = {(int *)calloc(32, sizeof(int)) + 8};
#pragma omp target enter data map(to : s, s.a[0 : 12]) // GUARD
#pragma omp target
  s.a[FIRST] = 1; // FAULT
}
