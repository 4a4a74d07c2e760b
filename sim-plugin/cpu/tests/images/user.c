#include "kernel.h"

#pragma omp begin declare target
extern long gravity;
long weight(long), random(void);
#pragma omp end declare target

KERNEL(weigh) { a[0] = weight(7), a[1] = gravity, a[2] = random(); }
