// The data leaves the device without its results, which two lines then read.
// finding: stale-read
// needs: check
// help: `#pragma omp target update from(a[0:8])` before line 16
int main(void) {
  int a[8] = {0};
#pragma omp target enter data map(to : a[0 : 8])
#pragma omp target
  for (int i = 0; i < 8; i++) a[i] = i;
#pragma omp target
  for (int i = 0; i < 8; i++) (void)a[i];

#ifdef FIXED
#pragma omp target update from(a[0 : 8])
#endif
#pragma omp target exit data map(release : a[0 : 8])
  if (a[1] != 1) a[0] = -1; // FAULT
  return a[7] != 7; // FOLDED
}
