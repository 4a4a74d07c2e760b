! Gangs and lanes count into the same bins without an atomic.
! finding: race
! needs: gpu check
! compiler: gcc
! variable: bins
! help: !$acc atomic
program main
  implicit none
  integer :: bins(0:9), i
  bins = 0
  !$acc parallel loop gang vector copy(bins)
  do i = 1, 1000
#ifdef FIXED
    !$acc atomic
#endif
    bins(mod(i, 10)) = bins(mod(i, 10)) + 1 ! FAULT
  end do
  if (bins(3) /= 100) stop 1
end program
