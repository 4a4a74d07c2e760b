! Device memory is freed twice.
! finding: invalid-free
! needs: run
program main
  use iso_c_binding
  use omp_lib
  implicit none
  type(c_ptr) :: memory
  memory = omp_target_alloc(64_c_size_t, 0)
  call omp_target_free(memory, 0)
#ifndef FIXED
  call omp_target_free(memory, 0) ! FAULT
#endif
end program
