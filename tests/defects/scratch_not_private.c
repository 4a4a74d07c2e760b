// All iterations use one scratch array, which is written on two lines.
// finding: race
// needs: gpu check
// variable: work
// help: private(work)
#ifdef FIXED
#define OWN private(work)
#else
#define OWN
#endif

int main(void) {
  static int out[200];
  int work[8] = {0};
#pragma omp target teams distribute parallel for map(from : out) OWN
  for (int i = 0; i < 200; i++) {
    for (int k = 0; k < 8; k++) work[k] = i + k;        // FAULT
    for (int k = 1; k < 8; k++) work[k] += work[k - 1]; // FAULT
    out[i] = work[7];                                   // FAULT
  }
  return out[1] != 36;
}
