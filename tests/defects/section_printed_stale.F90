! A row of a result is printed while the result is still on the device.
! finding: stale-read
! needs: check
! variable: grid
program main
  implicit none
  real(8), allocatable :: grid(:, :)
  integer :: i, j
  allocate (grid(8, 8), source=0d0)
  !$omp target enter data map(to: grid)
  !$omp target teams distribute parallel do collapse(2)
  do j = 1, 8
    do i = 1, 8
      grid(i, j) = i * j
    end do
  end do
#ifdef FIXED
  !$omp target update from(grid)
#endif
  print '(8f6.1)', grid(2, :) ! FAULT
  !$omp target exit data map(delete: grid)
end program
