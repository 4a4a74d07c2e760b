! A reduction across gangs, over values from the device's maths library.
program integral
  use openacc
  implicit none
  integer, parameter :: steps = 2000
  real(8), parameter :: width = acos(-1d0) / steps
  real(8) :: area
  integer :: i
  logical :: on_gpu

  area = 0
  on_gpu = .true.
  !$acc parallel loop reduction(+: area) reduction(.and.: on_gpu)
  do i = 1, steps
    area = area + width * sin((i - 0.5d0) * width)
    on_gpu = on_gpu .and. acc_on_device(acc_device_nvidia)
  end do
  if (.not. on_gpu) error stop 'host'
  if (abs(area - 2) > 1d-6) error stop 'area'
  print '(a)', 'ok'
end program
