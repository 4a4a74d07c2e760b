// The first kernel that uses threads comes when libomp's helpers for `nowait` are at work already.
#include <unistd.h>

#include "check.h"

enum { N = 64, ROUNDS = 4 };

int main(void) {
  int first = 0, a[N] = {0};
#pragma omp target nowait map(tofrom : first)
  first++;
#pragma omp taskwait
  for (int round = 0; round < ROUNDS; round++) {
#pragma omp target teams distribute parallel for map(tofrom : a)
    for (int i = 0; i < N; i++) a[i]++;
    usleep(10000);
#pragma omp target teams distribute parallel for nowait map(tofrom : a)
    for (int i = 0; i < N; i++) a[i]++;
#pragma omp taskwait
  }
  CHECK(first == 1 && a[0] == 2 * ROUNDS && a[N - 1] == 2 * ROUNDS);
  puts("ok");
}
