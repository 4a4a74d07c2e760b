// The host writes a local variable that a nowait region reads. A task ends in between, which frees
// the task's part of the stack, but not the part just above it where the variable lies.
// finding: race
// needs: check
#include <unistd.h>

int main(void) {
  int input = 1;
#pragma omp target nowait map(to : input)
  { volatile int seen = input; }
#ifdef FIXED
#pragma omp taskwait
#endif
  usleep(300000);
#pragma omp task if (0)
  usleep(1);
  *(volatile int *)&input = 2; // FAULT
#pragma omp taskwait
  return 0;
}
