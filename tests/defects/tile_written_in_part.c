// A team fills only the first half of a tile in its shared memory, and reads all of it.
// finding: uninitialized-read
// needs: gpu check
// help: write it
#ifdef FIXED
#define FILLED 64
#else
#define FILLED 32
#endif

int main(void) {
  static int out[4][64];
#pragma omp target teams distribute map(from : out)
  for (int block = 0; block < 4; block++) {
    int tile[64];
#pragma omp parallel for
    for (int i = 0; i < FILLED; i++) tile[i] = block + i;
#pragma omp parallel for
    for (int i = 0; i < 64; i++) out[block][i] = 2 * tile[63 - i]; // FAULT
  }
  return out[3][0] != 132;
}
