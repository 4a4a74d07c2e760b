//! Turns a crash into last words for the program, and a jump to a host function into a call of the
//! device's.

use std::ffi::{c_int, c_void};

use simrun_sim_channel::{LastWords, Text};
use simrun_sim_executor::crash::{self, Cause, Fault};

use crate::DEVICE;

pub fn catch_crashes() {
    crash::set_reporter(leave_last_words);
    for signal in crash::SIGNALS {
        // SAFETY: the handler neither allocates nor waits for anything that its thread could hold.
        unsafe { crash::catch(signal, on_signal) };
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    simrun_sim_executor::stop_if_libomp_lacks_threads(signal);
    // SAFETY: these are what the system passes to a handler.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    let fault = Fault::new(info, context);
    // Before 23, clang calls a `declare target indirect` function through its host address.
    match DEVICE.get().and_then(|device| device.loader.indirect_call(fault.instruction)) {
        Some(function) => context.uc_mcontext.gregs[libc::REG_RIP as usize] = function as i64,
        None => crash::end(fault.cause, Some(&fault)),
    }
}

fn leave_last_words(cause: Cause, fault: Option<&Fault>) {
    let address = match cause {
        Cause::Access { address, .. } => address,
        _ => LastWords::NO_ADDRESS,
    };
    let words =
        LastWords { text: Text::new(format_args!("the kernel {cause}")), address, is_crash: 1 };
    // When several threads crash, the first must get to finish its sentence. It ends the process.
    let Some(device) = DEVICE.get() else { return };
    if device.channel.leave_last_words(&words) {
        // SAFETY: this thread was the first.
        unsafe { device.channel.leave_last_stack(|trace| crash::record_stack(fault, trace)) };
    } else {
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}
