! A kernel writes to an allocatable array that has not been allocated.
! finding: device-fault
! needs: run
program main
  implicit none
  real(8), allocatable :: a(:)
#ifdef FIXED
  allocate (a(4))
#endif
  !$omp target
  a(2) = 1 ! FAULT
  !$omp end target
end program
