! The sum is made in the kernel's own copy of the function's result.
! finding: stale-read
! needs: check
! variable: total
! help: map(tofrom: total)
program main
  implicit none
  if (sum_up_to(4) /= 10) stop 1
contains
  function sum_up_to(n) result(total)
    integer, intent(in) :: n
    integer :: total, i
    total = 0
#ifdef FIXED
    !$omp target map(tofrom: total)
#else
    !$omp target
#endif
    do i = 1, n
      total = total + i
    end do
    !$omp end target
  end function ! FAULT
end program
