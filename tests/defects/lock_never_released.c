// One path leaves a loop's body without releasing its lock.
// LLVM's locks for NVIDIA's GPUs keep no thread out.
// finding: deadlock
// needs: gpu
// compiler: gcc
// help: release the lock on every path
#include <omp.h>

int main(void) {
  int count = 0;
  omp_lock_t lock;
#pragma omp target map(alloc : lock) map(tofrom : count)
  {
    omp_init_lock(&lock);
    for (int i = 0; i < 8; i++) {
      omp_set_lock(&lock); // FAULT
      if (i == 3) {
#ifdef FIXED
        omp_unset_lock(&lock);
#endif
        continue;
      }
      count++;
      omp_unset_lock(&lock);
    }
  }
  return count != 7;
}
