// A halo arrives in the host's copy, and the kernel goes on with the device's.
// finding: stale-read
// needs: check
// ranks: 2
#include <mpi.h>

int main(int argc, char **argv) {
  double edge = 1, halo[1] = {0}, seen;
  int rank;
  MPI_Request request;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp target data map(to : halo)
  {
    MPI_Irecv(halo, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &request);
    MPI_Send(&edge, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
#ifdef FIXED
#pragma omp target update to(halo)
#endif
#pragma omp target map(from : seen)
    seen = halo[0]; // FAULT
  }
  MPI_Finalize();
  return seen != 1;
}
