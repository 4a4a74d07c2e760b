// A stencil writes the array that its neighbours read.
// finding: race
// needs: gpu check
// variable: u
// help: second array
int main(void) {
  static float u[1000], v[1000];
#pragma omp target teams distribute parallel for map(tofrom : u, v)
  for (int i = 1; i < 999; i++) {
#ifdef FIXED
    v[i] = 1 + (u[i - 1] + u[i + 1]) / 2;
#else
    u[i] = 1 + (u[i - 1] + u[i + 1]) / 2; // FAULT
#endif
  }
  return v[1] != 1;
}
