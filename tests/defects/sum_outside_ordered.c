// A running sum needs the sum before it, but is not in the loop's `ordered` region.
// LLVM gives all iterations of such a loop to one thread.
// finding: race
// needs: gpu check
// compiler: gcc
// variable: sums
int main(void) {
  static int sums[65];
#pragma omp target parallel for ordered schedule(static, 1) num_threads(8) map(tofrom : sums)
  for (int i = 1; i <= 64; i++) {
#ifdef FIXED
#pragma omp ordered
#endif
    sums[i] = sums[i - 1] + i; // FAULT
  }
  return sums[64] != 2080;
}
