// The index of an inner loop is declared at the top of the function.
// finding: race
// needs: gpu check -O0
// variable: j
// help: private(j)
#ifdef FIXED
#define OWN private(j)
#else
#define OWN
#endif

int main(void) {
  static int a[64][8];
  int i, j;
#pragma omp target map(from : a)
#pragma omp teams distribute parallel for OWN
  for (i = 0; i < 64; i++)
    for (j = 0; j < 8; j++) a[i][j & 7] = i; // FAULT
  return a[63][7] != 63;
}
