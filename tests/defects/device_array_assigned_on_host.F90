! The host assigns to an element through a pointer to device memory.
! finding: device-pointer-on-host
! needs: run
program main
  use iso_c_binding
  use omp_lib
  implicit none
  type(c_ptr) :: memory
  integer(c_int), pointer :: cells(:)
  integer(c_int), target :: one = 1
  memory = omp_target_alloc(64_c_size_t, 0)
  call c_f_pointer(memory, cells, [16])
#ifdef FIXED
  if (omp_target_memcpy(memory, c_loc(one), 4_c_size_t, 0_c_size_t, 0_c_size_t, 0, &
                        omp_get_initial_device()) /= 0) stop 1
#else
  cells(1) = one ! FAULT
#endif
  call omp_target_free(memory, 0)
end program
