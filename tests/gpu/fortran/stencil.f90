! Allocatable arrays stay on the device through several kernels, which call a module's function.
module weights
  implicit none
  integer :: centre = 0
  !$omp declare target(centre)
contains
  integer function smooth(left, middle, right)
    !$omp declare target
    integer, value :: left, middle, right
    smooth = left + centre * middle + right
  end function
end module

program stencil
  ! Without `only`, flang's unoptimised PTX names all of the module's constants, which nvlink lacks.
  use omp_lib, only: omp_is_initial_device
  use weights
  implicit none
  integer, parameter :: rows = 70, columns = 30
  integer, allocatable :: old(:, :), new(:, :)
  integer :: i, j, total
  logical :: on_host

  allocate(old(0:rows + 1, columns), new(rows, columns))
  centre = 2
  !$omp target update to(centre)
  !$omp target data map(alloc: old) map(from: new)
  !$omp target teams distribute parallel do collapse(2)
  do j = 1, columns
    do i = 0, rows + 1
      old(i, j) = i + 100 * j
    end do
  end do
  !$omp target teams distribute parallel do collapse(2)
  do j = 1, columns
    do i = 1, rows
      new(i, j) = smooth(old(i - 1, j), old(i, j), old(i + 1, j))
    end do
  end do
  total = 0
  !$omp target teams distribute parallel do reduction(+: total) map(total)
  do i = 1, rows
    total = total + new(i, 1)
  end do
  !$omp end target data
  if (any(new /= reshape([((4 * (i + 100 * j), i = 1, rows), j = 1, columns)], shape(new)))) then
    error stop 'stencil'
  end if
  if (total /= sum(new(:, 1))) error stop 'reduction'

  on_host = .true.
  !$omp target map(from: on_host)
  on_host = omp_is_initial_device()
  !$omp end target
  if (on_host) error stop 'host'
  print '(a)', 'ok'
end program
