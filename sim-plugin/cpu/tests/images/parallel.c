// Kernels that use libomp.
#include "kernel.h"
#include <omp.h>

#pragma omp begin declare target
int is_initial_device(void) __asm__("omp_is_initial_device");
void *llvm_omp_target_dynamic_shared_alloc(void);
#pragma omp end declare target

KERNEL(identify) {
#pragma omp parallel num_threads(3)
  if (omp_get_thread_num() == 2) {
    int (*volatile ask[])(void) = {omp_get_device_num, omp_get_num_devices, omp_get_initial_device,
                                   is_initial_device};
    for (int i = 0; i < 4; i++) a[i] = ask[i]();
  }
}

KERNEL(fresh) {
  a[0] = omp_get_level(), a[1] = omp_get_thread_num(), a[2] = omp_get_max_threads();
#pragma omp parallel num_threads(3)
  a[3] = omp_get_num_threads();
  omp_set_num_threads(a[2] + 1);
}

KERNEL(which_thread) { a[0] = (long)__builtin_thread_pointer(); }

KERNEL(level_by_pointer) {
  int (*volatile ask)(void) = omp_get_level;
  a[0] = ask();
}

KERNEL(team_crash) {
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 1) *(volatile char *)a[0] = 1;
}

KERNEL(team_memory) {
#pragma omp parallel num_threads(2)
  a[omp_get_thread_num()] = (long)llvm_omp_target_dynamic_shared_alloc();
}

void sum(long *a) {
#pragma omp target teams distribute parallel for is_device_ptr(a)
  for (long i = 1; i <= 1000; i++) __atomic_add_fetch(a, i, __ATOMIC_RELAXED);
}
