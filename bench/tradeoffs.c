// Workloads on which the default checks, or the device's own process, cost the most. Prints
// "name nanoseconds-per-operation" for each, the best of five rounds.
// Usage: tradeoffs [name]
#include <assert.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHORT = 4096, MEDIUM = 256 << 10, LARGE = 2 << 20 };

static char *data;

// Too short for its work to hide the start of its threads.
static void short_parallel_kernel(long n) {
  long a[SHORT] = {0};
#pragma omp target data map(tofrom : a)
  for (long r = 0; r < n; r++) {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < SHORT; i++) a[i]++;
  }
  assert(a[0] == n && a[SHORT - 1] == n);
}

static void host_and_device_teams(long n) {
  long a[SHORT] = {0};
  for (long r = 0; r < n; r++) {
#pragma omp parallel for
    for (int i = 0; i < SHORT; i++) a[i]++;
#pragma omp target teams distribute parallel for map(tofrom : a)
    for (int i = 0; i < SHORT; i++) a[i]++;
  }
  assert(a[0] == 2 * n && a[SHORT - 1] == 2 * n);
}

static void two_devices_in_turn(long n) {
  long x = 0;
  for (long i = 0; i < n; i++) {
#pragma omp target device(i % 2) map(tofrom : x)
    x++;
  }
  assert(x == n);
}

static void map_256kib(long n) {
  char *p = data;
  p[MEDIUM - 1] = 0;
  for (long i = 0; i < n; i++) {
#pragma omp target map(tofrom : p[0 : MEDIUM])
    p[MEDIUM - 1]++;
  }
  assert(p[MEDIUM - 1] == n);
}

static void map_from_2mib(long n) {
  char *p = data;
  for (long i = 1; i <= n; i++) {
#pragma omp target map(from : p[0 : LARGE])
    memset(p, i, LARGE);
  }
  assert(p[LARGE - 1] == n);
}

static void alloc_2mib_untouched(long n) {
  for (long i = 0; i < n; i++) {
    void *p = omp_target_alloc(LARGE, 0);
    assert(p);
    omp_target_free(p, 0);
  }
}

static void measure(const char *wanted, const char *name, void (*run)(long), long n) {
  if (wanted && strcmp(wanted, name)) return;
  double least = 1e300;
  for (int round = 0; round < 5; round++) {
    double seconds = -omp_get_wtime();
    run(n);
    seconds += omp_get_wtime();
    least = seconds < least ? seconds : least;
  }
  printf("%s %.0f\n", name, least / n * 1e9);
}

#define MEASURE(workload, n) measure(argv[1], #workload, workload, n)

int main(int argc, char **argv) {
  data = calloc(LARGE, 1);
  MEASURE(short_parallel_kernel, 2000);
  MEASURE(host_and_device_teams, 200);
  MEASURE(two_devices_in_turn, 2000);
  MEASURE(map_256kib, 100);
  MEASURE(map_from_2mib, 100);
  MEASURE(alloc_2mib_untouched, 100);
}
