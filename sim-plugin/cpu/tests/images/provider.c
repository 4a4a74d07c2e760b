// An offloading library. Its host half must never run on a device.
#include <stdlib.h>

#pragma omp begin declare target
long gravity = 10;
long weight(long mass) { return mass * gravity; }
__attribute__((used)) static long private_helper(void) { return 1; }
#pragma omp end declare target

__attribute__((constructor)) static void host_half(void) { abort(); }
