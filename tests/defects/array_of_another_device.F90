! A kernel on one device is given an array in another device's memory.
! finding: wrong-device
! needs: run
program main
  use iso_c_binding
  use omp_lib
  implicit none
  integer, pointer, contiguous :: cells(:)
  call c_f_pointer(omp_target_alloc(64_c_size_t, 1), cells, [16])
#ifdef FIXED
  call set_first(cells, 1)
#else
  call set_first(cells, 0)
#endif
contains
  subroutine set_first(a, number)
    integer :: a(16), number
    !$omp target has_device_addr(a) device(number)
    a(1) = 1 ! FAULT
    !$omp end target
  end subroutine
end program
