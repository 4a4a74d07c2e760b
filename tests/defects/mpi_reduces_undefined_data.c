// A kernel fills half of an array, and MPI adds up all of it.
// finding: uninitialized-read
// needs: check
// ranks: 2
#include <mpi.h>

#ifdef FIXED
#define HOW tofrom
#else
#define HOW from
#endif

int main(int argc, char **argv) {
  double part[8] = {0}, sum[8];
  MPI_Init(&argc, &argv);
#pragma omp target map(HOW : part)
  for (int i = 0; i < 4; i++) part[i] = i;
  MPI_Allreduce(part, sum, 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); // FAULT
  MPI_Finalize();
  return sum[7] != 0;
}
