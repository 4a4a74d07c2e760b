// Prints the size of a launch, and the limits that the driver has been given.
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>

int main(void) {
  int teams = 0, threads = 0, shared = 0;
#pragma omp target teams distribute parallel for map(tofrom : teams, threads, shared)
  for (int i = 0; i < 100000; i++)
    if (i == 0) {
      teams = omp_get_num_teams();
      threads = omp_get_num_threads();
      shared = 0;
#ifdef __NVPTX__
      __asm__("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared));
#endif
    }

  void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *context;
  if (!cuda) return puts("the driver is not loaded") < 0;
  int (*retain)(void **, int) = dlsym(cuda, "cuDevicePrimaryCtxRetain");
  int (*push)(void *) = dlsym(cuda, "cuCtxPushCurrent_v2");
  int (*limit)(size_t *, int) = dlsym(cuda, "cuCtxGetLimit");
  size_t stack, heap;
  if (retain(&context, 0) || push(context) || limit(&stack, 0) || limit(&heap, 2)) return 1;
  printf("%d teams of %d, shared %d, stack %zu, heap %zu\n", teams, threads, shared, stack, heap);
}
