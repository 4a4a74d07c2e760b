#include "../../../programs/check.h"

#pragma omp declare target
extern int factor;
int scale(int value);
#pragma omp end declare target

int sum_on_device(const int *values, int count);

int main(void) {
  int values[100];
  factor = 3;
#pragma omp target update to(factor)
  // Only the device has the right factor from here on.
  factor = 0;
#pragma omp target teams distribute parallel for map(from : values)
  for (int i = 0; i < 100; i++)
    values[i] = scale(i);
  CHECK(sum_on_device(values, 100) == 3 * 4950);
  puts("ok");
}
