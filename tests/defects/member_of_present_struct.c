// A struct is mapped under one name and used under another, and one of its arrays is left out.
// finding: host-pointer-on-device
// needs: run
// help: add `map(mesh->y[0:n])`
// n: 16
#include <stdlib.h>

typedef struct { int count; float *x, *y; } Mesh;

static void copy(Mesh *mesh) {
#ifdef FIXED
#pragma omp target map(mesh->y[0 : 16])
#else
#pragma omp target
#endif
  for (int i = 0; i < mesh->count; i++) mesh->y[i] = mesh->x[i] + 1; // FAULT
}

int main(void) {
  Mesh all = {16, calloc(16, 4), calloc(16, 4)};
#pragma omp target data map(to : all, all.x[0 : 16])
  copy(&all);
  return all.y[15] != 1;
}
