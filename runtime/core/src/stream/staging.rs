//! Copies that go through a buffer of the stream's, to change or spare the pointers in them.

use simrun_plugin_api::{DeviceAddr, HostAddr, Route};

use super::Stream;
use crate::{Result, VariableName};

pub(crate) const POINTER_SIZE: usize = size_of::<usize>();

/// A copy from the device that lands in a buffer first, and on the host at the next sync.
pub(super) struct Staged {
    buffer: Vec<u8>,
    host: HostAddr,
    /// The offsets of pointers that keep their host values, in order.
    kept: Vec<usize>,
}

impl Staged {
    /// Hands the bytes to the host, once they have arrived.
    #[inline(never)]
    pub(super) fn land(&self) {
        for gap in gaps(self.buffer.len(), self.kept.iter().copied()) {
            let (to, bytes) = (self.host + gap.start, &self.buffer[gap]);
            // SAFETY: see the top of the parent module.
            unsafe { to.as_ptr::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }
}

impl Stream<'_> {
    pub(crate) fn upload_bytes(
        &mut self,
        bytes: Vec<u8>,
        to: DeviceAddr,
        name: VariableName<'_>,
    ) -> Result<()> {
        let (from, len) = (HostAddr::from_ptr(bytes.as_ptr()), bytes.len());
        self.uploads.push(bytes);
        self.copy(Route::ToDevice { from, to }, len, name)
    }

    /// Uploads host bytes, with the pointers at the given offsets replaced.
    pub(crate) fn upload_patched(
        &mut self,
        (from, to): (HostAddr, DeviceAddr),
        len: usize,
        pointers: &[(usize, DeviceAddr)],
        name: VariableName<'_>,
    ) -> Result<()> {
        let mut bytes = vec![0; len];
        // SAFETY: see the top of the parent module.
        unsafe { from.as_ptr::<u8>().copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
        for (offset, value) in pointers {
            bytes[*offset..][..POINTER_SIZE].copy_from_slice(&value.0.to_ne_bytes());
        }
        self.upload_bytes(bytes, to, name)
    }

    /// Downloads bytes without ever writing the host's pointers at the offsets `kept`.
    pub(crate) fn download_around(
        &mut self,
        (from, host): (DeviceAddr, HostAddr),
        len: usize,
        kept: Vec<usize>,
        name: VariableName<'_>,
    ) -> Result<()> {
        let mut buffer = vec![0; len];
        let to = HostAddr::from_ptr(buffer.as_mut_ptr());
        self.downloads.push(Staged { buffer, host, kept });
        let queued = self.copy(Route::FromDevice { from, to }, len, name);
        if queued.is_err() {
            // The buffer must outlive the queue, but holds nothing for the host.
            self.uploads.extend(self.downloads.pop().map(|staged| staged.buffer));
        }
        queued
    }

    /// Reads a pointer that lies in device memory.
    pub(crate) fn read_pointer(&mut self, from: DeviceAddr) -> Result<DeviceAddr> {
        let mut value = DeviceAddr::NULL;
        let route = Route::FromDevice { from, to: HostAddr::from_ptr(&raw mut value) };
        let queued = self.copy(route, POINTER_SIZE, VariableName::default());
        self.finish(queued).map(|()| value)
    }
}

/// The non-empty ranges of `0..len` around the pointers at these ascending offsets.
pub(crate) fn gaps(
    len: usize,
    pointers: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = 0;
    (pointers.into_iter().chain([len]))
        .map(move |offset| std::mem::replace(&mut start, offset + POINTER_SIZE)..offset)
        .filter(|gap| !gap.is_empty())
}
