//! The runtime's side of the C table: opening a plugin, and the [`Plugin`] trait over it.

use std::error::Error as _;
use std::ffi::c_void;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::import_device::LoadedDevice;
use super::text::checked;
use super::{ENTRY_POINT, RawDeviceInfo, Slice, Table, VERSION};
use crate::{
    Device, DeviceAddr, DeviceInfo, Error, HostAddr, Plugin, Reporter, Requirements, Result,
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
                .get::<unsafe extern "C" fn() -> *const Table>(ENTRY_POINT)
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
