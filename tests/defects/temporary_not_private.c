// A temporary that is declared outside the loop is shared by the threads.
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
  static double a[1000];
  double t;
#pragma omp target map(from : a)
#pragma omp teams distribute parallel for OWN
  for (int i = 0; i < 1000; i++) {
    t = i * 0.5;  // FAULT
    a[i] = t * t; // FAULT
  }
  return a[10] != 25;
}
