// Checks that a host pointer to an indirect function calls the device's version in a kernel.
#include "check.h"

int where = 1;
#pragma omp declare target(where)
int read_where(void) { return where; }
#pragma omp declare target to(read_where) indirect

int main(void) {
  int (*volatile chosen)(void) = read_where, (*function)(void) = chosen, got = 0;
  where = 2;
#pragma omp target map(from : got)
  got = function();
  CHECK(got == 1 && function() == 2);
  // clang 22 passes this pointer by value, like an integer.
#pragma omp target firstprivate(function) map(from : got)
  got = function();
  CHECK(got == 1);
  puts("ok");
}
