! Two ranks exchange device memory through each of MPI's three interfaces for Fortran.
subroutine with_header(a, peer)
  implicit none
  include 'mpif.h'
  integer :: a(8), peer, error
  call MPI_Sendrecv_replace(a, 8, MPI_INTEGER, peer, 0, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! first
end subroutine

subroutine with_module(a)
  use mpi
  implicit none
  integer :: a(8), error
  call MPI_Allreduce(MPI_IN_PLACE, a, 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
end subroutine

subroutine with_f08(a, peer)
  use mpi_f08
  implicit none
  integer :: a(8)
  integer :: peer
  type(MPI_Request) :: requests(2)
  call MPI_Irecv(a(7), 2, MPI_INTEGER, peer, 0, MPI_COMM_WORLD, requests(1))
  call MPI_Isend(a(5), 2, MPI_INTEGER, peer, 0, MPI_COMM_WORLD, requests(2))
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE)
end subroutine

program exchange
  use mpi
  implicit none
  integer, target :: a(8)
  integer :: rank, peer, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  peer = 1 - rank
  a = 0
  !$omp target data map(tofrom: a)
  !$omp target
  a = rank + 1
  !$omp end target
  !$omp target data use_device_addr(a)
  call with_header(a, peer)
  call with_module(a)
  call with_f08(a, peer)
  !$omp end target data
  !$omp end target data
  if (all(a == [3, 3, 3, 3, peer + 1, peer + 1, rank + 1, rank + 1])) print '(a)', 'ok'
  call MPI_Finalize(error)
end program
