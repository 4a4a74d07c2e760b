// Two ranks exchange device memory. An argument names a mistake to make, on the line that ends with it.
#include <mpi.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

enum { LARGE = 1 << 20 };

static const char *mistake = "";
static int peer;

static int makes(const char *name) { return !strcmp(mistake, name); }

#define EXCHANGE(out, in, count) MPI_Sendrecv(out, count, MPI_BYTE, peer, 0, in, count, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)

int main(int count, char **words) {
  if (count > 1) mistake = words[1];
  // The device starts before MPI does, whose libraries then want the signal of a crash for themselves.
  unsigned char *out = calloc(LARGE, 1), *in = calloc(LARGE, 1);
#pragma omp target enter data map(to : out[0 : LARGE]) map(alloc : in[0 : LARGE])
  unsigned char *device_out = omp_get_mapped_ptr(out, 0), *device_in = omp_get_mapped_ptr(in, 0);
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &peer);
  peer = 1 - peer;

  if (makes("small")) EXCHANGE(device_out, in, 8); // small
  if (makes("large")) EXCHANGE(out, device_in, LARGE); // large
  if (makes("too_long")) EXCHANGE(device_out + LARGE - 8, in, 9); // too_long
  if (makes("host_reads")) peer += device_out[0]; // host_reads
  if (makes("no_update_to")) out[3] = 1, EXCHANGE(device_out, in, 8); // no_update_to

#pragma omp target nowait
  for (int i = 0; i < 256; i++) out[i] = i;
  if (makes("no_taskwait")) EXCHANGE(device_out, in, 8); // no_taskwait
#pragma omp taskwait

  // The message has every value that a byte can have, and so also the one that marks undefined memory.
  EXCHANGE(device_out, device_in, LARGE);
  int sum = 0;
#pragma omp target map(sum)
  for (int i = 0; i < 300; i++) sum += in[i];
  if (makes("no_update_from")) sum += in[1]; // no_update_from
  MPI_Finalize();
  return sum != 255 * 128;
}
