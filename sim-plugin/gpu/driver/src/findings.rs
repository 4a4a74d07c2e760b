//! A kernel's faults, and the host's use of device addresses, as findings.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use simrun_events::findings::{
    AccessKind, AddressKind, Kind, POISON, RawFinding, SourceFrame, Stack, Variable, address,
    report_crash,
};
use simrun_gpu_engine::{self as engine, Cause, Deadlock, Extent, Fault, Place, ThreadId, Usage};
use simrun_plugin_api::Reporter;
use simrun_sys::signal::{Interrupted, ProgramsAction};

use crate::client::Client;
use crate::cuda::status::*;
use crate::driver::{MEMORY, is_forked_child};

/// What an address is to a GPU, or to the host.
pub fn classify(address: usize, gpu: Option<usize>) -> AddressKind {
    kind_of(address, &MEMORY.locate(address), gpu)
}

pub fn kind_of(address: usize, place: &Place, gpu: Option<usize>) -> AddressKind {
    let (&Extent { start, size, gpu: owner, ref usage }, is_live) = match place {
        Place::Live(extent) | Place::Shared(Some(extent)) => (extent, true),
        Place::Freed(extent) => (extent, false),
        Place::Unallocated => return AddressKind::Unallocated { heap: "device", was_used: false },
        Place::Shared(None) => {
            return AddressKind::Unallocated { heap: "a team's", was_used: false };
        }
        Place::Local => return AddressKind::Unallocated { heap: "stack", was_used: false },
        Place::Outside => return AddressKind::outside(address),
    };
    match (owner, usage) {
        (Some(owner), _) if gpu.is_some_and(|gpu| gpu != owner as usize) => {
            AddressKind::OtherDevice(owner)
        }
        (_, Usage::Variable(_) | Usage::Constant(_)) if is_live => {
            AddressKind::Variable { address, start, size }
        }
        _ => {
            let heap = if owner.is_some() { "device" } else { "shared" };
            AddressKind::Allocation { heap, address, start, size, is_live }
        }
    }
}

/// The variable of an image that a place is in or beside.
pub fn variable_at(place: &Place) -> Option<Variable> {
    let (Place::Live(extent) | Place::Shared(Some(extent))) = place else { return None };
    let (Usage::Variable(name) | Usage::Constant(name)) = &extent.usage else { return None };
    Some(Variable { name: Some(name.to_string()), bytes: extent.size, mapped_at: None })
}

