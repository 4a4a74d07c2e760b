// The clause names the pointer, and not a section of its data.
// finding: host-pointer-on-device
// needs: run
// help: write `map(p[0:n])` in its place
// n: 8
#include <stdlib.h>

int main(void) {
  int *p = calloc(8, sizeof *p);
#ifdef FIXED
#pragma omp target map(p[0 : 8])
#else
#pragma omp target map(p)
#endif
  p[3] = 1; // FAULT
  return p[3] != 1;
}
