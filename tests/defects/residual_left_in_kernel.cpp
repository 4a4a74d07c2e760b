// The loop's test reads a scalar that only the kernel's own copy of it has been given.
// finding: stale-read
// needs: check
// help: add `map(tofrom: residual)`
#include <algorithm>

int main() {
  double u[4] = {8, 4, 2, 1}, residual = 1;
  int rounds = 0;
  while (residual > 0.5 && rounds++ < 10) { // FAULT
#ifdef FIXED
#pragma omp target map(tofrom : residual)
#else
#pragma omp target
#endif
    {
      residual = 0;
      for (int i = 0; i < 4; i++) residual = std::max(residual, u[i] /= 2);
    }
  }
  return rounds != 4;
}
