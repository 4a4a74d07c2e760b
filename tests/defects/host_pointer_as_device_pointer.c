// `is_device_ptr` is given a pointer to the host's data.
// finding: host-pointer-on-device
// needs: run
// help: use `map(p[0:n])` in place of the clause that names it
// n: 8
#include <stdlib.h>

int main(void) {
  int *p = calloc(8, sizeof *p);
#ifdef FIXED
#pragma omp target map(p[0 : 8])
#else
#pragma omp target is_device_ptr(p)
#endif
  p[3] = 1; // FAULT
  return p[3] != 1;
}
