// MPI on two ranks. `footprint.h` explains the test. Given `device`, the program instead makes each call
// once with host memory and once with device memory, and fails unless both bring the same data.
#include <mpi.h>
#include <omp.h>
#include <stdio.h>

#define USUAL(i) 7
typedef int Element;
#include "footprint.h"

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define INTS(...) (int[]){__VA_ARGS__}
#define OFFSETS(...) (MPI_Aint[]){__VA_ARGS__}
#define TYPES(...) (MPI_Datatype[]){__VA_ARGS__}
#define ON(which, mask) (rank == (which) ? (mask) : 0)

static int rank, peer, failures, *p = a, *q = a + 32;
static int on_host[64], sevens[64];

static void point_at(int *array) { p = array, q = array + 32; }

static void use_host(void) {
  for (int i = 0; i < 64; i++) a[i] = on_host[i] = 100 * rank + i;
#pragma omp target enter data map(to : a)
  point_at(on_host);
}

static void use_device(void) { point_at(omp_get_mapped_ptr(a, 0)); }

static void compare(int line) {
#pragma omp target exit data map(from : a)
  if (memcmp(a, on_host, sizeof a)) failures += printf("line %d brings other data on the device\n", line);
}

#define MPI(reads, writes, ...) if (strcmp(mode, "device")) CALL(reads, writes, __VA_ARGS__); else use_host(), (void)(__VA_ARGS__), use_device(), (void)(__VA_ARGS__), compare(__LINE__)

static MPI_Request r[2];
static int index_, flag;

static void post_receive(void) { MPI_Irecv(q, 9, MPI_INT, peer, 0, WORLD, &r[1]); }
static void send_three(void) { MPI_Send(sevens, 3, MPI_INT, peer, 0, WORLD); }
static void wait(void) { MPI_Wait(r, IGNORE); }

static void point_to_point(void) {
  MPI_Status statuses[2];
  MPI_Message message;
  MPI(RANGE(1, 3), RANGE(32, 3), MPI_Sendrecv(p + 1, 3, MPI_INT, peer, 0, q, 9, MPI_INT, peer, 0, WORLD, IGNORE));
  MPI(RANGE(1, 3), RANGE(1, 3), MPI_Sendrecv_replace(p + 1, 3, MPI_INT, peer, 0, peer, 0, WORLD, statuses));
  MPI(0, 0, MPI_Sendrecv(p, 3, MPI_INT, MPI_PROC_NULL, 0, q, 9, MPI_INT, MPI_PROC_NULL, 0, WORLD, IGNORE));
  MPI(RANGE(0, 4), RANGE(32, 4), MPI_Isend(p, 4, MPI_INT, peer, 0, WORLD, r), MPI_Recv(q, 9, MPI_INT, peer, 0, WORLD, IGNORE), wait());
  MPI(RANGE(0, 4), RANGE(32, 4), post_receive(), MPI_Ssend(p, 4, MPI_INT, peer, 0, WORLD), MPI_Waitall(2, r, MPI_STATUSES_IGNORE));
  MPI(0, RANGE(32, 3), post_receive(), send_three(), MPI_Waitany(2, r, &index_, IGNORE));
  MPI(0, RANGE(32, 3), post_receive(), send_three(), MPI_Waitsome(2, r, &flag, INTS(0, 0), statuses));
  MPI(0, RANGE(32, 3), post_receive(), send_three(), ({ do MPI_Test(&r[1], &flag, IGNORE); while (!flag); }));
  MPI(0, RANGE(32, 3), post_receive(), send_three(), ({ do MPI_Testall(2, r, &flag, statuses); while (!flag); }));
  MPI(0, RANGE(32, 3), post_receive(), send_three(), ({ do MPI_Testany(2, r, &index_, &flag, IGNORE); while (!flag); }));
  MPI(0, 0, MPI_Irecv(q, 9, MPI_INT, peer, 5, WORLD, r), MPI_Cancel(r), wait());
  MPI(0, RANGE(32, 3), send_three(), MPI_Mprobe(peer, 0, WORLD, &message, IGNORE), MPI_Mrecv(q, 9, MPI_INT, &message, IGNORE));
  MPI(0, 0, MPI_Send_init(p, 2, MPI_INT, peer, 0, WORLD, r), wait(), MPI_Request_free(r));
  MPI(RANGE(0, 2), RANGE(32, 2), MPI_Send_init(p, 2, MPI_INT, peer, 0, WORLD, r), MPI_Recv_init(q, 9, MPI_INT, peer, 0, WORLD, r + 1), MPI_Startall(2, r), MPI_Waitall(2, r, statuses), MPI_Request_free(r), MPI_Request_free(r + 1));
  MPI(RANGE(0, 3), RANGE(34, 3), MPI_Pack(p, 3, MPI_INT, q, 64, INTS(8), WORLD));
  MPI(RANGE(2, 3), RANGE(32, 3), MPI_Unpack(p, 64, INTS(8), q, 3, MPI_INT, WORLD));
}

