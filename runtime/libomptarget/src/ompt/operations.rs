//! The callbacks about constructs, data operations and kernels. The EMI form wins if both are set.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use simrun_events::{DeviceEvent, Directive, Work};
use simrun_plugin_api::Route;
use simrun_sys::{loaded, stack};

use super::devices;
use super::tool::{self, Data, DataOperation, Endpoint};
use crate::instance::runtime;

/// What `ompt_target_t` adds for `nowait`.
const NOWAIT: c_int = 8;

/// A device, where none is the host, and an address on it.
type Place = (Option<u32>, usize);

#[derive(Clone, Copy)]
struct Transfer {
    operation: DataOperation,
    from: Place,
    to: Place,
    len: usize,
}

/// One call of an entry point. A callback that calls the API makes another, with its own state.
#[derive(Default)]
pub(super) struct Call {
    nowait: bool,
    caller: OnceCell<usize>,
    in_construct: Cell<bool>,
    /// How much work is open. Only the outermost is the program's.
    depth: Cell<u32>,
    /// The tool's words in the EMI form, and our identifiers in the plain one.
    target: Cell<Data>,
    operation: Cell<Data>,
    /// Allocations that were made under the mapping table's lock.
    unreported: Cell<Vec<Transfer>>,
}

fn new_id() -> Data {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Call {
    pub(super) fn new(nowait: bool) -> Self {
        Self { nowait, ..Self::default() }
    }

    pub(super) fn note(&self, device: u32, event: &DeviceEvent<'_>) {
        match *event {
            DeviceEvent::Began(directive, ..) => self.construct(Endpoint::Begin, device, directive),
            DeviceEvent::Ended(directive) => self.construct(Endpoint::End, device, directive),
            DeviceEvent::Starting(work) if self.depth.replace(self.depth.get() + 1) == 0 => {
                self.work(Endpoint::Begin, device, work);
            }
            DeviceEvent::Finished(work) | DeviceEvent::Failed(work)
                if self.depth.replace(self.depth.get() - 1) == 1 =>
            {
                self.work(Endpoint::End, device, work);
            }
            _ => {}
        }
    }

    /// `codeptr_ra`. Unwinding finds it, so that the entry points cost nothing more without a tool.
    fn caller(&self) -> usize {
        *self
            .caller
            .get_or_init(|| stack::first_outside(loaded::this_object()).map_or(0, |it| it.0))
    }

    /// Makes the callbacks that had to wait for a lock to be released.
    fn catch_up(&self) {
        devices::catch_up();
        for allocation in self.unreported.take() {
            self.transfer(Endpoint::Begin, Transfer { to: (allocation.to.0, 0), ..allocation });
            self.transfer(Endpoint::End, allocation);
        }
    }

    fn construct(&self, endpoint: Endpoint, device: u32, directive: Directive) {
        self.catch_up();
        self.in_construct.set(endpoint == Endpoint::Begin);
        let kind = match directive {
            Directive::Target => 1,
            Directive::EnterData => 2,
            Directive::ExitData => 3,
            Directive::Update => 4,
        } + if self.nowait { NOWAIT } else { 0 };
        let (device, (task, target_task)) = (device as c_int, tool::tasks());
        if let Some(callback) = tool::target_emi() {
            let target = self.target.as_ptr();
            return callback(kind, endpoint, device, task, target_task, target, self.caller());
        }
        if endpoint == Endpoint::Begin {
            self.target.set(new_id());
        }
        if let Some(callback) = tool::target() {
            callback(kind, endpoint, device, task, self.target.get(), self.caller());
        }
    }

    fn work(&self, endpoint: Endpoint, device: u32, work: Work<'_>) {
        if let Work::Kernel(_, size) = work {
            self.catch_up();
            return self.submit(endpoint, size.teams[0]);
        }
        let Some(transfer) = Transfer::of(device, work) else { return };
        if !(matches!(work, Work::Allocate { .. }) && self.in_construct.get()) {
            self.catch_up();
            self.transfer(endpoint, transfer);
        } else if endpoint == Endpoint::End {
            let mut unreported = self.unreported.take();
            unreported.push(transfer);
            self.unreported.set(unreported);
        }
    }

    fn transfer(&self, endpoint: Endpoint, Transfer { operation, from, to, len }: Transfer) {
        let number = |(device, _): Place| device.unwrap_or_else(host_number) as c_int;
        let (source, destination) = (number(from), number(to));
        if let Some(callback) = tool::data_operation_emi() {
            let (task, target, id) = (tool::tasks().1, self.target.as_ptr(), self.word(endpoint));
            let at = self.caller();
            callback(
                endpoint,
                task,
                target,
                id,
                operation,
                from.1,
                source,
                to.1,
                destination,
                len,
                at,
            );
        } else if let Some(callback) = tool::data_operation() {
            // An allocation has no address to report until its end.
            let is_allocation = matches!(operation, DataOperation::Allocate);
            if is_allocation == (endpoint == Endpoint::End) {
                let (target, at) = (self.target.get(), self.caller());
                callback(target, new_id(), operation, from.1, source, to.1, destination, len, at);
            }
        }
    }

    fn submit(&self, endpoint: Endpoint, teams: u32) {
        if let Some(callback) = tool::submit_emi() {
            callback(endpoint, self.target.as_ptr(), self.word(endpoint), teams);
        } else if let (Some(callback), Endpoint::Begin) = (tool::submit(), endpoint) {
            callback(self.target.get(), new_id(), teams);
        }
    }

    /// The tool's word for an operation, which starts as zero.
    fn word(&self, endpoint: Endpoint) -> *mut Data {
        if endpoint == Endpoint::Begin {
            self.operation.set(0);
        }
        self.operation.as_ptr()
    }
}

fn host_number() -> u32 {
    runtime().device_count() as u32
}

impl Transfer {
    /// None for work that OpenMP 5.2 has no operation for.
    fn of(device: u32, work: Work<'_>) -> Option<Self> {
        use DataOperation::*;
        let (here, nowhere) = (Some(device), (None, 0));
        let (operation, from, to, len) = match work {
            Work::Allocate { len, host, address, .. } => {
                (Allocate, (None, host.0), (here, address.0), len)
            }
            Work::Free(address) => (Delete, (here, address.0), nowhere, 0),
            Work::Copy(route, rows, _) => {
                let len = rows.bytes();
                match route {
                    Route::ToDevice { from, to } => (ToDevice, (None, from.0), (here, to.0), len),
                    Route::FromDevice { from, to } => {
                        (FromDevice, (here, from.0), (None, to.0), len)
                    }
                    Route::OnDevice { from, to } => (FromDevice, (here, from.0), (here, to.0), len),
                    Route::ToPeer { .. } => return None,
                }
            }
            Work::Exchange { from, to, destination, len } => {
                (FromDevice, (here, from.0), (Some(destination), to.0), len)
            }
            Work::Associate { host, address, len } => {
                (Associate, (None, host.0), (here, address.0), len)
            }
            Work::Disassociate(host) => (Disassociate, (None, host.0), (here, 0), 0),
            Work::Start(_) | Work::Load { .. } | Work::Fill { .. } | Work::Kernel(..) => {
                return None;
            }
        };
        Some(Self { operation, from, to, len })
    }
}