/// The status that NVIDIA's driver gives for a kernel's fault, and the finding.
pub fn of_fault(fault: &Fault, gpu: usize, client: &Client) -> (u32, RawFinding) {
    let Fault { cause, thread, stack, exhausted_heap } = fault;
    let plain = |kind| RawFinding::new(kind, cause.to_string());
    let (status, mut raw) = match cause {
        &Cause::BadAccess { kind, address, size, ref place } => {
            let raw = bad_access(kind, address, size, place, gpu);
            (ILLEGAL_ADDRESS, RawFinding { variable: variable_at(place), ..raw })
        }
        &Cause::OutsideLocal { kind, .. } => {
            let raw =
                RawFinding::new(Kind::OutOfBounds, format!("the kernel {} {cause}", verb(kind)));
            let help = "correct the index, or make the variable larger";
            (ILLEGAL_ADDRESS, RawFinding { help: Some(help.into()), ..raw })
        }
        &Cause::Misaligned { kind, address, align, ref place } => {
            let message =
                format!("the kernel {} an address that is not a multiple of {align}", verb(kind));
            let raw = RawFinding {
                variable: variable_at(place),
                ..RawFinding::new(Kind::MisalignedAccess, message)
            };
            let raw = match place {
                Place::Local => raw,
                place => address::about(raw, address, kind_of(address, place, Some(gpu))),
            };
            (MISALIGNED_ADDRESS, raw)
        }
        Cause::Trap => {
            let message = "the kernel trapped, as it does when it calls `abort` or its device runtime gives up";
            (LAUNCH_FAILED, RawFinding::new(Kind::DeviceFault, message))
        }
        Cause::Assertion(text) => {
            let raw = RawFinding::new(Kind::DeviceFault, "an assertion failed in the kernel");
            (ASSERT, RawFinding { notes: vec![text.trim_end().into()], ..raw })
        }
        &Cause::StackOverflow { can_be_raised, .. } => {
            let help = match can_be_raised && !client.is_libgomp {
                true => "set LIBOMPTARGET_STACK_SIZE to more bytes, as a real GPU needs too",
                false => {
                    "recurse less deeply, or keep less on the stack: this limit cannot be raised"
                }
            };
            (ILLEGAL_ADDRESS, RawFinding { help: Some(help.into()), ..plain(Kind::DeviceFault) })
        }
        // A real GPU would hang, and only one with a watchdog gives this status.
        &Cause::Deadlock(deadlock) => {
            (LAUNCH_TIMEOUT, of_deadlock(deadlock, plain(Kind::Deadlock)))
        }
        Cause::Unsupported(_) | Cause::BadLaunch(_) => (LAUNCH_FAILED, plain(Kind::DeviceFault)),
    };
    raw.notes.push(format!("it happened in {}", describe_thread(thread, client)));
    if let Some(bytes) = exhausted_heap {
        let variable = if client.is_libgomp { "" } else { ", which LIBOMPTARGET_HEAP_SIZE raises" };
        raw.notes
            .push(format!("before that, `malloc` had used up the heap of {bytes} bytes{variable}"));
    }
    raw.source_stack = source_stack(stack);
    (status, raw)
}

fn of_deadlock(deadlock: Deadlock, mut raw: RawFinding) -> RawFinding {
    let is_endless_loop = matches!(deadlock, Deadlock::Loop { .. });
    // A device runtime's barrier starts with one of the warp, so that is where threads may be stuck.
    let help = match is_endless_loop {
        false => {
            "make every thread of the team reach the same barriers, shuffles and votes, in the same order"
        }
        true => {
            "make sure that some thread changes what the loop waits for; teams need not run at the same time, so after a wait for other teams, do the rest in a second kernel"
        }
    };
    if let Deadlock::Loop { resident, unstarted: unstarted @ 1.. } = deadlock {
        raw.notes.push(format!(
            "the GPU holds {resident} of the kernel's teams at once, and {unstarted} more cannot start until one of those ends"
        ));
    }
    RawFinding { help: Some(help.into()), is_endless_loop, ..raw }
}

fn verb(kind: engine::AccessKind) -> AccessKind {
    match kind {
        engine::AccessKind::Read => AccessKind::Read,
        engine::AccessKind::Call => AccessKind::Jump,
        _ => AccessKind::Write,
    }
}

fn bad_access(
    kind: engine::AccessKind,
    address: usize,
    size: usize,
    place: &Place,
    gpu: usize,
) -> RawFinding {
    let (what, verb) = (kind_of(address, place, Some(gpu)), verb(kind));
    let with = |kind, message: &str| address::about(RawFinding::new(kind, message), address, what);
    let holder = match place {
        Place::Live(extent) | Place::Shared(Some(extent)) if what.is_inside() => Some(extent),
        _ => None,
    };
    let mut raw = match (kind, place, holder.filter(|extent| extent.holds(address, size))) {
        (engine::AccessKind::Free, ..) => RawFinding {
            help: Some("in a kernel, free each result of a kernel's `malloc` once".into()),
            ..with(
                Kind::InvalidFree,
                "the kernel freed an address that is no live result of its `malloc`",
            )
        },
        (engine::AccessKind::Call, ..)
            if !matches!(what, AddressKind::Host | AddressKind::Null) =>
        {
            with(Kind::DeviceFault, "the kernel called an address that is no function")
        }
        (engine::AccessKind::Update, Place::Local, _) => {
            let message =
                "the kernel made an atomic access to its own stack, which a GPU does not allow";
            RawFinding::new(Kind::DeviceFault, message)
        }
        (_, Place::Local, _) => RawFinding {
            help: Some(
                "check the index, and pass no thread's local variable to another thread".into(),
            ),
            ..RawFinding::new(
                Kind::OutOfBounds,
                format!("the kernel {verb} memory outside its thread's stack"),
            )
        },
        (_, Place::Shared(None), _) => {
            let message = format!("the kernel {verb} memory outside its team's shared variables");
            RawFinding::new(Kind::OutOfBounds, message)
        }
        (.., Some(Extent { usage: Usage::Constant(_), .. })) if verb == AccessKind::Write => {
            with(Kind::DeviceFault, "the kernel wrote to constant memory")
        }
        (.., Some(_)) => with(
            Kind::DeviceFault,
            "the kernel used an address of another state space than its instruction's",
        ),
        _ => address::kernel_access(verb, address, what),
    };
    if address >> 32 == usize::from_ne_bytes([POISON; 8]) >> 32 {
        raw.notes.push("such a pointer comes from device memory that nothing has written".into());
    }
    raw
}

