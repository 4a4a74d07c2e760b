// Threads count atomically, and read the count meanwhile with a plain load.
// finding: race
// needs: gpu check
// variable: count
int main(void) {
  static int seen[256];
  int count = 0;
#pragma omp target teams distribute parallel for map(tofrom : count) map(from : seen)
  for (int i = 0; i < 256; i++) {
#pragma omp atomic // FAULT
    count++; // FAULT
#ifdef FIXED
#pragma omp atomic read
    seen[i] = count;
#else
    seen[i] = count; // FAULT
#endif
  }
  return count != 256 || seen[9] < 1;
}
