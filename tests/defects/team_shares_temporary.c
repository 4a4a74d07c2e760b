// A team's threads share a temporary that is declared above their loop.
// finding: race
// needs: gpu check -O0
// variable: t
// help: private(t)
#ifdef FIXED
#define OWN private(t)
#else
#define OWN
#endif

int main(void) {
  static double a[8][100];
#pragma omp target teams distribute map(from : a)
  for (int row = 0; row < 8; row++) {
    double t;
#pragma omp parallel for OWN
    for (int i = 0; i < 100; i++) {
      t = i * 0.5;       // FAULT
      t += row;          // FAULT
      a[row][i] = t * t; // FAULT
    }
  }
  return a[1][10] != 36;
}