/// "GPU thread 5 of block 2". These are not OpenMP's numbers, since a runtime may set threads aside.
/// It has all three dimensions if the launch uses them.
pub fn describe_thread(ThreadId { block, thread }: &ThreadId, client: &Client) -> String {
    let place = |place: &[u32; 3]| match place {
        [x, 0, 0] => x.to_string(),
        [x, y, z] => format!("({x}, {y}, {z})"),
    };
    match thread {
        // GCC makes each thread or worker a row of the block.
        [lane, row, 0] if client.is_libgomp => {
            format!("lane {lane} of thread {row} of block {}", place(block))
        }
        _ => format!("GPU thread {} of block {}", place(thread), place(block)),
    }
}

/// A stack of the engine's, as a finding has it.
pub fn source_stack(frames: &[engine::SourceFrame]) -> Vec<SourceFrame> {
    let convert = |frame: &engine::SourceFrame| SourceFrame {
        function: frame.function.clone(),
        file: frame.file.clone(),
        line: (frame.line > 0).then_some(frame.line),
        column: (frame.column > 0).then_some(frame.column),
        on_device: true,
        ..SourceFrame::default()
    };
    frames.iter().map(convert).collect()
}

// The host's faults on device addresses. Any other fault is passed on to the program.

pub static REPORTER: OnceLock<Reporter> = OnceLock::new();
static PROGRAMS_ACTION: ProgramsAction = ProgramsAction::new();

/// Starts watching for them. Only the first call counts.
pub fn catch_host_accesses(reporter: Reporter) {
    REPORTER.get_or_init(|| reporter);
    crate::mpi::attach();
    // SAFETY: the handler allocates only for a fault that is about to end the program.
    unsafe { PROGRAMS_ACTION.precede(libc::SIGSEGV, on_fault) };
}

/// Whether an address is one that the host cannot use.
pub fn is_on_device(address: &usize) -> bool {
    !is_forked_child()
        && !matches!(
            MEMORY.locate(*address),
            Place::Outside | Place::Live(Extent { gpu: None, .. })
        )
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: these are what the system passes to a handler.
    let Interrupted { instruction, address, is_write, .. } =
        unsafe { Interrupted::new(&*info, &*context.cast()) };
    if let Some(address) = address.filter(is_on_device) {
        let kind = if is_write { AccessKind::Write } else { AccessKind::Read };
        let record_stack = |stack: &mut Stack| stack.unwind_from(instruction);
        report_crash(REPORTER.get().copied(), record_stack, move || {
            let place = MEMORY.locate(address);
            let raw = address::host_access(kind, address, kind_of(address, &place, None));
            crate::memory::with_mapping(RawFinding { variable: variable_at(&place), ..raw })
        });
    }
    // SAFETY: these are what the system has passed.
    unsafe { PROGRAMS_ACTION.pass_on(signal, info, context) };
}
