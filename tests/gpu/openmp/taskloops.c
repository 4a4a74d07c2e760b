// One thread creates tasks while the others of its team wait, twice in one region.
#include "../../programs/check.h"

#define COUNT 24

int main(void) {
  int cells[COUNT] = {0};
#pragma omp target map(cells)
#pragma omp parallel num_threads(8)
  for (int round = 0; round < 2; round++) {
#pragma omp single
#pragma omp taskloop shared(cells)
    for (int i = 0; i < COUNT; i++) cells[i] += i;
  }
  for (int i = 0; i < COUNT; i++) CHECK(cells[i] == 2 * i);
  puts("ok");
}
