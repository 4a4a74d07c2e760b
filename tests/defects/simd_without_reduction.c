// The threads and the lanes of a `simd` loop all add to one sum.
// finding: race
// needs: gpu check
// variable: sum
// help: reduction(+: sum)
#ifdef FIXED
#define SUM reduction(+ : sum)
#else
#define SUM
#endif

int main(void) {
  int sum = 0;
#pragma omp target teams distribute parallel for simd map(tofrom : sum) SUM
  for (int i = 0; i < 1000; i++) sum = sum + i % 7; // FAULT
  return sum != 2997;
}
