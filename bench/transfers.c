// Large copies and fills on GPU 0, through the runtime and through the bare driver call, in turns.
// Prints "name nanoseconds" and "name_driver nanoseconds" (the best of twenty rounds each).
// Usage: transfers [name]. Build with -DHSA for an AMD GPU.
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *llvm_omp_target_alloc_host(size_t, int);

enum { SIZE = 256 << 20, ROUNDS = 20 };
static char *device, *other, *pageable, *pinned;
static void *driver;
static const char *only;

static void require(int ok, const char *what) {
  if (!ok) fprintf(stderr, "%s failed\n", what), exit(1);
}

// Calls a function of the driver, all of which return 0 for success.
#define DRIVER(name, parameters, ...)              \
  do {                                             \
    static int(*function) parameters;              \
    if (!function) function = dlsym(driver, name); \
    require(function && !function(__VA_ARGS__), name); \
  } while (0)

#ifdef HSA
static void open_driver(void) { driver = dlopen("libhsa-runtime64.so.1", RTLD_NOW); }

static void bare_copy(void *to, void *from) {
  DRIVER("hsa_memory_copy", (void *, void *, size_t), to, from, SIZE);
}

static void bare_fill(void) {
  DRIVER("hsa_amd_memory_fill", (void *, unsigned, size_t), device, 0x07070707, SIZE / 4);
}
#else
static void open_driver(void) {
  void *context;
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
  DRIVER("cuCtxSetCurrent", (void *), context);
}

static void bare_copy(void *to, void *from) {
  DRIVER("cuMemcpy", (void *, void *, size_t), to, from, SIZE);
  DRIVER("cuStreamSynchronize", (void *), NULL);
}

static void bare_fill(void) {
  DRIVER("cuMemsetD8Async", (void *, unsigned char, size_t, void *), device, 7, SIZE, NULL);
  DRIVER("cuStreamSynchronize", (void *), NULL);
}
#endif

static int owner(char *pointer) {
  return pointer == device || pointer == other ? 0 : omp_get_initial_device();
}

// Times a copy, or a fill if there is no source.
static void measure(const char *name, char *to, char *from) {
  if (only && strcmp(only, name)) return;
  double best[2] = {1e300, 1e300};
  for (int turn = 0; turn < 2 * ROUNDS; turn++) {
    int bare = turn % 2;
    double start = omp_get_wtime();
    if (bare && from) bare_copy(to, from);
    else if (bare) bare_fill();
    else if (from) require(!omp_target_memcpy(to, from, SIZE, 0, 0, owner(to), owner(from)), name);
    else omp_target_memset(to, 7, SIZE, 0);
    double took = omp_get_wtime() - start;
    if (took < best[bare]) best[bare] = took;
  }
  printf("%s %.0f\n%s_driver %.0f\n", name, best[0] * 1e9, name, best[1] * 1e9);
  fflush(stdout);
}

int main(int argc, char **argv) {
  only = argc > 1 ? argv[1] : NULL;
  // The runtime offers a device only to a program that has code for it.
#pragma omp target
  {}
  device = omp_target_alloc(SIZE, 0), other = omp_target_alloc(SIZE, 0);
  pageable = malloc(SIZE), pinned = llvm_omp_target_alloc_host(SIZE, 0);
  require(device && other && pageable && pinned, "allocation");
  memset(pageable, 1, SIZE), memset(pinned, 2, SIZE);
  open_driver();
  measure("upload_256mib", device, pageable);
  measure("download_256mib", pageable, device);
  measure("upload_pinned_256mib", device, pinned);
  measure("download_pinned_256mib", pinned, device);
  measure("copy_on_device_256mib", other, device);
  measure("fill_256mib", device, NULL);
}
