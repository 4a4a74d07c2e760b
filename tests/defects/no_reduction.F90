! Every thread adds to one total.
! finding: race
! needs: gpu check
! variable: total
! help: reduction(+: total)
program main
  implicit none
  integer :: total, i
  total = 0
#ifdef FIXED
  !$omp target teams distribute parallel do map(tofrom: total) reduction(+: total)
#else
  !$omp target teams distribute parallel do map(tofrom: total)
#endif
  do i = 1, 1000
    total = total + mod(i, 7) ! FAULT
  end do
  if (total /= 3003) stop 1
end program
