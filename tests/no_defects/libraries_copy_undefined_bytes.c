// MPI and the C library pass on padding and a part that no kernel has written, and nobody uses those.
// ranks: 2
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
  struct { char kind; double value; } out[8], in[8];
  int rank, same[8] = {0};
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp target map(from : out)
  for (int i = 0; i < 4; i++) out[i].kind = 1, out[i].value = i;
  MPI_Sendrecv(out, sizeof out, MPI_BYTE, 1 - rank, 0, in, sizeof in, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  fwrite(out, sizeof out, 1, fopen("/dev/null", "w"));

  // The device writes one part without changing it, and the host changes another.
#pragma omp target data map(to : same)
  {
#pragma omp target
    same[0] = 0;
    same[7] = 1;
    MPI_Allreduce(MPI_IN_PLACE, same, 8, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  }
  MPI_Finalize();
  return in[3].value != 3 || same[7] != 2;
}
