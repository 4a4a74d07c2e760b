// Teams, threads and lanes share loops, wait for each other, and update the same variables.
#include "../../programs/check.h"
#include <omp.h>
#include <stdlib.h>

#define ROWS 24
#define COLUMNS 100

#pragma omp declare target
int offset = 0;

static int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
#pragma omp end declare target

int main(void) {
  static int cells[ROWS][COLUMNS], sums[ROWS];
  int histogram[4] = {0}, on_host = 1;
  long total = 0;
  offset = 1000;
#pragma omp target update to(offset)
#pragma omp target data map(from : cells, sums)
  {
#pragma omp target teams distribute parallel for simd collapse(2) reduction(+ : total)
    for (int row = 0; row < ROWS; row++)
      for (int column = 0; column < COLUMNS; column++)
        total += cells[row][column] = row * offset + column;

#pragma omp target teams distribute map(histogram)
    for (int row = 0; row < ROWS; row++) {
      int sum = 0, reversed[COLUMNS];
#pragma omp parallel
      {
#pragma omp for
        for (int column = 0; column < COLUMNS; column++)
          reversed[COLUMNS - 1 - column] = cells[row][column];
#pragma omp for reduction(+ : sum)
        for (int column = 0; column < COLUMNS; column++) {
          sum += reversed[column] - cells[row][0];
#pragma omp atomic
          histogram[column % 4]++;
        }
      }
      sums[row] = sum + fibonacci(row % 8);
    }
  }
  CHECK(total == 1000L * COLUMNS * ROWS * (ROWS - 1) / 2 + ROWS * 4950L);
  for (int row = 0; row < ROWS; row++)
    CHECK(cells[row][7] == row * 1000 + 7 && sums[row] == 4950 + fibonacci(row % 8));
  for (int bin = 0; bin < 4; bin++)
    CHECK(histogram[bin] == ROWS * COLUMNS / 4);

#pragma omp target map(from : on_host)
  {
    int *volatile block = malloc(sizeof(int));
    *block = omp_is_initial_device();
    on_host = *block;
    free(block);
  }
  CHECK(!on_host);
  puts("ok");
}
