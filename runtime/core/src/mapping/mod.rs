//! A device's data environment.
//!
//! A construct plans all of its items under the table's lock, then copies without it. Within one
//! construct a mapping's count changes at most once, however many items lie in it, and every item
//! sees whether that construct made or ends the mapping. So the order of clauses does not matter,
//! and neither does the compiler's record of which item is a member of which.
//!
//! While a construct copies, the mappings concerned are *in transit* under its ticket. Another
//! construct that needs one of them waits before it changes anything, so nobody holds a mapping in
//! transit while waiting for another. Transit ends before a kernel starts, or is left to an event
//! ahead of the kernel, since that kernel may wait for another that maps the same data.

mod attach;
mod enter;
mod entries;
mod exit;
mod explicit;
mod index;
mod prefetch;
mod reserve;
mod table;
mod transfer;
mod transit;
mod update;

pub(crate) use enter::Entered;
pub(crate) use exit::exit_data;
pub(crate) use update::update;

use self::table::Table;
use crate::MappingView;
use simrun_plugin_api::HostAddr;
use simrun_sys::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering, rank};

type TableGuard<'a> = MutexGuard<'a, Table, { rank::MAPPINGS }>;

#[derive(Default)]
pub(crate) struct Mappings {
    table: Mutex<Table, { rank::MAPPINGS }>,
    transit_changed: Condvar,
    /// Written under the table's lock.
    retired: AtomicBool,
}

impl Mappings {
    pub(crate) fn visit(&self, visit: impl FnMut(MappingView<'_>)) {
        self.table.lock().views().for_each(visit);
    }

    pub(crate) fn is_attached(&self, pointer: HostAddr) -> bool {
        let table = self.table.lock();
        let holder = table.containing(pointer, 1).map(|key| &table.entries[key]);
        holder.is_some_and(|it| it.attached_in(pointer, pointer + 1).next().is_some())
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.table.is_free_and(|table| table.transits.is_empty())
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    /// What the device may hold that the host does not, in words.
    pub(crate) fn data_on_device_alone(&self) -> Option<&'static str> {
        self.table.lock().data_on_device_alone()
    }

    /// Closes the device to all further use, unless it may hold data that the host does not.
    pub(crate) fn retire(&self) -> Result<(), &'static str> {
        let table = self.table.lock();
        if !self.is_retired() {
            table.data_on_device_alone().map_or(Ok(()), Err)?;
            self.retired.store(true, Ordering::Release);
        }
        Ok(())
    }
}
