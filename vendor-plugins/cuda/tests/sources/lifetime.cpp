// Its first offload comes after its exit handlers are registered, and they still need the GPU.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#pragma omp begin declare target
struct Loud {
  ~Loud() { printf("destroyed on the %s\n", omp_is_initial_device() ? "host" : "device"); }
} loud, twin; // Clang 19's kernel for destructors skips one that is alone.
#pragma omp end declare target

static int value = 7;

static void finish() {
#pragma omp target exit data map(from : value)
  printf("%d\n", value);
}

int main() {
  atexit(finish);
#pragma omp target enter data map(to : value)
#pragma omp target
  {}
  value = 0;
}
