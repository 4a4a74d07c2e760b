! A stencil reads the element before the section that is mapped.
! finding: out-of-bounds
! needs: check
program main
  implicit none
  real(8) :: u(64), v(64)
  integer :: i, first
  u = 1
#ifdef FIXED
  first = 1
#else
  first = 2
#endif
  !$omp target teams distribute parallel do map(to: u(first:64)) map(from: v(2:64))
  do i = 2, 64
    v(i) = u(i) - u(i - 1) ! FAULT
  end do
end program
