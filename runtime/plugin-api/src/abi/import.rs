//! The runtime's side of the C table: opening a plugin, and the [`Plugin`] trait over it.

use std::error::Error as _;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::text::checked;
use super::{ENTRY_POINT, RawDeviceInfo, Slice, Table, VERSION, *};
use crate::{
    Device, DeviceAddr, DeviceInfo, Error, HostAddr, Image, Launch, Plugin, Reporter, Requirements,
    Result,
};

/// Why a shared library cannot serve as a plugin.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenError {
    /// The dynamic loader refused it, for the reason given.
    #[error("{0}")]
    Load(String),
    /// It has no table.
    #[error("it is not a plugin: it has no `{ENTRY_POINT}` that returns a table")]
    NotAPlugin,
    /// Its table has another version.
    #[error("it was built for plugin interface {0}, and this runtime speaks {VERSION}")]
    Version(u32),
    /// Its table lacks a required function.
    #[error("its table lacks the required function `{0}`")]
    Incomplete(&'static str),
}

/// The name of the virtual GPU's plugin.
pub const VIRTUAL_GPU: &str = "sim-gpu";

/// Where a plugin's table is found.
pub struct Location {
    /// The shared library.
    pub path: PathBuf,
    /// The function there that returns the table.
    pub entry_point: &'static str,
}

impl Location {
    /// That of a plugin which is given by its path, or by its name in the runtime's folder.
    pub fn of(plugin: &str, folder: &Path) -> Self {
        // The virtual GPU's plugin is the CUDA plugin, on the virtual driver.
        let (name, entry_point) = match plugin {
            VIRTUAL_GPU => ("cuda", "simrun_virtual_gpu_table"),
            name => (name, ENTRY_POINT),
        };
        let path = match name.contains('/') {
            true => name.into(),
            false => folder.join(format!("libsimrun_plugin_{name}.so")),
        };
        Self { path, entry_point }
    }
}

/// A plugin behind its C table.
pub struct LoadedPlugin {
    table: Table,
}

impl LoadedPlugin {
    /// Opens a plugin's shared library, which then stays loaded.
    ///
    /// # Safety
    /// This runs the library's code, which must keep the table's contract.
    pub unsafe fn open(path: &Path) -> std::result::Result<Self, OpenError> {
        // SAFETY: the caller's promise.
        unsafe { Self::open_at(&Location { path: path.into(), entry_point: ENTRY_POINT }) }
    }

    /// Does the same for a library that may hold several plugins.
    ///
    /// # Safety
    /// As for [`Self::open`].
    pub unsafe fn open_at(location: &Location) -> std::result::Result<Self, OpenError> {
        let Location { path, entry_point } = location;
        // SAFETY: the caller trusts the library.
        let library =
            unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
                OpenError::Load(
                    error.source().map_or_else(|| error.to_string(), ToString::to_string),
                )
            })?;
        // Devices and their threads outlive any owner that could close it.
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the entry point has this type, and returns a table that lives as long as the library.
        unsafe {
            let entry_point = library
                .get::<unsafe extern "C" fn() -> *const Table>(*entry_point)
                .map_err(|_| OpenError::NotAPlugin)?;
            Self::from_table(entry_point())
        }
    }

    /// Checks and copies a table.
    ///
    /// # Safety
    /// `source` must be null, or start with a version and a size that is its own. Its functions must
    /// keep the table's contract for the rest of the process.
    pub unsafe fn from_table(source: *const Table) -> std::result::Result<Self, OpenError> {
        if source.is_null() {
            return Err(OpenError::NotAPlugin);
        }
        // SAFETY: every version of the table starts with these two words.
        let [version, size] = unsafe { source.cast::<[u32; 2]>().read() };
        if version != VERSION {
            return Err(OpenError::Version(version));
        }
        let mut table = Table::default();
        let words = (size as usize).min(size_of::<Table>()) / size_of::<usize>();
        // SAFETY: both hold that many words, and any word is a valid optional function pointer.
        unsafe { source.cast::<usize>().copy_to_nonoverlapping((&raw mut table).cast(), words) };
        match table.first_missing() {
            Some(function) => Err(OpenError::Incomplete(function)),
            None => Ok(Self { table }),
        }
    }
}

impl Plugin for LoadedPlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        // SAFETY: the slice is valid during the call.
        self.table.recognises.is_some_and(|recognises| unsafe { recognises(Slice::of(image)) })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        unsafe extern "C" fn visit(list: *mut c_void, raw: &RawDeviceInfo) {
            // SAFETY: the context is the list below, and the plugin lends the texts for this call.
            unsafe {
                (*list.cast::<Vec<DeviceInfo>>()).push(DeviceInfo {
                    name: raw.name.text().into_owned(),
                    architecture: raw.architecture.text().into_owned(),
                    uid: raw.uid.text().into_owned(),
                    details: raw.details.text().into_owned(),
                    memory: raw.memory,
                    capabilities: raw.capabilities,
                });
            }
        }

        let devices = self.table.devices.ok_or(Error::unsupported())?;
        let mut list = Vec::<DeviceInfo>::new();
        // SAFETY: the visitor and its context belong together.
        checked(|cause| unsafe { devices(visit, (&raw mut list).cast(), cause) })?;
        Ok(list)
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        // SAFETY: the slice is valid during the call.
        self.table.rank_image.map_or(0, |rank| unsafe { rank(index, Slice::of(image)) })
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        let start = self.table.start.ok_or(Error::unsupported())?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the sink is valid during the call.
        checked(|cause| unsafe { start(index, requirements, &mut handle, cause) })?;
        Ok(Box::new(LoadedDevice { table: self.table, handle }))
    }

    fn connect(&self, reporter: Reporter) {
        if let Some(connect) = self.table.connect {
            // SAFETY: the sink is valid during the call, and the reporter for good.
            _ = checked(|cause| unsafe { connect(reporter, cause) });
        }
    }

    fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        let (image_at, mut base, mut origin) = (self.table.image_at?, 0, Slice::of(&[]));
        // SAFETY: the sink is valid during the call, and the plugin keeps the origin for good.
        unsafe {
            checked(|cause| image_at(instruction, &mut base, &mut origin, cause)).ok()?;
            Some((base, str::from_utf8(origin.items()).ok()?))
        }
    }

    fn view(&self, index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        let (view, mut found) = (self.table.view?, HostAddr::NULL);
        // SAFETY: the sink is valid during the call.
        checked(|cause| unsafe { view(index, address, len, &mut found, cause) }).ok()?;
        Some(found)
    }
}

