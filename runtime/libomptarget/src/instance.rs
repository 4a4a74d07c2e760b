//! The process's one runtime. It is never dropped: programs offload from their destructors.

use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use simrun_core::{Runtime, Settings};
use simrun_events::tally::{self, Count};
use simrun_sys::allocator::Recycling;

use crate::{dynamic_loader, environment, findings, listener, log, plugins, report};

/// With the system's allocator alone, the benchmark's `mapper_deep_copy` takes almost twice as long
/// (385 ns against 200 ns) whenever the layout of the heap lets glibc trim it.
#[global_allocator]
static ALLOCATOR: Recycling = Recycling::empty();

/// The runtime that this process uses. It is null at first, and again in a forked child.
static CURRENT: AtomicPtr<Runtime> = AtomicPtr::new(null_mut());
/// In a forked child, the runtime that its parent was using.
static INHERITED: AtomicPtr<Runtime> = AtomicPtr::new(null_mut());
/// Set in a child that was forked while another thread was at work in the runtime. Waiting for that
/// thread, which the child does not have, would take for ever.
static WAS_FORKED_MID_CALL: AtomicBool = AtomicBool::new(false);

/// Runs when this library is loaded, which is before the program can change its environment.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        for (name, value) in tally::lost_variables() {
            // SAFETY: a program loads this library before it starts threads, or else with `dlopen`, whose
            // constructors may change the environment too.
            unsafe { std::env::set_var(name, value) };
        }
        simrun_sys::environment::remember();
        findings::remember_files();
        tally::count(Count::Loads);
    }
    construct
};

static FIRST: LazyLock<Runtime> = LazyLock::new(|| {
    // SAFETY: the handler neither waits nor allocates.
    unsafe { simrun_sys::fork::in_child(in_forked_child) };
    log::configure(
        environment::number("LIBOMPTARGET_INFO"),
        environment::number("LIBOMPTARGET_DEBUG") != 0,
    );
    environment::warn_of_ignored();
    simrun_sys::libomp::load();
    let eager = !environment::switch("LIBOMPTARGET_LAZY_DEVICE_INIT", true);
    let runtime = Runtime::new(
        plugins::open(),
        Settings {
            policy: environment::policy,
            eager,
            with_dynamic_loader: dynamic_loader::with_lock,
        },
        Box::new(listener::Listeners),
    );
    listener::detail().inspect(|detail| runtime.listen(*detail));
    runtime
});

fn leaked(runtime: &AtomicPtr<Runtime>) -> Option<&'static Runtime> {
    // SAFETY: both pointers are null, or lead to a runtime that is never dropped.
    unsafe { runtime.load(Ordering::Acquire).as_ref() }
}

extern "C" fn in_forked_child() {
    let parents = CURRENT.swap(null_mut(), Ordering::AcqRel);
    if !parents.is_null() {
        INHERITED.store(parents, Ordering::Release);
    }
    let is_at_rest = leaked(&INHERITED).is_some_and(Runtime::is_at_rest) && findings::is_at_rest();
    WAS_FORKED_MID_CALL.fetch_or(!is_at_rest, Ordering::Relaxed);
    findings::reset_in_child();
}

pub(crate) fn was_forked_mid_call() -> bool {
    WAS_FORKED_MID_CALL.load(Ordering::Relaxed)
}

/// The runtime, unless this process has not needed one yet.
pub(crate) fn existing() -> Option<&'static Runtime> {
    leaked(&CURRENT)
}

#[inline]
pub(crate) fn runtime() -> &'static Runtime {
    existing().unwrap_or_else(create)
}

#[cold]
fn create() -> &'static Runtime {
    if was_forked_mid_call() {
        report::stop(
            "this process cannot offload: it was forked while another thread was doing so",
        );
    }
    let new: &'static Runtime = match leaked(&INHERITED) {
        Some(parents) => {
            Box::leak(Box::new(parents.for_forked_child(Box::new(listener::Listeners))))
        }
        None => &FIRST,
    };
    // Of threads that race, the first wins. The others' runtimes have started nothing.
    let new = std::ptr::from_ref(new).cast_mut();
    _ = CURRENT.compare_exchange(null_mut(), new, Ordering::AcqRel, Ordering::Acquire);
    runtime()
}
