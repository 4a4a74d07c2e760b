// A home-made barrier across more teams than a GPU runs at once.
// finding: deadlock
// needs: gpu
// help: do the rest in a second kernel
#include <omp.h>

int main(void) {
  int arrived = 0, seen_by_last = 0;
#pragma omp target teams num_teams(60000) thread_limit(64) map(tofrom : arrived)
#pragma omp parallel num_threads(1)
  {
#pragma omp atomic
    arrived++;
#ifndef FIXED
    int seen;
    do {
#pragma omp atomic read
      seen = arrived;                     // FAULT
    } while (seen < omp_get_num_teams()); // FAULT
#endif
  }
#pragma omp target map(to : arrived) map(from : seen_by_last)
  seen_by_last = arrived;
  return seen_by_last < 1;
}
