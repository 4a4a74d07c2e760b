//! Passes the core's events to the checker, in a program that was built with `--check`.

use std::sync::{LazyLock, OnceLock};

use simrun_core::Detail;
use simrun_events::Event;
use simrun_events::checker::{CHECKER_SYMBOL, Checker, Runtime};
use simrun_events::findings::CHECK_VARIABLE;
use simrun_plugin_api::{DeviceAddr, HostAddr};

use crate::instance::runtime;
use crate::{environment, report};

static CHECKER: OnceLock<&Checker> = OnceLock::new();
static RUNTIME: Runtime = Runtime { reporter: super::REPORTER, view };

/// Looks for the checker, which a library that is about to register may have brought along.
pub(crate) fn connect() {
    let Some(symbol) = simrun_sys::loaded::symbol(CHECKER_SYMBOL) else { return };
    // SAFETY: the symbol has this type in every release, and the checker is never unloaded.
    let checker = unsafe { symbol.cast::<Checker>().as_ref() };
    let checker = checker.check_version().unwrap_or_else(|cause| report::stop_untested(cause));
    CHECKER.get_or_init(|| checker);
    runtime().listen(Detail::Events);
}

/// Whether the program was built with `--check`, or is run with it.
#[inline]
pub(super) fn is_checked_run() -> bool {
    static IS_ASKED_FOR: LazyLock<bool> =
        LazyLock::new(|| environment::switch(CHECK_VARIABLE, false));
    CHECKER.get().is_some() || *IS_ASKED_FOR
}

pub(crate) fn event(event: &Event<'_>) {
    CHECKER.get().inspect(|checker| checker.send(event, &RUNTIME));
}

extern "C" fn view(device: u32, address: DeviceAddr, len: usize) -> HostAddr {
    report::guarded(|| runtime().view(device, address, len).unwrap_or_default())
}
