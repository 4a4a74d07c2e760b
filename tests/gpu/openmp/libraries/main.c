#include "../../../programs/check.h"

#pragma omp declare target
extern int factor;
void scale(int *values, int count);
#pragma omp end declare target

int sum_on_device(const int *values, int count);

int main(void) {
  int values[100] = {0};
  factor = 3;
#pragma omp target update to(factor)
  // Only the device has the right factor from here on.
  factor = 0;
#pragma omp target parallel map(values)
  scale(values, 100);
  CHECK(sum_on_device(values, 100) == 3 * 4950);
  puts("ok");
}
