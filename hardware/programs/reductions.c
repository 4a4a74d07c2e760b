// Checks reductions across teams: short, long, with more teams than buffer slots, and overlapping.
#include "../../tests/programs/check.h"

static long sum_below(long n) {
  long sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
  for (long i = 0; i < n; i++) sum += i;
  return sum;
}

int main(void) {
  for (long n = 0; n < 10000000; n = n * 7 + 1) CHECK(sum_below(n) == n * (n - 1) / 2);

  long count = 0;
  double largest = 0;
#pragma omp target teams distribute parallel for num_teams(3000) reduction(+ : count) reduction(max : largest)
  for (int i = 0; i < 1000000; i++) count++, largest = i > largest ? i : largest;
  CHECK(count == 1000000 && largest == 999999);

  int wrong = 0;
#pragma omp parallel for num_threads(4) reduction(+ : wrong)
  for (long n = 100000; n < 100040; n++) wrong += sum_below(n) != n * (n - 1) / 2;
  CHECK(wrong == 0);
  puts("ok");
}