// The [`Device`] trait over a plugin's C table.

/// A device that `table.start` returned as `handle`.
pub(super) struct LoadedDevice {
    pub(super) table: Table,
    pub(super) handle: Handle,
}

// SAFETY: the table's contract lets any thread call a device at any time.
unsafe impl Send for LoadedDevice {}
// SAFETY: likewise.
unsafe impl Sync for LoadedDevice {}

/// Calls a function of the table on this device. With `-> out`, it also passes and returns a result.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),*) -> out) => {{
        let mut out = Default::default();
        call!($self.$function($($argument,)* &mut out)).map(|()| out)
    }};
    ($self:ident.$function:ident($($argument:expr),*)) => {
        match $self.table.$function {
            Some(function) => checked(|cause| {
                // SAFETY: the handle is live, the arguments are borrowed for the call, and the
                // callers of the trait's unsafe methods have made the promises that they need.
                unsafe { function($self.handle, $($argument,)* cause) }
            }),
            None => Err(Error::unsupported()),
        }
    };
}

impl Device for LoadedDevice {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        let raw = RawImage {
            bytes: Slice::of(image.bytes),
            origin: Slice::of(image.origin.as_bytes()),
            device_number: image.device_number,
            device_count: image.device_count,
        };
        call!(self.load(&raw) -> out)
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        call!(self.kernel(module, Slice::of(name.as_bytes())) -> out)
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        call!(self.global(module, Slice::of(name.as_bytes())) -> out)
    }

    fn set_indirect_calls(&self, table: &[IndirectCall]) -> Result<()> {
        call!(self.set_indirect_calls(Slice::of(table)))
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        call!(self.construct(module))
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        call!(self.unload(module))
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        call!(self.allocate(&request) -> out)
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        call!(self.free(kind, address))
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        call!(self.copy(queue, &route, len))
    }

    fn allocate_many(&self, orders: &mut [Order]) -> Result<usize> {
        call!(self.allocate_many(orders.as_mut_ptr(), orders.len()) -> out)
    }

    fn free_many(&self, addresses: &[DeviceAddr]) -> Result<usize> {
        call!(self.free_many(Slice::of(addresses)) -> out)
    }

    unsafe fn copy_many(&self, queue: &mut Queue, transfers: &[Transfer]) -> Result<usize> {
        call!(self.copy_many(queue, Slice::of(transfers)) -> out)
    }

    unsafe fn copy_rows(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        call!(self.copy_rows(queue, &route, &rows))
    }

    fn fill(&self, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        call!(self.fill(queue, at, byte, len))
    }

    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        call!(self.launch(queue, &RawLaunch::of(launch)))
    }

    fn launch_size(&self, launch: &Launch<'_>) -> Result<LaunchSize> {
        call!(self.launch_size(&RawLaunch::of(launch)) -> out)
    }

    fn shared_memory_limit(&self) -> Result<usize> {
        call!(self.shared_memory_limit() -> out)
    }

    fn sync(&self, queue: &mut Queue) -> Result<()> {
        call!(self.sync(queue))
    }

    fn record_event(&self, queue: &mut Queue) -> Result<Event> {
        call!(self.record_event(queue) -> out)
    }

    fn wait_event(&self, event: Event) -> Result<()> {
        call!(self.wait_event(event))
    }

    fn release_event(&self, event: Event) -> Result<()> {
        call!(self.release_event(event))
    }

    fn open_interop(&self) -> Result<Interop> {
        call!(self.open_interop() -> out)
    }

    fn wait_interop(&self, interop: &Interop) -> Result<()> {
        call!(self.wait_interop(interop))
    }

    fn close_interop(&self, interop: &Interop) -> Result<()> {
        call!(self.close_interop(interop))
    }

    fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        call!(self.pin(at, len) -> out)
    }

    fn unpin(&self, at: HostAddr) -> Result<()> {
        call!(self.unpin(at))
    }

    fn note(&self, note: Note, text: &str) {
        let send = || -> Result<()> { call!(self.note(note, Slice::of(text.as_bytes()))) };
        _ = send();
    }
}

impl Drop for LoadedDevice {
    fn drop(&mut self) {
        if let Some(stop) = self.table.stop {
            // SAFETY: the handle is live, and not used again.
            unsafe { stop(self.handle) }
        }
    }
}
