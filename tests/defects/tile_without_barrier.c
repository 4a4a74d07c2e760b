// A team's threads read a tile before all of it is written.
// finding: race
// needs: gpu check
// variable: tile
// help: removing a `nowait`
#ifdef FIXED
#define WAIT
#else
#define WAIT nowait
#endif

int main(void) {
  static int out[8][64];
#pragma omp target teams distribute map(from : out)
  for (int block = 0; block < 8; block++) {
    int tile[64] = {0};
#pragma omp parallel
    {
#pragma omp for WAIT
      for (int i = 0; i < 64; i++) tile[i] = block + i; // FAULT
#pragma omp for
      for (int i = 0; i < 64; i++) out[block][i] = tile[63 - i]; // FAULT
    }
  }
  return out[7][0] != 70;
}
