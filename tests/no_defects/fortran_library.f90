! Fortran's runtime library handles descriptors and arrays in ways that look like mistakes: it is
! given arrays of which it uses only a part, and it overwrites arrays that are stale.
module shapes
  implicit none
  type :: particle
    integer(1) :: kind = 1
    real(8) :: mass = 2
  end type
contains
  subroutine fill(row, n)
    integer, intent(in) :: n
    real(8), intent(out) :: row(n)
    row = 5
  end subroutine

  ! Leaves the host's copy of `a` stale.
  subroutine change_on_device(a)
    real(8), allocatable :: a(:, :)
    integer :: i, j
    !$omp target teams distribute parallel do collapse(2)
    do j = 1, 4
      do i = 1, 4
        a(i, j) = a(i, j) + 1
      end do
    end do
  end subroutine
end module

program main
  use shapes
  implicit none
  real(8), allocatable :: a(:, :), half(:), copy(:)
  type(particle) :: swarm(4), twin(4)
  logical :: written(8)
  character(64) :: text
  integer :: i, bytes, unit

  allocate (a(4, 4), source=0d0)
  !$omp target enter data map(to: a)
  call change_on_device(a)
  inquire (iolength=bytes) a
  if (size(a) /= 16 .or. any(shape(a) /= 4) .or. .not. allocated(a)) stop 1
  call fill(a(2, :), 4)
  if (sum(a(2, :)) /= 20) stop 2
  a = 1
  if (sum(a) /= 16) stop 3
  !$omp target update to(a)

  call change_on_device(a)
  open (newunit=unit, status='scratch', form='unformatted')
  write (unit) (1d0, i = 1, 16)
  rewind (unit)
  read (unit) a
  if (maxval(matmul(a, transpose(a))) /= 4) stop 4
  !$omp target update to(a)

  call change_on_device(a)
  text = '1 1'
  read (text, *) a(1, 1), a(3, 3:3)
  if (a(1, 1) + a(3, 3) /= 2) stop 5
  call random_number(a)
  if (minval(a) < 0) stop 6
  !$omp target exit data map(delete: a)
  deallocate (a)

  allocate (half(8))
  !$omp target teams distribute parallel do map(from: half)
  do i = 1, 8, 2
    half(i) = 1
  end do
  written = [(mod(i, 2) == 1, i = 1, 8)]
  copy = half
  if (sum(half, mask=written) /= 4 .or. size(pack(half, written)) /= 4) stop 7
  if (dot_product(half(1::2), copy(7:1:-2)) /= 4 .or. maxloc(half, 1, written) /= 1) stop 8
  write (text, '(4f4.1)') half(1::2)
  half = [2d0, 3d0]
  if (sum(half) /= 5) stop 9

  !$omp target teams distribute parallel do map(from: swarm)
  do i = 1, 4
    swarm(i)%kind = 1
    swarm(i)%mass = i
  end do
  twin = swarm
  write (unit) swarm
  if (sum(twin%mass) /= 10) stop 10
end program
