// A function reads before the start of its caller's array, where another of the caller's arrays lies.
// finding: out-of-bounds
// needs: gpu
// compiler: clang
#ifdef FIXED
#define FIRST 1
#else
#define FIRST 0
#endif

static __attribute__((noinline)) double rise(const double *x, int n) {
  double sum = 0;
  for (int k = FIRST; k < n; k++) sum += x[k] - x[k - 1]; // FAULT
  return sum;
}

int main(int count, char **words) {
  double out[64];
#pragma omp target teams distribute parallel for map(from : out)
  for (int i = 0; i < 64; i++) {
    double a[8], b[8], c[8];
    for (int k = 0; k < 8; k++) a[k] = b[k] = c[k] = k * i;
    out[i] = rise(a + 1, count) + rise(c + 1, count) + rise(b, count + 7);
  }
  return out[2] != 14;
}
