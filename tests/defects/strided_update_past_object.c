// A strided section reaches past the end of what `malloc` has given.
// finding: out-of-bounds
// needs: check
// help: shorten the section
#include <stdlib.h>

#ifdef FIXED
#define COUNT 8
#else
#define COUNT 9
#endif

int main(void) {
  double *p = calloc(16, sizeof *p);
#pragma omp target data map(alloc : p[0 : 16])
  {
#pragma omp target update to(p[0 : COUNT : 2]) // FAULT
  }
}
