// The program's own use of libomp.
#include <omp.h>

void set_threads(int count) { omp_set_num_threads(count); }

void in_parallel_region(void (*call)(void *), void *context) {
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 1) call(context);
}
