! The next input is read into an array that a `nowait` kernel may still be copying.
! finding: race
! needs: check
! variable: a
program main
  implicit none
  character(7) :: line = '5 6 7 8'
  integer :: a(4), total(1)
  a = [1, 2, 3, 4]
  !$omp target map(to: a) map(from: total) nowait ! FAULT
  total(1) = a(1) + a(4)
  !$omp end target
#ifdef FIXED
  !$omp taskwait
#endif
  read (line, *) a ! FAULT
  !$omp taskwait
end program
