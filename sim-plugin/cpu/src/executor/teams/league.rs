//! Starts a league of teams, and keeps what each thread knows about its team.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use simrun_sys::libomp::Location;

use super::pool::{self, stop_for_lack_of_threads};
use super::shape::{MOST_THREADS, Shape, count, given_or, most_threads};
use crate::executor::openmp::{self, OpenMpUse, libomp};
use crate::executor::stack::{later_arguments, on_large_stack, variadic_entry};

pub fn find(name: &str) -> Option<*const ()> {
    Some(match name {
        "__kmpc_push_num_teams" => push_clauses as _,
        "__kmpc_push_num_teams_51" => push_range as _,
        "__kmpc_fork_teams" => fork_teams_entry as _,
        "llvm_omp_target_dynamic_shared_alloc" | "llvm_omp_get_dynamic_shared" => team_memory as _,
        "omp_set_num_teams" => set::<TEAMS> as _,
        "omp_set_teams_thread_limit" => set::<THREAD_LIMIT> as _,
        // Fortran adds an underscore to a routine that is declared `external`, and passes references.
        "omp_set_num_teams_" => set_by_reference::<TEAMS> as _,
        "omp_set_teams_thread_limit_" => set_by_reference::<THREAD_LIMIT> as _,
        _ => match name.strip_suffix('_').unwrap_or(name) {
            "omp_get_team_num" => team_number as _,
            "omp_get_num_teams" => team_count as _,
            "omp_get_thread_limit" => thread_limit as _,
            "omp_in_explicit_task" => openmp::in_explicit_task as _,
            "omp_get_max_teams" => get::<TEAMS> as _,
            "omp_get_teams_thread_limit" => get::<THREAD_LIMIT> as _,
            _ => return None,
        },
    })
}

/// What the host says about a kernel when it starts it. Zero leaves a size open.
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    /// A kernel without a `teams` construct has one.
    pub teams: u32,
    /// The size of a GPU's block: the `thread_limit`, or the `num_threads` of the only parallel region.
    pub threads: u32,
    pub shared_bytes: u32,
    pub openmp: OpenMpUse,
}

/// The `num_teams` and `thread_limit` of a `teams` construct. Zero stands for an absent clause.
#[derive(Clone, Copy, Default)]
struct Clauses {
    teams: u32,
    thread_limit: u32,
}

/// What a thread knows about its team. It refers to nothing that ends with the team, since libomp's
/// threads keep it after their parallel region: they run the region's last tasks at its closing barrier.
#[derive(Clone, Copy)]
pub(super) struct Team {
    pub number: u32,
    pub shape: Shape,
    pub launch: Launch,
    /// The address of the team's dynamic shared memory, or zero.
    pub memory: usize,
    /// The outlined function of the innermost parallel region, or zero outside of any.
    pub region: usize,
    /// This thread's share of the thread limit, for a region that it starts.
    pub threads_left: u32,
    /// Whether the teams' parallel regions reduce into the same variables, as flang's do. In clang's
    /// kernels they reduce into the team's copies.
    pub regions_share_results: bool,
}

thread_local! {
    /// Its first value serves the constructors of images, which run outside any launch.
    static TEAM: Cell<Team> = const {
        let (thread_limit, launch) =
            (MOST_THREADS, Launch { teams: 1, threads: 0, shared_bytes: 0, openmp: OpenMpUse::Configures });
        Cell::new(Team::first(Shape { teams: 1, teams_at_once: 1, thread_limit, threads: 1, processors: 1 }, launch))
    };
    /// The clauses of the `teams` construct that the thread is about to start.
    static CLAUSES: Cell<Clauses> = const { Cell::new(Clauses { teams: 0, thread_limit: 0 }) };
}

impl Team {
    const fn first(shape: Shape, launch: Launch) -> Self {
        let threads_left = shape.thread_limit;
        Self {
            number: 0,
            shape,
            launch,
            memory: 0,
            region: 0,
            threads_left,
            regions_share_results: false,
        }
    }

    #[inline]
    pub fn current() -> Self {
        TEAM.get()
    }

    #[inline]
    pub fn make_current(self) {
        TEAM.set(self);
    }

    /// Runs `work` as the initial thread of each of the teams in `numbers`, one after another.
    #[inline]
    fn run_as(
        self,
        mut numbers: impl Iterator<Item = u32>,
        work: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let (libomp, before) = (libomp(), Self::current());
        let mut memory =
            vec![0u128; (self.launch.shared_bytes as usize).div_ceil(size_of::<u128>())];
        let mut run_all = || {
            numbers.try_for_each(|number| {
                memory.fill(0);
                let memory =
                    if memory.is_empty() { 0 } else { memory.as_mut_ptr().expose_provenance() };
                Self { number, memory, ..self }.make_current();
                // The control variables that a team sets must not reach the next team or kernel.
                if self.launch.openmp == OpenMpUse::Configures {
                    openmp::in_own_task(&work)
                } else {
                    work()
                }
            })
        };
        let Shape { threads, processors, .. } = self.shape;
        let outcome = if count((libomp.max_threads)()) == threads {
            run_all()
        } else {
            openmp::in_own_task(|| {
                (libomp.set_max_threads)(threads as c_int);
                // By default idle threads stay awake for 200 ms, and so many would crowd out all work.
                if threads > processors && (libomp.block_time)() > 1 {
                    (libomp.set_block_time)(1);
                }
                run_all()
            })
        };
        before.make_current();
        outcome
    }

