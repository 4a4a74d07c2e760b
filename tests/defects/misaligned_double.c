// A header of four bytes leaves the number after it misaligned. An x86-64 host does not mind.
// finding: misaligned-access
// needs: gpu
#include <stdlib.h>

#ifdef FIXED
#define HEADER 8
#else
#define HEADER 4
#endif

int main(void) {
  char *packet = calloc(16, 1);
  double *number = (double *)(packet + HEADER);
#pragma omp target map(tofrom : packet[0 : 16])
  *(volatile double *)(packet + HEADER) = 1.5; // FAULT
  return *number != 1.5;
}
