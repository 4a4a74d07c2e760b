//! Catches faults in the program's own process: those of a kernel that runs there, and those of the
//! host on a device address. Any other signal is passed on to the program's own handler or to the
//! default action.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};

use simrun_events::findings::{Kind, RawFinding, Stack};
use simrun_sys::lock;
use simrun_sys::thread::spawn;

use super::findings::{self, AddressKind};
use super::memory::{DeviceGroup, Memory};
use crate::executor::crash::{self, Fault, Handler, SIGNALS};
use crate::executor::{self, Loader};
use crate::failure::{AccessKind, Cause};

/// The images and the memory of each device whose kernels run in this process.
static DEVICES: Mutex<Vec<(Weak<Loader>, Weak<Memory>)>> = Mutex::new(Vec::new());
/// What the program had chosen for each of [`SIGNALS`], where this module has taken its place.
static PREVIOUS: [OnceLock<libc::sigaction>; SIGNALS.len()] = [const { OnceLock::new() }; _];
/// Room for a stack trace, which is too large for a signal stack. Its lock also lets only one
/// thread report when a whole team crashes.
static TRACE: Mutex<Stack> = Mutex::new(Stack::EMPTY);

pub fn report_crashes_of(loader: &Arc<Loader>, memory: &Arc<Memory>) {
    let mut devices = lock(&DEVICES);
    devices.retain(|(loader, _)| loader.strong_count() > 0);
    devices.push((Arc::downgrade(loader), Arc::downgrade(memory)));
    crash::set_reporter(|cause, fault| report(fault, move || kernel_crash(cause, None)));
    catch(|_| true);
}

/// Watches for the host's use of addresses that only device processes can reach.
pub fn report_device_pointers() {
    if findings::reporter().is_some() {
        catch(|signal| signal == libc::SIGSEGV);
    }
}

fn catch(is_wanted: impl Fn(c_int) -> bool) {
    for (signal, previous) in SIGNALS.into_iter().zip(&PREVIOUS).filter(|it| is_wanted(it.0)) {
        let action = crash::action(signal);
        if previous.set(action).is_ok() && action.sa_sigaction != libc::SIG_IGN {
            // SAFETY: the handler allocates only for a fault that is about to end the program.
            unsafe { crash::catch(signal, on_signal) };
        }
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    executor::stop_if_libomp_lacks_threads(signal);
    // SAFETY: these are what the system passes to a handler.
    let (details, fault) = unsafe { (&*info, Fault::new(&*info, &*context.cast())) };
    explain(&fault);
    let index = SIGNALS.iter().position(|known| *known == signal);
    let Some(previous) = index.and_then(|index| PREVIOUS[index].get()) else { return };
    let is_default = previous.sa_sigaction == libc::SIG_DFL;
    // SAFETY: this does what the system would have done for the program's own choice.
    unsafe {
        if is_default || previous.sa_flags & libc::SA_RESETHAND != 0 {
            libc::signal(signal, libc::SIG_DFL);
        }
        if !is_default {
            // A handler that takes the signal alone ignores the other two registers.
            std::mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, context);
        } else if details.si_code <= 0 || signal == libc::SIGTRAP {
            // A fault needs no `raise`: its instruction runs again and faults again, which is where
            // a debugger should stop.
            libc::raise(signal);
        }
    }
}

fn explain(fault: &Fault) {
    let (cause, access) = (fault.cause, fault.cause.access());
    let running = DEVICES.try_lock().ok().and_then(|devices| {
        let runs_it =
            |loader: &Weak<Loader>| loader.upgrade().is_some_and(|it| it.holds(fault.instruction));
        devices.iter().find(|(loader, _)| runs_it(loader))?.1.upgrade()
    });
    let owner = access.and_then(|(_, at)| DeviceGroup::current()?.members().find(|it| it.owns(at)));
    // A team thread inside the C library cannot be told from one of the program's.
    let in_kernel = fault.on_kernel_stack || running.is_some();
    if !in_kernel && owner.is_none() {
        return;
    }
    let memory = running.or(owner);
    let is_isolated = memory.as_ref().is_some_and(|memory| memory.is_isolated());
    let access = access.map(|(kind, at)| {
        (kind, at, memory.map_or_else(|| AddressKind::outside(at), |memory| memory.classify(at)))
    });
    report(Some(fault), move || match access {
        Some((kind, address, place)) if !in_kernel && is_isolated => {
            let message = format!("the host {kind} device memory");
            findings::about(RawFinding::new(Kind::DevicePointerOnHost, message), address, place)
        }
        Some((kind, address, place)) if !in_kernel => {
            findings::misuse(&format!("a thread {kind}"), address, place)
        }
        _ => kernel_crash(cause, access),
    });
}

fn kernel_crash(cause: Cause, access: Option<(AccessKind, usize, AddressKind)>) -> RawFinding {
    // Here host memory is within a kernel's reach, so a fault on it has some other cause.
    let access = access.filter(|(.., place)| !matches!(place, AddressKind::Host));
    findings::crash(cause, access)
}

/// Ends the program with a finding, unless that is suppressed or no runtime listens.
#[inline(never)]
fn report(fault: Option<&Fault>, raw: impl FnOnce() -> RawFinding + Send + 'static) {
    let mut trace = lock(&TRACE);
    simrun_sys::stdio::try_flush_output();
    crash::record_stack(fault, &mut trace);
    let stack = trace.frames();
    trace.clear();
    // Reporting needs more stack than a signal handler may have, so another thread does it.
    let (done, wait) = mpsc::channel::<()>();
    let tell = move || {
        let raw = RawFinding { stack, fails_operation: true, ..raw() };
        match findings::reporter() {
            Some(reporter) => raw.send(reporter, simrun_plugin_api::Urgency::Fatal),
            None => simrun_sys::print("error", format!("{}: {}", raw.message, raw.notes.concat())),
        }
    };
    let _ = spawn(c"simrun-report", move || {
        tell();
        drop(done);
    });
    let _ = wait.recv();
}
