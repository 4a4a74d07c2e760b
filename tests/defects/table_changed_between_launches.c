// The host changes one entry of a table that many launches have already read.
// finding: stale-read
// needs: check
// variable: table[0:N]
#include <stdlib.h>

enum { N = 10000 };

int main(void) {
  double *table = calloc(N, sizeof *table), sum = 0;
#pragma omp target data map(to : table[0 : N])
  for (int round = 0; round < 4; round++) {
    if (round == 3) {
      table[N / 2] = 1;
#ifdef FIXED
#pragma omp target update to(table[0 : N])
#endif
    }
#pragma omp target teams distribute parallel for reduction(+ : sum)
    for (int i = 0; i < N; i++) sum += table[i]; // FAULT
  }
  return sum != 1;
}
