// Checks that a program can clear its environment before its first construct.
#define _GNU_SOURCE
#include "check.h"

int main(void) {
  clearenv();
  int on_device = 0;
#pragma omp target parallel num_threads(2) map(from : on_device)
#pragma omp masked
  on_device = !omp_is_initial_device();
  CHECK(on_device);
  puts("ok");
}
