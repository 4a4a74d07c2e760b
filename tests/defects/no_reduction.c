// Every thread adds to one sum.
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
  long sum = 0;
#pragma omp target teams distribute parallel for map(tofrom : sum) SUM
  for (int i = 0; i < 1000; i++) sum += i; // FAULT
  return sum != 499500;
}
