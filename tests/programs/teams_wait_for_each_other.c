// A GPU keeps this many teams resident, so they can meet at a barrier of the program's own.
#include "check.h"

static void meet(int teams, int threads) {
  int arrived = 0, passed = 0;
#pragma omp target teams num_teams(teams) thread_limit(threads) map(arrived, passed)
#pragma omp parallel
  {
    if (omp_get_thread_num() == 0) {
#pragma omp atomic
      arrived++;
      for (int seen = 0; seen < teams;) {
#pragma omp atomic read
        seen = arrived;
      }
    }
#pragma omp barrier
#pragma omp atomic
    passed++;
  }
  CHECK(passed == teams * threads);
}

int main(void) {
  meet(8, 32);
  meet(64, 1);
  puts("ok");
}
