// What one kernel leaves undefined goes to the host, and from there to a second kernel.
// finding: uninitialized-read
// needs: check
#ifdef FIXED
#define WRITTEN 64
#else
#define WRITTEN 32
#endif

int main(void) {
  static int a[64];
  int sum = 0;
#pragma omp target map(from : a)
  for (int i = 0; i < WRITTEN; i++) a[i] = 1;
#pragma omp target map(to : a) map(tofrom : sum)
  for (int i = 0; i < 64; i++) sum += a[i] & 1; // FAULT
  return sum != 64;
}