static void collectives(void) {
  MPI_Comm line, between;
  MPI_Cart_create(WORLD, 1, INTS(2), INTS(0), 0, &line);
  MPI_Intercomm_create(MPI_COMM_SELF, 0, WORLD, peer, 9, &between);
  MPI(ON(0, RANGE(0, 4)), ON(1, RANGE(0, 4)), MPI_Bcast(p, 4, MPI_INT, 0, WORLD));
  MPI(ON(0, RANGE(0, 4)), ON(1, RANGE(0, 4)), MPI_Ibcast(p, 4, MPI_INT, rank ? 0 : MPI_ROOT, between, r), wait());
  MPI(RANGE(0, 2), ON(1, RANGE(32, 4)), MPI_Gather(p, 2, MPI_INT, q, 2, rank ? MPI_INT : MPI_DATATYPE_NULL, 1, WORLD));
  MPI(ON(1, RANGE(0, 2)), ON(0, RANGE(37, 2)), MPI_Gatherv(rank ? p : MPI_IN_PLACE, 2, MPI_INT, q, rank ? NULL : INTS(1, 2), INTS(0, 5), MPI_INT, 0, WORLD));
  MPI(ON(0, RANGE(0, 4)), RANGE(32, 2), MPI_Iscatter(p, 2, MPI_INT, q, 2, MPI_INT, 0, WORLD, r), wait());
  MPI(ON(0, RANGE(5, 2)), ON(1, RANGE(32, 2)), MPI_Scatterv(p, INTS(1, 2), INTS(0, 5), MPI_INT, rank ? q : MPI_IN_PLACE, 2, MPI_INT, 0, WORLD));
  MPI(RANGE(0, 2), RANGE(32, 4), MPI_Allgather(p, 2, MPI_INT, q, 2, MPI_INT, WORLD));
  MPI(RANGE(5 * rank, 2), RANGE(5 * peer, 2), MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, p, INTS(2, 2), INTS(0, 5), MPI_INT, WORLD));
  MPI(RANGE(2 * peer, 2), RANGE(2 * peer, 2), MPI_Alltoall(MPI_IN_PLACE, 0, MPI_INT, p, 2, MPI_INT, WORLD));
  MPI(AT(0) | AT(4), AT(33) | AT(38), MPI_Ialltoallv(p, INTS(1, 1), INTS(0, 4), MPI_INT, q, INTS(1, 1), INTS(1, 6), MPI_INT, WORLD, r), wait());
  MPI(AT(0) | AT(4), AT(33) | AT(38), MPI_Alltoallw(p, INTS(1, 1), INTS(0, 16), TYPES(MPI_INT, MPI_INT), q, INTS(1, 1), INTS(4, 24), TYPES(MPI_INT, MPI_INT), WORLD));
  MPI(RANGE(0, 3), ON(0, RANGE(32, 3)), MPI_Reduce(p, q, 3, MPI_INT, MPI_MAX, 0, WORLD));
  MPI(RANGE(0, 3), RANGE(0, 3), MPI_Iallreduce(MPI_IN_PLACE, p, 3, MPI_INT, MPI_MAX, WORLD, r), wait());
  MPI(RANGE(0, 3), RANGE(32, 3), MPI_Scan(p, q, 3, MPI_INT, MPI_MAX, WORLD));
  MPI(RANGE(0, 3), ON(1, RANGE(32, 3)), MPI_Exscan(p, q, 3, MPI_INT, MPI_MAX, WORLD));
  MPI(RANGE(0, 3), RANGE(32, 1 + rank), MPI_Reduce_scatter(p, q, INTS(1, 2), MPI_INT, MPI_MAX, WORLD));
  MPI(RANGE(0, 4), RANGE(32, 2), MPI_Reduce_scatter_block(p, q, 2, MPI_INT, MPI_MAX, WORLD));
  MPI(RANGE(0, 2), RANGE(32 + 2 * peer, 2), MPI_Neighbor_allgather(p, 2, MPI_INT, q, 2, MPI_INT, line));
  MPI(AT(3 * peer), AT(32 + 3 * peer), MPI_Neighbor_alltoallw(p, INTS(1, 1), OFFSETS(0, 12), TYPES(MPI_INT, MPI_INT), q, INTS(1, 1), OFFSETS(0, 12), TYPES(MPI_INT, MPI_INT), line));
}

