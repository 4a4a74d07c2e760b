#include "kernel.h"

#pragma omp begin declare target
long private_helper(void);
#pragma omp end declare target

KERNEL(pry) { a[0] = private_helper(); }
