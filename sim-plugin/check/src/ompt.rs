//! The OMPT tool, through which libomp tells of its regions, tasks and locks.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use simrun_check_engine::{Dependence, Id, SyncEvent, TaskStatus};
use simrun_sys::libomp::{ToolData, ToolLookup, ToolResult};
use simrun_sys::{loaded, lock};

use crate::instance::{ENGINE, IS_OMPT_TOOL, ThreadRecord, synchronise};

// These values are from omp-tools.h.
const BEGIN: c_int = 1;
const TASKWAIT: c_int = 5;
const TASKGROUP: c_int = 6;
const INITIAL_TASK: c_int = 0x1;
const TASKWAIT_TASK: c_int = 0x10;
const UNDEFERRED_TASK: c_int = 0x0800_0000;
const COMPLETE: c_int = 1;
const CANCELLED: c_int = 3;
const FULFILLED_EARLY: c_int = 5;
const FULFILLED_LATE: c_int = 6;
const TASKWAIT_COMPLETE: c_int = 8;

/// The word that libomp keeps for the tool in a task or a region. It holds the engine's id.
type Data<'a> = Option<&'a Cell<ToolData>>;
type TaskMemory = unsafe extern "C" fn(&mut usize, &mut usize, c_int) -> c_int;

/// `ompt_get_task_memory`
static TASK_MEMORY: OnceLock<Option<TaskMemory>> = OnceLock::new();
/// The addresses of libomp and of this library.
static RUNTIME_CODE: OnceLock<[Range<usize>; 2]> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn ompt_start_tool(_version: c_uint, _runtime: *const c_char) -> *mut ToolResult {
    extern "C" fn finalize(_: *mut ToolData) {}
    if std::env::var_os("OMP_TOOL_LIBRARIES").is_some_and(|list| !list.is_empty()) {
        simrun_sys::print(
            "warning",
            "the tools in OMP_TOOL_LIBRARIES are not loaded, because the checker is libomp's one OMPT tool",
        );
    }
    Box::into_raw(Box::new(ToolResult { initialize, finalize, data: 0 }))
}

unsafe extern "C" fn initialize(lookup: ToolLookup, _: i32, _: *mut ToolData) -> i32 {
    type SetCallback = unsafe extern "C" fn(c_int, *const ()) -> c_int;
    let callbacks = [
        (3, parallel_begin as *const ()),
        (4, parallel_end as _),
        (5, task_create as _),
        (6, task_schedule as _),
        (7, implicit_task as _),
        (17, mutex_released as _),
        (18, dependences as _),
        (23, sync_region as _),
        (27, mutex_acquired as _),
    ];
    // SAFETY: these are the types of OMPT's functions and callbacks.
    unsafe {
        let set = lookup(c"ompt_set_callback".as_ptr());
        let Some(set) = std::mem::transmute::<*mut c_void, Option<SetCallback>>(set) else {
            return 0;
        };
        callbacks.into_iter().for_each(|(event, callback)| _ = set(event, callback));
        let task_memory = lookup(c"ompt_get_task_memory".as_ptr());
        TASK_MEMORY.get_or_init(|| std::mem::transmute::<*mut c_void, _>(task_memory));
    }
    RUNTIME_CODE.get_or_init(|| [lookup as *const (), initialize as _].map(code_around));
    IS_OMPT_TOOL.store(true, Relaxed);
    1
}

/// The addresses of the loaded segment that holds a function.
fn code_around(function: *const ()) -> Range<usize> {
    let segment = loaded::containing(function.addr()).and_then(|object| {
        let loaded = object.segments.iter().filter(|it| it.p_type == libc::PT_LOAD);
        let starts = loaded.map(|it| (object.base + it.p_vaddr as usize, it.p_memsz as usize));
        starts.map(|(start, len)| start..start + len).find(|it| it.contains(&function.addr()))
    });
    segment.unwrap_or_default()
}

fn id(data: Data<'_>) -> Id {
    data.map_or(0, Cell::get)
}

fn set_id(data: Data<'_>, id: Option<Id>) {
    data.zip(id).inspect(|(data, id)| data.set(*id));
}

