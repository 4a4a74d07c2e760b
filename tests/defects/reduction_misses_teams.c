// The threads of each team reduce, but the teams do not.
// finding: race
// needs: gpu check
// variable: sum
// help: reduction(+: sum)
#ifdef FIXED
#define ACROSS_TEAMS reduction(+ : sum)
#else
#define ACROSS_TEAMS
#endif

int main(void) {
  long sum = 0;
#pragma omp target teams distribute map(tofrom : sum) ACROSS_TEAMS
  for (int row = 0; row < 40; row++) {
#pragma omp parallel for reduction(+ : sum) // FAULT
    for (int column = 0; column < 50; column++) sum += column; // FAULT
  }
  return sum != 49000;
}
