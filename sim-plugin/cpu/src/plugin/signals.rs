//! Catches faults in the program's own process: those of a kernel that runs there, and those of the
//! host on a device address. Any other signal is passed on to the program's own handler or to the
//! default action.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, Weak};

use simrun_events::findings::{AddressKind, RawFinding, address, report_crash};
use simrun_sys::lock;
use simrun_sys::signal::{CRASHES, ProgramsAction};

use super::findings;
use super::memory::{DeviceGroup, Memory};
use crate::executor::crash::{self, Fault};
use crate::executor::{self, Loader};
use crate::failure::{AccessKind, Cause};

/// The images and the memory of each device whose kernels run in this process.
static DEVICES: Mutex<Vec<(Weak<Loader>, Weak<Memory>)>> = Mutex::new(Vec::new());
/// What the program had chosen for each of [`CRASHES`], where this module has taken its place.
static PREVIOUS: [ProgramsAction; CRASHES.len()] = [const { ProgramsAction::new() }; _];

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
    for (signal, previous) in CRASHES.into_iter().zip(&PREVIOUS).filter(|it| is_wanted(it.0)) {
        // SAFETY: the handler allocates only for a fault that is about to end the program.
        unsafe { previous.precede(signal, on_signal) };
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    executor::stop_if_libomp_lacks_threads(signal);
    // SAFETY: these are what the system passes to a handler.
    explain(&unsafe { Fault::new(&*info, &*context.cast()) });
    if let Some(index) = CRASHES.iter().position(|known| *known == signal) {
        // SAFETY: these are what the system has passed.
        unsafe { PREVIOUS[index].pass_on(signal, info, context) };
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
            address::host_access(kind, address, place)
        }
        Some((kind, address, place)) if !in_kernel => {
            address::misuse(&format!("a thread {kind}"), address, place)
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
fn report(fault: Option<&Fault>, raw: impl FnOnce() -> RawFinding + Send + 'static) {
    report_crash(findings::reporter(), |trace| crash::record_stack(fault, trace), raw);
}
