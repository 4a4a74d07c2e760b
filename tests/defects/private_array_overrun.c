// A loop writes one byte past a thread's own array, and the byte after that is in the same frame.
// finding: out-of-bounds
// needs: gpu -O0
// compiler: clang
// help: make the variable larger
#ifdef FIXED
#define LENGTH 6
#else
#define LENGTH 5
#endif

int main(int count, char **words) {
  int last[64];
#pragma omp target teams distribute parallel for map(from : last)
  for (int i = 0; i < 64; i++) {
    char digits[LENGTH];
    for (int k = 0; k < count + 5; k++) digits[k] = i; // FAULT
    last[i] = digits[i % 5];
  }
  return last[63] != 63;
}
