// The fault is inside the C library, on a pointer that the kernel passed it.
// finding: host-pointer-on-device
// n: 7
// needs: run
#include <string.h>

int main(void) {
  char *name = strdup("device");
  size_t len = 0;
#ifdef FIXED
#pragma omp target map(from : len) map(to : name[0 : 7])
#else
#pragma omp target map(from : len)
#endif
  len = strlen(name); // FAULT
  return len != 6;
}
