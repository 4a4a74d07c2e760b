// A team raises its flag before it has written the data that the flag announces.
// finding: race
// needs: gpu check
// variable: data
#include <omp.h>

int main(void) {
  int data[1] = {0}, is_ready = 0, received = 0;
#pragma omp target teams num_teams(2) map(tofrom : data, is_ready, received)
#pragma omp parallel num_threads(1)
  if (omp_get_team_num() == 0) {
#ifdef FIXED
    data[0] = 7;
#endif
#pragma omp flush
#pragma omp atomic write
    is_ready = 1;
#ifndef FIXED
#pragma omp flush
    data[0] = 7; // FAULT
#endif
  } else {
    for (int seen = 0; !seen;) {
#pragma omp atomic read
      seen = is_ready;
    }
#pragma omp flush
    received = data[0]; // FAULT
  }
  return received != 7;
}
