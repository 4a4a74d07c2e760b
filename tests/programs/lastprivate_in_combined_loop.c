// A combined loop keeps the value of its last iteration, also with more teams than iterations.
#include "check.h"

enum { N = 1003 };

int main(void) {
  int last = -1;
#pragma omp target teams distribute parallel for num_teams(2 * N) lastprivate(last) map(last)
  for (unsigned long i = 0; i < N; i++) last = i;
  CHECK(last == N - 1);
  puts("ok");
}
