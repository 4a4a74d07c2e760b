// Each team takes a lock of its own around a count that all of them change.
// LLVM's locks for NVIDIA's GPUs keep no thread out.
// finding: race
// needs: gpu check
// compiler: gcc
// variable: count
#include <omp.h>

int main(void) {
  int count[2] = {0};
  omp_lock_t locks[4];
#pragma omp target data map(alloc : locks) map(tofrom : count)
  {
#pragma omp target
    for (int i = 0; i < 4; i++) omp_init_lock(&locks[i]);
#pragma omp target teams distribute num_teams(4)
    for (int team = 0; team < 4; team++) {
#ifdef FIXED
      omp_lock_t *lock = &locks[0];
#else
      omp_lock_t *lock = &locks[team];
#endif
      omp_set_lock(lock);
      count[1] = 2 * count[1] + 1; // FAULT
      omp_unset_lock(lock);
    }
  }
  return count[1] != 15;
}
