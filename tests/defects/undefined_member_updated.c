// The kernel adds to a member that was never copied in, at an offset where padding could lie.
// finding: uninitialized-read
// needs: check
#include <stdlib.h>

int main(void) {
  struct { int id, total; } *sum = calloc(1, sizeof *sum);
#ifdef FIXED
#pragma omp target map(tofrom : sum[0 : 1])
#else
#pragma omp target map(from : sum[0 : 1])
#endif
  sum->total += 1; // FAULT
  return sum->total != 1;
}
