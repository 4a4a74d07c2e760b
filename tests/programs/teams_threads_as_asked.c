// Parallel regions get the threads that their clauses ask for, and each thread knows its team.
#include "check.h"

enum { TEAMS = 5, THREADS = 32, N = TEAMS * THREADS };

int main(void) {
  int threads = 0;
#pragma omp target parallel num_threads(128) map(threads)
  if (omp_get_thread_num() == 127) threads = omp_get_num_threads();
  CHECK(threads == 128);

  // A combined loop keeps all its threads if the program looks at them, also when it is run again.
  for (int round = 0; round < 2; round++) {
    int owner[N];
#pragma omp target teams distribute parallel for num_teams(TEAMS) thread_limit(THREADS) \
    dist_schedule(static, THREADS) schedule(static, 1) map(from : owner)
    for (int i = 0; i < N; i++) owner[i] = omp_get_team_num() * THREADS + omp_get_thread_num();
    for (int i = 0; i < N; i++) CHECK(owner[i] == i);
  }

  int in_task[N], in_nested[N], limit[N];
#pragma omp target teams num_teams(TEAMS) thread_limit(THREADS) map(from : in_task, in_nested, limit)
#pragma omp parallel
  {
    int own = omp_get_team_num() * THREADS + omp_get_thread_num();
    limit[own] = omp_get_thread_limit();
#pragma omp parallel num_threads(2)
    in_nested[own] = 100 * omp_get_team_num() + 10 * omp_get_level() + omp_get_num_threads();
#pragma omp task firstprivate(own)
    in_task[own] = 100 * omp_get_team_num() + omp_get_num_teams();
  }
  for (int i = 0; i < N; i++) {
    CHECK(limit[i] == THREADS);
    CHECK(in_nested[i] == 100 * (i / THREADS) + 21 && in_task[i] == 100 * (i / THREADS) + TEAMS);
  }
  puts("ok");
}
