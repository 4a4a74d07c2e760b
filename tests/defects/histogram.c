// Threads count into the same bins without an atomic.
// finding: race
// needs: gpu check
// variable: bins
// help: #pragma omp atomic
int main(void) {
  int bins[10] = {0};
#pragma omp target teams distribute parallel for map(tofrom : bins)
  for (int i = 0; i < 1000; i++) {
#ifdef FIXED
#pragma omp atomic
#endif
    bins[i * 7 % 10]++; // FAULT
  }
  return bins[3] != 100;
}
