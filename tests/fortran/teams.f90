! Checks teams, threads, shared loops and reductions. It expects OMP_NUM_THREADS=4.
module slow
  use omp_lib
  implicit none
contains
  integer function slow_sum(a, b)
    !$omp declare target
    integer, value :: a, b
    real(8) :: start
    start = omp_get_wtime()
    do while (omp_get_wtime() < start + 0.05)
    end do
    slow_sum = a + b
  end function
end module

program teams
  use slow
  implicit none
  integer, parameter :: n = 1003

  call shape_of_the_league()
  call teams_run_side_by_side()
  call each_iteration_runs_once()
  call loops_end_at_a_barrier()
  call reductions()
  print '(a)', 'ok'

contains

  subroutine shape_of_the_league()
    integer :: seen(0:6, 0:2), counts(0:6), in_task(0:6), serial, widest
    seen = 0
    !$omp target teams num_teams(7) thread_limit(3) map(tofrom: seen) map(from: counts, in_task)
    counts(omp_get_team_num()) = 100 * omp_get_num_teams() + omp_get_level()
    !$omp parallel num_threads(5)
    seen(omp_get_team_num(), omp_get_thread_num()) = omp_get_num_threads()
    !$omp single
    !$omp task
    in_task(omp_get_team_num()) = omp_get_team_num()
    !$omp end task
    !$omp end single nowait
    !$omp end parallel
    !$omp end target teams
    if (any(seen /= 3) .or. any(counts /= 700)) error stop 'league'
    if (any(in_task /= [0, 1, 2, 3, 4, 5, 6])) error stop 'tasks'

    !$omp target parallel if(parallel: seen(0, 0) < 0) map(from: serial)
    serial = 10 * omp_get_num_threads() + omp_get_num_teams()
    !$omp end target parallel
    if (serial /= 11) error stop 'if'

    !$omp target parallel num_threads(300) map(from: widest)
    if (omp_get_thread_num() == 0) widest = omp_get_num_threads()
    !$omp end target parallel
    if (widest /= 300) error stop 'limit'
  end subroutine

  subroutine teams_run_side_by_side()
    integer :: arrived
    arrived = 0
    !$omp target teams num_teams(2) map(tofrom: arrived)
    call meet(arrived)
    !$omp end target teams
  end subroutine

  subroutine meet(arrived)
    !$omp declare target
    integer :: arrived, seen
    !$omp atomic update
    arrived = arrived + 1
    do
      !$omp atomic read
      seen = arrived
      if (seen == 2) exit
    end do
  end subroutine

  subroutine each_iteration_runs_once()
    integer :: visits(n), team(n), thread(n), i, j
    integer(8) :: k
    visits = 0
    !$omp target teams distribute parallel do num_teams(5) num_threads(2)
    do i = 1, n
      visits(i) = visits(i) + 1
      team(i) = omp_get_team_num()
      thread(i) = omp_get_thread_num()
    end do
    if (maxval(team) /= 4 .or. maxval(thread) /= 1) error stop 'distribute parallel do'
    !$omp target teams distribute num_teams(3)
    do k = n, 1, -1
      visits(k) = visits(k) + 1
      team(k) = omp_get_team_num()
    end do
    if (maxval(team) /= 2) error stop 'distribute'
    !$omp target teams distribute num_teams(20)
    do i = 0, 16
      !$omp parallel do
      do k = 1, 59
        visits(59 * i + k) = visits(59 * i + k) + 1
      end do
    end do
    !$omp target teams distribute parallel do collapse(2) num_teams(4)
    do k = 0, 58
      do j = 1, 17
        visits(17 * k + j) = visits(17 * k + j) + 1
      end do
    end do
    if (any(visits /= 4)) error stop 'visits'
  end subroutine

  subroutine loops_end_at_a_barrier()
    integer :: first(2), second(2), i
    first = 0
    !$omp target parallel num_threads(2)
    !$omp do
    do i = 1, 2
      if (i == 1) first(i) = 1
      if (i == 2) first(i) = slow_sum(1, 1)
    end do
    !$omp do
    do i = 1, 2
      second(i) = first(3 - i)
    end do
    !$omp end target parallel
    if (any(second /= [2, 1])) error stop 'barrier'
  end subroutine

  subroutine reductions()
    integer :: total, bins(20), i
    real(8) :: largest
    !$omp declare reduction(slowly: integer: omp_out = slow_sum(omp_out, omp_in)) initializer(omp_priv = 0)
    total = 5
    largest = -1
    !$omp target teams distribute parallel do num_teams(9) reduction(+: total) reduction(max: largest)
    do i = 1, n
      total = total + i
      largest = max(largest, real(mod(7 * i, n), 8))
    end do
    if (total /= 5 + n * (n + 1) / 2 .or. largest /= n - 1) error stop 'scalar reduction'
    bins = 0
    !$omp target teams distribute num_teams(4000) reduction(+: bins) map(tofrom: bins)
    do i = 1, 4000
      bins = bins + 1
    end do
    if (any(bins /= 4000)) error stop 'array reduction'
    ! Teams that did not take turns would overwrite each other's sums.
    total = 0
    !$omp target teams num_teams(2) reduction(slowly: total)
    total = total + 1
    !$omp end target teams
    if (total /= 2) error stop 'declared reduction'
  end subroutine
end program