/// The part of the stack that holds no frame of the program's, in a callback about the end of a task.
/// The task's frames lay there, below the innermost frame that is neither libomp's nor the checker's.
fn unused_stack(thread: &mut ThreadRecord) -> Range<usize> {
    let Some(runtimes) = RUNTIME_CODE.get().filter(|_| ENGINE.is_recording()) else { return 0..0 };
    let (stack, mut end) = (thread.stack(), 0);
    simrun_sys::stack::walk(|frame| {
        end = frame.stack_pointer;
        let is_runtime = runtimes.iter().any(|code| code.contains(&frame.resumes_at));
        if is_runtime { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    if stack.contains(&end) { stack.start..end } else { 0..0 }
}

extern "C" fn parallel_begin(_: Data<'_>, _: usize, region: Data<'_>) {
    set_id(region, synchronise(|_| Some(SyncEvent::ParallelBegin)));
}

extern "C" fn parallel_end(region: Data<'_>) {
    synchronise(|_| Some(SyncEvent::ParallelEnd(id(region))));
}

extern "C" fn implicit_task(
    endpoint: c_int,
    region: Data<'_>,
    task: Data<'_>,
    _: c_uint,
    _: c_uint,
    flags: c_int,
) {
    let event = |thread: &mut ThreadRecord| match endpoint {
        BEGIN => SyncEvent::ImplicitTaskBegin {
            region: id(region),
            is_initial: flags & INITIAL_TASK != 0,
        },
        _ => SyncEvent::ImplicitTaskEnd(id(task), unused_stack(thread)),
    };
    set_id(task, synchronise(|thread| Some(event(thread))));
}

extern "C" fn sync_region(kind: c_int, endpoint: c_int) {
    let event = match (kind, endpoint == BEGIN) {
        (TASKWAIT, true) => SyncEvent::Flush,
        (TASKWAIT, false) => SyncEvent::TaskwaitEnd,
        (TASKGROUP, true) => SyncEvent::TaskgroupBegin,
        (TASKGROUP, false) => SyncEvent::TaskgroupEnd,
        (_, true) => SyncEvent::BarrierBegin,
        (_, false) => SyncEvent::BarrierEnd,
    };
    synchronise(|_| Some(event));
}

extern "C" fn task_create(_: Data<'_>, _: usize, new: Data<'_>, flags: c_int) {
    let event = |thread: &mut ThreadRecord| {
        let is_nowait = flags & TASKWAIT_TASK == 0 && std::mem::take(&mut thread.creates_nowait);
        Some(SyncEvent::TaskCreate { is_nowait, is_undeferred: flags & UNDEFERRED_TASK != 0 })
    };
    set_id(new, synchronise(event));
}

unsafe extern "C" fn dependences(task: Data<'_>, list: *const c_void, count: c_int) {
    /// `ompt_dependence_t`
    #[repr(C)]
    struct Item(usize, c_int);
    // SAFETY: libomp passes this many items.
    let list = unsafe { std::slice::from_raw_parts(list.cast::<Item>(), count.max(0) as usize) };
    let translate = |&Item(address, kind): &Item| {
        let kind = match kind {
            1 => Dependence::In,
            2..=4 if address != 0 => Dependence::Out,
            7 => Dependence::Set,
            2..=4 | 34 | 35 => Dependence::AllMemory,
            _ => return None,
        };
        Some((address, kind))
    };
    let list: Vec<_> = list.iter().filter_map(translate).collect();
    synchronise(|_| Some(SyncEvent::Dependences(id(task), &list)));
}

extern "C" fn task_schedule(prior: Data<'_>, status: c_int, next: Data<'_>) {
    let (mut memory, mut len) = (0, 0);
    if let Some(task_memory) = TASK_MEMORY.get().copied().flatten().filter(|_| status == COMPLETE) {
        // SAFETY: the task that has ended is still the thread's current one.
        unsafe { task_memory(&mut memory, &mut len, 0) };
    }
    synchronise(|thread| {
        let status = match status {
            COMPLETE => TaskStatus::Complete([memory..memory + len, unused_stack(thread)]),
            CANCELLED => TaskStatus::Complete([0..0, 0..0]),
            FULFILLED_EARLY => TaskStatus::Fulfilled { is_over: false },
            FULFILLED_LATE => TaskStatus::Fulfilled { is_over: true },
            TASKWAIT_COMPLETE => TaskStatus::WaitComplete,
            _ => TaskStatus::Suspended,
        };
        Some(SyncEvent::TaskSwitch { prior: id(prior), status, next: id(next) })
    });
}

/// The locks, and the `critical` and `ordered` regions, whose release the engine has not heard of yet.
/// libomp calls back only after a release, when the next holder may already have the lock.
static HELD: Mutex<BTreeSet<ToolData>> = Mutex::new(BTreeSet::new());

extern "C" fn mutex_acquired(_: c_int, lock_id: ToolData) {
    /// No callback may ever come for an `ordered` region, or for a lock that was destroyed while held.
    const TIMEOUT: Duration = Duration::from_secs(1);
    if ENGINE.is_recording() {
        let start = Instant::now();
        while !lock(&HELD).insert(lock_id) && start.elapsed() < TIMEOUT {
            std::thread::yield_now();
        }
        synchronise(|_| Some(SyncEvent::Acquire(lock_id as usize)));
    }
}

extern "C" fn mutex_released(_: c_int, lock_id: ToolData) {
    if ENGINE.is_recording() {
        synchronise(|_| Some(SyncEvent::Release(lock_id as usize)));
    }
    lock(&HELD).remove(&lock_id);
}