// The elements of two of a datatype, as MPI itself sees them.
static Mask elements;

static MPI_Datatype measured(MPI_Datatype *type) {
  int seen[32] = {0};
  MPI_Type_commit(type);
  MPI_Unpack(sevens, sizeof sevens, INTS(0), seen, 2, *type, WORLD);
  elements = 0;
  for (int i = 0; i < 32; i++) elements |= (Mask)(seen[i] != 0) << i;
  return *type;
}

#define WITH(constructor) constructor, measured(&t); MPI(elements, elements << 32, MPI_Sendrecv(p, 2, t, peer, 0, q, 2, t, peer, 0, WORLD, IGNORE))

static void datatypes(void) {
  MPI_Datatype t, strided;
  MPI_Type_vector(2, 1, 2, MPI_INT, &strided);
  WITH(MPI_Type_vector(3, 2, 4, MPI_INT, &t));
  WITH(MPI_Type_create_hvector(2, 1, 20, strided, &t));
  WITH(MPI_Type_indexed(2, INTS(2, 1), INTS(5, 1), MPI_INT, &t));
  WITH(MPI_Type_create_hindexed(2, INTS(1, 2), OFFSETS(0, 20), strided, &t));
  WITH(MPI_Type_create_indexed_block(2, 2, INTS(1, 6), MPI_INT, &t));
  WITH(MPI_Type_create_hindexed_block(2, 2, OFFSETS(4, 24), MPI_INT, &t));
  WITH(MPI_Type_create_struct(2, INTS(1, 2), OFFSETS(0, 16), TYPES(strided, MPI_FLOAT), &t));
  WITH(MPI_Type_create_subarray(2, INTS(3, 5), INTS(2, 3), INTS(1, 1), MPI_ORDER_C, MPI_INT, &t));
  WITH(MPI_Type_create_subarray(2, INTS(3, 5), INTS(2, 3), INTS(0, 1), MPI_ORDER_FORTRAN, MPI_INT, &t));
  WITH(MPI_Type_create_darray(4, 1, 2, INTS(3, 5), INTS(MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC), INTS(MPI_DISTRIBUTE_DFLT_DARG, 2), INTS(2, 2), MPI_ORDER_FORTRAN, MPI_INT, &t));
  WITH(MPI_Type_create_resized(strided, 0, 4, &t));
  WITH(MPI_Type_contiguous(2, MPI_DOUBLE_INT, &t));
#if MPI_VERSION >= 4
  WITH(MPI_Type_create_subarray_c(2, (MPI_Count[]){3, 5}, (MPI_Count[]){2, 3}, (MPI_Count[]){1, 1}, MPI_ORDER_C, MPI_INT, &t));
  MPI(RANGE(0, 3), RANGE(32, 3), MPI_Allreduce_init_c(p, q, 3, MPI_INT, MPI_MAX, WORLD, MPI_INFO_NULL, r), MPI_Start(r), wait(), MPI_Request_free(r));
#endif
  // A short message fills the datatype's first elements, and the datatype may be freed before it arrives.
  MPI(0, AT(37) | AT(38) | AT(33), MPI_Type_indexed(2, INTS(2, 2), INTS(5, 1), MPI_INT, &t), MPI_Type_commit(&t), MPI_Irecv(q, 1, t, peer, 0, WORLD, r), MPI_Type_free(&t), send_three(), wait());
  MPI(RANGE(4, 2), RANGE(32, 2), MPI_Type_create_hindexed(1, INTS(2), OFFSETS((MPI_Aint)(p + 4)), MPI_INT, &t), MPI_Type_commit(&t), MPI_Sendrecv(MPI_BOTTOM, 1, t, peer, 0, q, 2, MPI_INT, peer, 0, WORLD, IGNORE));
}

static void files(void) {
  MPI_File file;
  MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
  MPI(RANGE(0, 4), 0, MPI_File_write_at_all(file, 16 * rank, p, 4, MPI_INT, IGNORE));
  MPI(0, RANGE(32, 4), MPI_File_read_at(file, 16 * rank, q, 4, MPI_INT, IGNORE));
  MPI_File_close(&file);
}

int main(int count, char **words) {
  if (count > 1) mode = words[1];
  MPI_Init(&count, &words);
  MPI_Comm_rank(WORLD, &rank);
  peer = 1 - rank;
  r[0] = r[1] = MPI_REQUEST_NULL;
  for (int i = 0; i < 64; i++) sevens[i] = 7;
  point_to_point();
  collectives();
  datatypes();
  files();
  MPI_Finalize();
  return failures != 0;
}
