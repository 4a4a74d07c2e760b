! A kernel writes half of a component that is mapped `from`, and the host sums all of it.
! finding: uninitialized-read
! needs: check
! variable: f%cells
program main
  implicit none
  type :: field
    real(8), allocatable :: cells(:)
  end type
  type(field) :: f
  integer :: i
  allocate (f%cells(32), source=0d0)
#ifdef FIXED
  !$omp target teams distribute parallel do map(tofrom: f%cells)
#else
  !$omp target teams distribute parallel do map(from: f%cells)
#endif
  do i = 1, 16
    f%cells(i) = 1
  end do
  print *, sum(f%cells) ! FAULT
end program