    /// Runs `work` once for each team of this team's league.
    fn run_league(self, work: &(dyn Fn() -> io::Result<()> + Sync)) {
        pool::run_teams(&self.shape, &|numbers| {
            if let Err(error) = self.run_as(numbers, work) {
                stop_for_lack_of_threads(format_args!("there is no room for a stack: {error}"));
            }
        });
    }
}

/// Runs a kernel from clang, which is a single team unless it starts a league.
#[inline]
pub(crate) fn run_initial_thread(
    launch: Launch,
    kernel: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    Team::first(Shape::on_device(1, launch.threads), launch).run_as(0..1, kernel)
}

/// Runs a kernel from flang, once for each team.
pub(crate) fn run_each_team(launch: Launch, kernel: &(dyn Fn() -> io::Result<()> + Sync)) {
    // One team may mean that there is no `teams` construct, to which alone the setting applies.
    let default_limit = if launch.teams == 1 { 0 } else { setting(THREAD_LIMIT) };
    let shape = Shape::on_device(
        given_or(launch.teams, setting(TEAMS)),
        given_or(launch.threads, default_limit),
    );
    Team { regions_share_results: true, ..Team::first(shape, launch) }.run_league(kernel);
}

extern "C" fn push_clauses(_: Location, _: c_int, teams: c_int, thread_limit: c_int) {
    CLAUSES.set(Clauses { teams: count(teams), thread_limit: count(thread_limit) });
}

/// `num_teams(least : most)`
extern "C" fn push_range(at: Location, thread: c_int, least: c_int, most: c_int, limit: c_int) {
    push_clauses(at, thread, least.max(most), limit);
}

variadic_entry!(fork_teams_entry, fork_teams);

/// `#pragma omp teams`, in a kernel from clang.
unsafe extern "C" fn fork_teams(_: Location, len: c_int, body: usize, captures: *const u64) {
    let (clauses, Team { launch, shape, .. }) = (CLAUSES.take(), Team::current());
    // The launch's size may come from a `num_threads`, which the setting limits.
    let limits = [launch.threads, setting(THREAD_LIMIT)].into_iter().filter(|limit| *limit > 0);
    let limit = given_or(clauses.thread_limit, limits.min().unwrap_or(0));
    let teams = given_or(clauses.teams, setting(TEAMS));
    let shape = Shape::new(teams, limit, shape.processors, most_threads());
    // SAFETY: the compiler passes this many.
    let captures = unsafe { std::slice::from_raw_parts(captures, count(len) as usize) };
    let number_in_team = 0;
    let arguments = later_arguments(&raw const number_in_team, captures);
    Team::first(shape, launch).run_league(&|| {
        let thread = openmp::thread_id();
        // SAFETY: these are the arguments of an outlined function.
        unsafe { on_large_stack(body, (&raw const thread).expose_provenance() as u64, &arguments) }
    });
}

extern "C" fn team_number() -> u32 {
    Team::current().number
}

extern "C" fn team_count() -> u32 {
    Team::current().shape.teams
}

extern "C" fn thread_limit() -> u32 {
    Team::current().shape.thread_limit
}

extern "C" fn team_memory() -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(Team::current().memory)
}

const TEAMS: usize = 0;
const THREAD_LIMIT: usize = 1;

/// The defaults for the two clauses of `teams`, or zero. They belong to the device, so they are kept
/// apart from libomp's, which are the host's if kernels run in the program.
static SETTINGS: LazyLock<[AtomicU32; 2]> = LazyLock::new(|| {
    let read = |name| std::env::var(name).ok()?.trim().parse().ok().map(count);
    ["OMP_NUM_TEAMS", "OMP_TEAMS_THREAD_LIMIT"].map(|name| read(name).unwrap_or(0).into())
});

fn setting(which: usize) -> u32 {
    SETTINGS[which].load(Relaxed)
}

extern "C" fn get<const WHICH: usize>() -> u32 {
    setting(WHICH)
}

extern "C" fn set<const WHICH: usize>(value: c_int) {
    if value > 0 {
        SETTINGS[WHICH].store(count(value), Relaxed);
    }
}

extern "C" fn set_by_reference<const WHICH: usize>(value: &c_int) {
    set::<WHICH>(*value);
}
