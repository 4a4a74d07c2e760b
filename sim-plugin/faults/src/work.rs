//! Copies and fills, as values that can be run later, or damaged.

use simrun_plugin_api::{
    Allocation, Device, DeviceAddr, HostAddr, MemoryKind, Queue, Result, Route, Rows, Transfer,
    taken,
};
use simrun_scenario::config::{DeviceConfig, Link, Op};

/// Ends an operation that the wrapped device was offered as a batch of one: if it has not `taken` that,
/// it is asked for the operation `alone`, as the runtime would ask.
pub fn or_alone(answer: Result<usize>, alone: impl FnOnce() -> Result<()>) -> Result<()> {
    if taken(answer)? == 0 { alone() } else { Ok(()) }
}

#[derive(Clone, Copy)]
pub enum Work {
    Copy(Route, usize),
    /// A copy that came in a batch, and so goes to the wrapped device in one.
    Batched(Route, usize),
    Rows(Route, Rows),
    Fill(DeviceAddr, u8, usize),
}

impl Work {
    pub fn route(self) -> Option<Route> {
        match self {
            Self::Copy(route, _) | Self::Batched(route, _) | Self::Rows(route, _) => Some(route),
            Self::Fill(..) => None,
        }
    }

    pub fn op(self) -> Op {
        match self.route() {
            Some(Route::ToDevice { .. }) => Op::ToDevice,
            Some(Route::FromDevice { .. }) => Op::FromDevice,
            Some(Route::OnDevice { .. } | Route::ToPeer { .. }) => Op::DeviceToDevice,
            None => Op::Fill,
        }
    }

    pub fn link(self, device: &DeviceConfig) -> Link {
        match self.route() {
            Some(Route::ToDevice { .. }) => device.to_device,
            Some(Route::FromDevice { .. }) => device.from_device,
            Some(Route::ToPeer { .. }) => device.to_peer,
            Some(Route::OnDevice { .. }) | None => Link::default(),
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Copy(_, len) | Self::Batched(_, len) | Self::Fill(_, _, len) => len,
            Self::Rows(_, rows) => rows.bytes(),
        }
    }

    /// Whether a device may answer `Unsupported`, which its caller must hear at once.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::Rows(..) | Self::Fill(..))
            || matches!(self.route(), Some(Route::ToPeer { .. }))
    }

    /// # Safety
    /// As for [`Device::copy`].
    pub unsafe fn queue(self, device: &dyn Device, queue: &mut Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Copy(route, len) => device.copy(queue, route, len),
                Self::Batched(route, len) => {
                    let taken = device.copy_many(queue, &[Transfer { route, len }]);
                    or_alone(taken, || device.copy(queue, route, len))
                }
                Self::Rows(route, rows) => device.copy_rows(queue, route, rows),
                Self::Fill(at, byte, len) => device.fill(queue, at, byte, len),
            }
        }
    }

    /// Inverts one of the bytes that this work, which has been queued, writes.
    ///
    /// # Safety
    /// As for [`Device::copy`].
    pub unsafe fn corrupt(self, device: &dyn Device, queue: &mut Queue, choice: u64) -> Result<()> {
        let at = choice as usize % self.size();
        let route = match self {
            Self::Fill(start, byte, _) => return device.fill(queue, start + at, !byte, 1),
            Self::Copy(route, _) | Self::Batched(route, _) => route.advanced(at, at),
            Self::Rows(route, Rows { width, from_pitch, to_pitch, .. }) => {
                let (row, column) = (at / width, at % width);
                route.advanced(row * from_pitch + column, row * to_pitch + column)
            }
        };
        device.sync(queue)?;
        // SAFETY: each host end is the caller's, or a local byte that outlives the sync.
        unsafe {
            let mut copy = |route| device.copy(queue, route, 1).and(device.sync(queue));
            let mut byte = 0u8;
            let local = HostAddr::from_ptr(&raw mut byte);
            match route {
                Route::ToDevice { from, .. } => {
                    local.as_ptr::<u8>().write(from.as_ptr::<u8>().read())
                }
                Route::FromDevice { from, .. }
                | Route::OnDevice { from, .. }
                | Route::ToPeer { from, .. } => {
                    copy(Route::FromDevice { from, to: local })?;
                }
            }
            *local.as_ptr::<u8>() ^= 0xff;
            match route {
                Route::FromDevice { to, .. } => {
                    to.as_ptr::<u8>().write(local.as_ptr::<u8>().read())
                }
                Route::ToDevice { to, .. } | Route::OnDevice { to, .. } => {
                    copy(Route::ToDevice { from: local, to })?;
                }
                Route::ToPeer { to, peer, .. } => {
                    let from = device.allocate(Allocation::new(MemoryKind::Device, 1))?;
                    let relayed = copy(Route::ToDevice { from: local, to: from })
                        .and_then(|()| copy(Route::ToPeer { from, to, peer }));
                    relayed.and(device.free(MemoryKind::Device, from))?;
                }
            }
        }
        Ok(())
    }
}
