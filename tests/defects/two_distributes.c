// Teams do not wait for each other between two loops.
// finding: race
// needs: gpu check
// variable: a
// help: two kernels
int main(void) {
  static int a[200], b[200];
#pragma omp target data map(alloc : a) map(from : b)
  {
#ifdef FIXED
#pragma omp target teams distribute
    for (int i = 0; i < 200; i++) a[i] = i;
#pragma omp target teams distribute
    for (int i = 0; i < 200; i++) b[i] = a[199 - i];
#else
#pragma omp target teams
    {
#pragma omp distribute
      for (int i = 0; i < 200; i++) a[i] = i; // FAULT
#pragma omp distribute
      for (int i = 0; i < 200; i++) b[i] = a[199 - i]; // FAULT
    }
#endif
  }
  return b[0] != 199;
}
