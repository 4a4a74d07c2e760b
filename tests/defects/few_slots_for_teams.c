// An array has a slot for each core of a CPU, and a GPU has more teams.
// finding: out-of-bounds
// needs: gpu
#include <omp.h>

#ifdef FIXED
#define LIMIT num_teams(16)
#else
#define LIMIT
#endif

int main(void) {
  int rows[16] = {0}, sum = 0;
#pragma omp target teams distribute map(tofrom : rows) LIMIT // FOLDED
  for (int i = 0; i < 1000; i++) rows[omp_get_team_num()]++; // FAULT
  for (int i = 0; i < 16; i++) sum += rows[i];
  return sum != 1000;
}
