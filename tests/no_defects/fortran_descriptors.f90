! Descriptors are mapped and copied beside their data. They lie on stacks that are reused, they are
! rewritten while the data stays mapped, and the device's copies hold device addresses.
module fields
  implicit none
  type :: field
    integer :: n = 0
    real(8), allocatable :: cells(:)
    real(8), pointer :: view(:) => null()
  end type
  real(8), allocatable :: table(:)
  !$omp declare target(table)
contains
  subroutine send(a)
    real(8) :: a(:)
    !$omp target enter data map(to: a)
  end subroutine

  subroutine fetch(a)
    real(8) :: a(:)
    !$omp target exit data map(from: a)
  end subroutine

  subroutine scale(a, factor, shift)
    real(8) :: a(:)
    real(8), intent(in) :: factor
    real(8), intent(in), optional :: shift(:)
    integer :: i
    logical :: shifts
    shifts = present(shift)
    !$omp target teams distribute parallel do
    do i = 1, size(a)
      a(i) = factor * a(i)
      if (shifts) a(i) = a(i) + shift(i)
    end do
  end subroutine

  real(8) function total(n)
    integer, intent(in) :: n
    real(8) :: work(n), sums
    integer :: i
    sums = 0
    !$omp target data map(alloc: work)
    !$omp target teams distribute parallel do
    do i = 1, n
      work(i) = table(i)
    end do
    !$omp target teams distribute parallel do reduction(+: sums)
    do i = 1, n
      sums = sums + work(i)
    end do
    !$omp end target data
    work = 0
    total = sums + sum(work)
  end function
end module

program main
  use fields
  implicit none
  type(field) :: f, copy
  real(8), allocatable, target :: old(:), new(:), spare(:)
  integer :: i, round

  allocate (old(8), new(8), source=1d0)
  call send(old)
  call send(new)
  do round = 1, 3
    call scale(old, 2d0)
    call scale(new, 1d0, old)
    call move_alloc(old, spare)
    call move_alloc(spare, old)
  end do
  call fetch(new)
  call fetch(old)
  if (any(old /= 8) .or. any(new /= 15)) stop 1

  allocate (table(8), source=2d0)
  !$omp target enter data map(always, to: table)
  if (total(8) + total(4) /= 24) stop 2

  do round = 1, 2
    f%n = 4 * round
    allocate (f%cells(f%n))
    f%view => old(:f%n)
    !$omp target enter data map(to: f)
    !$omp target enter data map(alloc: f%cells) map(to: f%view)
    !$omp target teams distribute parallel do
    do i = 1, 4 * round
      f%cells(i) = f%view(i) + f%n
    end do
    if (size(f%cells) /= f%n .or. .not. associated(f%view)) stop 3
    !$omp target update from(f%cells)
    copy = f
    !$omp target exit data map(delete: f%cells, f%view)
    !$omp target exit data map(delete: f)
    deallocate (f%cells)
    if (any(copy%cells /= 8 + 4 * round)) stop 4
  end do
end program
