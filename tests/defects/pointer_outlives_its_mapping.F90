! A kernel is given the device address of an array that has been unmapped since.
! finding: use-after-free
! needs: check
program main
  use iso_c_binding
  use omp_lib
  implicit none
  integer, target :: a(16)
  integer, pointer, contiguous :: kept(:)
  a = 3
  !$omp target enter data map(to: a)
  call c_f_pointer(omp_get_mapped_ptr(c_loc(a), 0), kept, [16])
#ifndef FIXED
  !$omp target exit data map(delete: a)
#endif
  call double_first(kept)
contains
  subroutine double_first(cells)
    integer :: cells(16)
    !$omp target has_device_addr(cells)
    cells(1) = 2 * cells(1) ! FAULT
    !$omp end target
  end subroutine
end program
