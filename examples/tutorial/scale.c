// Doubles a vector on the device. It has two mistakes, which the tutorial finds.
#include <stdio.h>

int main(void) {
  int values[4] = {1, 2, 3, 4};
  struct { int *data, n; } v = {values, 4};
#pragma omp target data map(tofrom : v)
  {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < v.n; i++)
      v.data[i] *= 2;
    // Show the progress so far.
    printf("last value: %d\n", values[3]);
  }
  return values[3] != 8;
}
