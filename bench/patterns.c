// What programs do besides plain kernels, and what --check finds harder. Each line is a workload and the
// nanoseconds of its best round. Name a workload to run it alone.
#include <assert.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 1 << 21, ROW = 16 };
typedef struct {
  float position, speed, mass;
  int steps;
} Particle;

// All but `on_host` stay mapped. `ones` is all 1.
typedef struct {
  double *a, *b, *ones, *on_host;
  int *columns;
  Particle *particles;
} Data;

static void nowait_kernels(Data data, int round) {
  double *a = data.a, *b = data.b, *ones = data.ones;
#pragma omp target teams distribute parallel for nowait
  for (int i = 0; i < N; i++) a[i] = ones[i] * round;
#pragma omp target teams distribute parallel for nowait
  for (int i = 0; i < N; i++) b[i] = ones[i] + round;
#pragma omp taskwait
#pragma omp target update from(a[7 : 1], b[7 : 1])
  assert(a[7] == round && b[7] == round + 1);
}

static void mapped_each_time(Data data, int round) {
  double *x = data.on_host, *ones = data.ones, before = x[7];
#pragma omp target teams distribute parallel for map(tofrom : x[0 : N])
  for (int i = 0; i < N; i++) x[i] += ones[i];
  assert(x[7] == before + 1);
}

static void host_loop(Data data, int round) {
  double *a = data.a;
#pragma omp target update from(a[0 : N])
  double before = a[7];
  for (int i = 0; i < N; i++) a[i] += round;
#pragma omp target update to(a[0 : N])
  assert(a[7] == before + round);
}

static void struct_update(Data data, int round) {
  Particle *particles = data.particles;
#pragma omp target teams distribute parallel for
  for (int i = 0; i < N / 2; i++) {
    particles[i].position += particles[i].speed;
    particles[i].steps++;
  }
#pragma omp target update from(particles[7 : 1])
  assert(particles[7].steps == round);
}

static void sparse_product(Data data, int round) {
  double *a = data.a, *ones = data.ones;
  int *columns = data.columns;
#pragma omp target teams distribute parallel for
  for (int i = 0; i < N / ROW; i++) {
    double sum = 0;
    for (int k = i * ROW; k < (i + 1) * ROW; k++) sum += ones[k] * ones[columns[k]];
    a[i] = sum * round;
  }
#pragma omp target update from(a[7 : 1])
  assert(a[7] == ROW * round);
}

static void measure(const char *wanted, const char *name, void (*run)(Data, int), Data data) {
  if (wanted && strcmp(wanted, name)) return;
  double best = INFINITY;
  for (int round = 1; round <= 5; round++) {
    double start = omp_get_wtime();
    run(data, round);
    best = fmin(best, omp_get_wtime() - start);
  }
  printf("%s %.0f\n", name, best * 1e9);
}

#define MEASURE(workload) measure(argv[1], #workload, workload, (Data){a, b, ones, on_host, columns, particles})

int main(int argc, char **argv) {
  double *a = calloc(N, sizeof *a), *b = calloc(N, sizeof *b), *ones = malloc(N * sizeof *ones);
  double *on_host = calloc(N, sizeof *on_host);
  int *columns = malloc(N * sizeof *columns);
  Particle *particles = calloc(N / 2, sizeof *particles);
  for (int i = 0; i < N; i++) ones[i] = 1, columns[i] = (i / ROW + i * 2654435761u % 4096) % N;
#pragma omp target enter data map(to : a[0 : N], b[0 : N], ones[0 : N], columns[0 : N], particles[0 : N / 2])
  MEASURE(nowait_kernels);
  MEASURE(mapped_each_time);
  MEASURE(host_loop);
  MEASURE(struct_update);
  MEASURE(sparse_product);
}
