// Checks that a construct or an allocation leaves its GPU's context current, as cuBLAS and GPU-aware
// MPI need.
#include "../../tests/programs/check.h"
#include <dlfcn.h>
#include <omp.h>

static int current_gpu(void) {
  int (*get_device)(int *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetDevice"), gpu;
  CHECK(!get_device(&gpu));
  return gpu;
}

int main(void) {
  int last = omp_get_num_devices() - 1, x = 0;
  for (int round = 0; round < 2; round++) {
#pragma omp target map(x) device(last)
    x++;
    CHECK(current_gpu() == last);
    // In the second round, this memory comes from the runtime's pool.
    void *memory = omp_target_alloc(8, 0);
    CHECK(current_gpu() == 0);
    omp_target_free(memory, 0);
  }
  CHECK(x == 2);
  puts("ok");
}
