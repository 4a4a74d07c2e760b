//! The images of one device.

mod bind;
mod host;
mod module;
mod object;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::builtins::Builtins;
use crate::{Load, Loaded, ParsedImage, Reply, Request};
use bind::Binder;
use host::HostLibraries;
pub(crate) use host::SharedObject;
use module::Module;

/// Loads, constructs and unloads the images of one device, in this process.
pub struct Loader {
    /// In the order of loading, since module numbers ascend.
    modules: Mutex<BTreeMap<u64, Arc<Module>>>,
    libraries: HostLibraries,
    builtins: Builtins,
}

impl Loader {
    /// A loader for a device that runs in the program's own process.
    pub fn in_program() -> io::Result<Self> {
        Self::new(HostLibraries::in_program())
    }

    /// A loader for the one device of this process.
    pub fn in_device_process() -> io::Result<Self> {
        Self::new(HostLibraries::in_device_process())
    }

    fn new(libraries: HostLibraries) -> io::Result<Self> {
        Ok(Self { modules: Mutex::default(), libraries, builtins: Builtins::new()? })
    }

    /// Carries out a request. `image` is for [`Request::Load`].
    ///
    /// # Safety
    /// Constructors and destructors are the program's own code. `Load::shared_data` must be what it
    /// says, and no kernel of a module may run once it is unloaded.
    pub unsafe fn handle(&self, request: Request, image: &[u8]) -> Reply {
        let missing = || "the image is not loaded".to_owned();
        match request {
            // SAFETY: the caller's promise.
            Request::Load(load) => return unsafe { self.load(&load, image) }.map(Some),
            Request::Construct(number) => {
                let module = self.modules().get(&number).cloned().ok_or_else(missing)?;
                // SAFETY: the caller's promise.
                unsafe { module.construct() }.map_err(|error| error.to_string())?;
            }
            Request::Unload(number) => {
                let module = self.modules().remove(&number).ok_or_else(missing)?;
                // SAFETY: the caller's promise.
                unsafe { module.destruct() }.map_err(|error| error.to_string())?;
            }
            Request::SetIndirectCalls(table) => self.builtins.device().set_indirect_calls(table),
        }
        Ok(None)
    }

    /// The device's version of a `declare target indirect` function.
    pub fn indirect_call(&self, host_address: usize) -> Option<usize> {
        self.builtins.device().indirect_call(host_address)
    }

    /// Whether an address lies in one of the images. Never waits, so a signal handler may ask.
    pub fn holds(&self, address: usize) -> bool {
        let modules = self.modules.try_lock();
        modules.is_ok_and(|modules| modules.values().any(|it| it.object.span.contains(&address)))
    }

    /// # Safety
    /// `load.shared_data` must be what it says.
    unsafe fn load(&self, load: &Load, bytes: &[u8]) -> Result<Loaded, String> {
        let image = ParsedImage::parse(bytes)?;
        self.builtins.device().set_identity(load.device_number, load.device_count);
        let earlier: Vec<_> = self.modules().iter().map(|(k, it)| (*k, Arc::clone(it))).collect();
        let mut binder = Binder::new(self, &load.libraries, &earlier);
        let imports = binder.bind_all(&image)?;
        if let Some(board) = &load.checker_board {
            crate::checker::attach(&load.libraries, board, load.device_number)?;
        }
        let (openmp, providers) = binder.finish();
        let numbers = providers.keys().copied().collect();
        // SAFETY: the caller's promise.
        let module = unsafe {
            Module::new(
                &image,
                &imports,
                load.shared_data,
                openmp,
                providers.into_values().collect(),
            )
        }?;
        crate::teams::forget_combined_loops();
        let base = module.object.base;
        self.modules().insert(load.module, Arc::new(module));
        Ok(Loaded { base, openmp, providers: numbers })
    }

    fn modules(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Module>>> {
        self.modules.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
