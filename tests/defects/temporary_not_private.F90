! The threads share a temporary.
! finding: race
! needs: gpu check -O0
! variable: t
! help: private(t)
program main
  implicit none
  real :: a(1000), t
  integer :: i
  t = 0
  !$omp target map(from: a)
#ifdef FIXED
  !$omp teams distribute parallel do private(t)
#else
  !$omp teams distribute parallel do
#endif
  do i = 1, 1000
    t = i * 0.5  ! FAULT
    a(i) = t * t ! FAULT
  end do
  !$omp end target
  if (a(10) /= 25) stop 1
end program
