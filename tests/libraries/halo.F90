! Two ranks exchange a halo. With an argument, they do not fetch it from the device first.
program halo
  implicit none
  include 'mpif.h'
  real(8), allocatable :: edge(:), received(:)
  integer :: rank, request, error, i
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  allocate (edge(16), received(16))
  edge = 0
  !$omp target enter data map(to: edge)
  !$omp target teams distribute parallel do
  do i = 1, 16
    edge(i) = i
  end do
  if (command_argument_count() == 0) then
    !$omp target update from(edge)
  end if
  call MPI_Irecv(received, 16, MPI_DOUBLE_PRECISION, 1 - rank, 0, MPI_COMM_WORLD, request, error)
  call MPI_Send(edge, 16, MPI_DOUBLE_PRECISION, 1 - rank, 0, MPI_COMM_WORLD, error) ! no_update_from
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call MPI_Finalize(error)
  if (command_argument_count() == 0 .and. received(16) /= 16) stop 1
end program
