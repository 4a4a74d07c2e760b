// Gangs, workers and vector lanes each share a loop, and an asynchronous queue keeps its order.
#include "../../programs/check.h"
#include <openacc.h>

#define ROWS 20
#define COLUMNS 300

int main(void) {
  static double cells[ROWS][COLUMNS], sums[ROWS];
  int on_gpu = 0, odd = 0;
#pragma acc parallel copyout(on_gpu) num_gangs(1)
  on_gpu = acc_on_device(acc_device_nvidia);
  CHECK(on_gpu);

#pragma acc data create(cells) copyout(sums) copy(odd)
  {
#pragma acc parallel loop gang vector collapse(2) async(1)
    for (int row = 0; row < ROWS; row++)
      for (int column = 0; column < COLUMNS; column++)
        cells[row][column] = row + column;
#pragma acc parallel loop gang num_workers(4) async(1)
    for (int row = 0; row < ROWS; row++) {
      double sum = 0;
#pragma acc loop worker vector reduction(+ : sum)
      for (int column = 0; column < COLUMNS; column++) {
        sum += cells[row][column];
#pragma acc atomic
        odd += column % 2;
      }
      sums[row] = sum;
    }
#pragma acc wait(1)
  }
  for (int row = 0; row < ROWS; row++)
    CHECK(sums[row] == row * COLUMNS + COLUMNS * (COLUMNS - 1) / 2);
  CHECK(odd == ROWS * COLUMNS / 2);
  puts("ok");
}
