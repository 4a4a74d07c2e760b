// A thread reads an element of its own array that it has not written.
// finding: uninitialized-read
// needs: gpu check
// help: write it
#ifdef FIXED
#define FILLED 16
#else
#define FILLED 15
#endif

int main(int count, char **words) {
  static int out[64];
#pragma omp target teams distribute parallel for map(from : out)
  for (int i = 0; i < 64; i++) {
    int own[16];
    for (int k = 0; k < FILLED * count; k++) own[k] = i * k;
    out[i] = 1 + own[i % 16]; // FAULT
  }
  return out[15] != 226;
}
