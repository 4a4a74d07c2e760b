//! The checker, which `simrun cc --check` links into a program. `docs/findings.md` is its manual.
//!
//! - `hooks` are what the compiler's instrumentation calls, and the C library's functions that this
//!   library stands in front of.
//! - Each byte of device memory has a `state` on the `board`, which device processes share.
//! - `device` judges a kernel's accesses, in whichever process runs it, and `host` the program's.
//! - `notes` follows the runtime: `pair` ties each mapping's host bytes to their states.
//! - `order` knows which tasks and threads are ordered, and `race` compares those that are not.

mod board;
mod device;
mod hooks;
mod host;
mod notes;
mod order;
mod pair;
mod race;
mod seen;
mod state;
mod thread;
mod wording;

use std::sync::OnceLock;

use simrun_events::checker::{Checker, Runtime};
use simrun_events::findings::RawFinding;
use simrun_plugin_api::Urgency;
use simrun_sys::lock;

#[unsafe(export_name = "simrun_checker")]
static CHECKER: Checker = Checker {
    version: simrun_events::VERSION,
    event: notes::receive,
    shadow_memory: board::create,
    attach: board::attach,
};

/// The runtime, from its first event on.
static RUNTIME: OnceLock<&Runtime> = OnceLock::new();

fn report(raw: &RawFinding, urgency: Urgency) {
    RUNTIME.get().inspect(|runtime| raw.send(runtime.reporter, urgency));
}

/// A load or store of the program's.
#[derive(Clone, Copy, Debug)]
struct Access {
    address: usize,
    len: usize,
    is_write: bool,
    /// Atomics race with nothing.
    is_atomic: bool,
    /// Where its hook returns to.
    caller: usize,
}

impl Access {
    #[inline(always)]
    fn new(address: usize, len: usize, is_write: bool, caller: usize) -> Self {
        Self { address, len, is_write, is_atomic: false, caller }
    }

    fn bytes(&self) -> std::ops::Range<usize> {
        self.address..self.address.saturating_add(self.len)
    }
}
