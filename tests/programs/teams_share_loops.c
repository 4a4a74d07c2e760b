// Every form of `distribute` runs each iteration once, on the team that OpenMP names for it. The
// program never asks for a thread's number, so its combined loops may run on fewer threads.
#include "check.h"

enum { N = 1003, TEAMS = 7, MANY = 200000 };
static int visits[N], team[N];

static void each_once(void) {
  for (int i = 0; i < N; i++) {
    CHECK(visits[i] == 1);
    visits[i] = 0;
  }
}

#if defined(__NVPTX__) || defined(__AMDGCN__)
#define COMPILED_FOR_GPU 1
#else
#define COMPILED_FOR_GPU 0
#endif

static int is_gpu(void) {
  int answer;
#pragma omp target map(from : answer)
  answer = COMPILED_FOR_GPU;
  return answer;
}

int main(void) {
  int last = -1;
#pragma omp target teams distribute num_teams(TEAMS) lastprivate(last) map(visits, team, last)
  for (int i = 0; i < N; i++) visits[i]++, team[i] = omp_get_team_num(), last = i;
  each_once();
  CHECK(last == N - 1);

#pragma omp target teams distribute num_teams(TEAMS) dist_schedule(static, 5) map(visits, team)
  for (unsigned i = N; i > 0; i--) visits[N - i]++, team[N - i] = omp_get_team_num();
  each_once();
  for (int i = 0; i < N; i++) CHECK(team[i] == i / 5 % TEAMS);

#pragma omp target teams distribute parallel for num_teams(TEAMS) thread_limit(32) \
    dist_schedule(static, 64) schedule(dynamic, 3) map(visits, team)
  for (long i = 0; i < 3 * N; i += 3) visits[i / 3]++, team[i / 3] = omp_get_team_num();
  each_once();
  for (int i = 0; i < N; i++) CHECK(team[i] == i / 64 % TEAMS);

  // More teams than iterations.
#pragma omp target teams distribute parallel for num_teams(2 * N) map(visits)
  for (unsigned long i = 0; i < N; i++) visits[i]++;
  each_once();

#pragma omp target teams loop num_teams(TEAMS) collapse(2) map(visits)
  for (int i = 0; i < 17; i++)
    for (int j = 0; j < 59; j++) visits[59 * i + j]++;
  each_once();

  long sum = 5, largest = 0;
#pragma omp target teams distribute parallel for num_teams(10000) thread_limit(256) \
    reduction(+ : sum) reduction(max : largest)
  for (long i = 0; i < 10000 * 256; i++) sum += i, largest = i > largest ? i : largest;
  CHECK(sum == 5 + 2560000L * 2559999 / 2 && largest == 2559999);

  sum = 0;
#pragma omp target teams num_teams(MANY) reduction(+ : sum)
  sum += omp_get_team_num() + (omp_get_num_teams() == MANY);
  CHECK(sum == (long)MANY * (MANY + 1) / 2);

  // This region is no combined loop, and counts its threads without asking for their numbers.
  int threads = 0;
#pragma omp target teams distribute num_teams(TEAMS) thread_limit(32) map(threads, visits)
  for (int i = 0; i < 17; i++) {
#pragma omp parallel
    {
#pragma omp atomic
      threads++;
#pragma omp for nowait
      for (int j = 0; j < 59; j++) visits[59 * i + j]++;
    }
  }
  each_once();
  // On a GPU, clang's limit also counts the warp that runs a team's serial code, unless the
  // optimiser has done away with that warp. Each team is then left with one thread.
  CHECK(threads == 17 * 32 || (is_gpu() && threads == 17));
  puts("ok");
}
