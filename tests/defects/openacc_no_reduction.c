// Every gang adds to one sum.
// finding: race
// needs: gpu check
// compiler: gcc
// variable: sum
// help: reduction(+: sum)
#ifdef FIXED
#define SUM reduction(+ : sum)
#else
#define SUM
#endif

int main(void) {
  long sum = 0;
#pragma acc parallel loop gang worker vector copy(sum) SUM
  for (int i = 0; i < 1000; i++) sum += i; // FAULT
  return sum != 499500;
}
