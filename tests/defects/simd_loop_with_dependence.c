// Each iteration of a `simd` loop needs the one before it.
// Only GCC's optimised code gives the iterations to different lanes.
// finding: race
// needs: gpu check -O2
// compiler: gcc
// variable: sums
// help: the loop cannot be parallel
int main(void) {
  static int sums[64];
#pragma omp target map(tofrom : sums)
#ifndef FIXED
#pragma omp simd
#endif
  for (int i = 1; i < 64; i++) sums[i] = sums[i - 1] + i; // FAULT
  return sums[63] != 2016;
}
