//! Loads the images of one device, and decides what each of their imports means there.

mod host;
mod module;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use simrun_events::checker::{self, CHECKER_FILE, CHECKER_SYMBOL, Checker};
use simrun_sys::lock;

use super::builtins::{self, Builtins};
use super::image::{Import, ParsedImage};
use super::libraries::{Library, is_offload_runtime, thread_local_of};
use super::openmp::{self, OpenMpUse};
use super::teams;
use host::HostLibraries;
use module::{Binding, MappedImage, Module};

/// A change to the code on a device, in a form that can travel between processes. Modules are numbered by the sender.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Map the image that comes with the request, and bind its imports.
    Load(Load),
    /// Run a module's constructors.
    Construct(u64),
    /// Run a module's destructors and release it.
    Unload(u64),
    /// Replace the pairs of host and device function, which are sorted.
    SetIndirectCalls(Vec<(usize, usize)>),
}

/// All that loading needs besides the image.
#[derive(Debug, Serialize, Deserialize)]
pub struct Load {
    /// The new module's number.
    pub module: u64,
    /// What `omp_get_device_num` returns.
    pub device_number: u32,
    /// What `omp_get_num_devices` returns.
    pub device_count: u32,
    /// The libraries that the image lists.
    pub libraries: Vec<Library>,
    /// Shared zeros to hold the image's writable pages, so that
    /// another process can reach the image's variables.
    pub shared_data: Option<usize>,
    /// For an image with hooks, in a device process: the path of the checker's shadow memory.
    pub shadow_memory_path: Option<String>,
}

/// A loaded image.
#[derive(Debug, Serialize, Deserialize)]
pub struct Loaded {
    /// What to add to the image's addresses.
    pub base: usize,
    /// What its code may do with libomp.
    pub openmp: OpenMpUse,
    /// The modules that it imports from. Their memory stays in use as long as its own.
    pub providers: Vec<u64>,
}

/// The outcome of a request: the image if one was loaded, or the cause of a failure.
pub type Reply = Result<Option<Loaded>, String>;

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
            Request::SetIndirectCalls(table) => self.builtins.device.set_indirect_calls(table),
        }
        Ok(None)
    }

    /// The device's version of a `declare target indirect` function.
    pub fn indirect_call(&self, host_address: usize) -> Option<usize> {
        self.builtins.device.indirect_call(host_address)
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
        self.builtins.device.set_identity(load.device_number, load.device_count);
        let earlier: Vec<_> = self.modules().iter().map(|(k, it)| (*k, Arc::clone(it))).collect();
        let mut binder = Binder::new(self, &load.libraries, &earlier);
        let imports = binder.bind_all(&image)?;
        if let Some(shadow_path) = &load.shadow_memory_path {
            attach_checker(&load.libraries, shadow_path, load.device_number)?;
        }
        let (openmp, providers) = binder.finish();
        let numbers = providers.keys().copied().collect();
        // The checker of a device process has shadow memory only if the program has given it some.
        let has_shadow = load.shared_data.is_none() || load.shadow_memory_path.is_some();
        let object =
            MappedImage::new(&image, loaded_checker(&load.libraries).filter(|_| has_shadow))?;
        // SAFETY: the caller's promise.
        let module = unsafe {
            Module::new(
                &image,
                object,
                &imports,
                load.shared_data,
                openmp,
                providers.into_values().collect(),
            )
        }?;
        teams::forget_combined_loops();
        let base = module.object.base;
        self.modules().insert(load.module, Arc::new(module));
        Ok(Loaded { base, openmp, providers: numbers })
    }

    fn modules(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Module>>> {
        lock(&self.modules)
    }
}

/// Weak imports of the C start-up files. Looking for them would load every listed library.
const START_UP_HOOKS: [&str; 3] =
    ["__gmon_start__", "_ITM_registerTMCloneTable", "_ITM_deregisterTMCloneTable"];

/// Binds the imports of one image, in the order that `docs/virtual-device.md` gives.
struct Binder<'a> {
    loader: &'a Loader,
    libraries: &'a [Library],
    earlier: &'a [(u64, Arc<Module>)],
    openmp: OpenMpUse,
    providers: BTreeMap<u64, Arc<Module>>,
    /// Why libraries that were searched did not open.
    failures: BTreeMap<&'a str, String>,
}

impl<'a> Binder<'a> {
    pub fn new(
        loader: &'a Loader,
        libraries: &'a [Library],
        earlier: &'a [(u64, Arc<Module>)],
    ) -> Self {
        let (providers, failures) = Default::default();
        Self { loader, libraries, earlier, openmp: OpenMpUse::None, providers, failures }
    }

    /// The meaning of each import, by its index.
    pub fn bind_all(&mut self, image: &ParsedImage<'_>) -> Result<HashMap<usize, Binding>, String> {
        let (mut bindings, mut missing) = (HashMap::new(), Vec::new());
        for (index, import) in image.imports()? {
            let own = builtins::find_for_fortran(import.name, image).map(Binding::Address);
            match own.or_else(|| self.bind(&import)) {
                Some(binding) => drop(bindings.insert(index, binding)),
                None if import.weak => drop(bindings.insert(index, Binding::Address(0))),
                None => missing.push(import.name),
            }
        }
        let [name, others @ ..] = missing.as_slice() else { return Ok(bindings) };
        let mut cause = format!("no device image or plain library defines the symbol `{name}`");
        if !others.is_empty() {
            cause += &format!(" (nor `{}`)", others[..others.len().min(8)].join("`, `"));
        }
        Err(self.failures.values().fold(cause, |cause, failure| format!("{cause}; {failure}")))
    }

    /// What the image's code may do with libomp, and the modules that it imports from.
    pub fn finish(self) -> (OpenMpUse, BTreeMap<u64, Arc<Module>>) {
        (self.openmp, self.providers)
    }

    fn bind(&mut self, import: &Import<'_>) -> Option<Binding> {
        if START_UP_HOOKS.contains(&import.name) || teams::needs_libomp_teams(import.name) {
            return None;
        }
        if let Some(address) = self.loader.builtins.find(import.name) {
            let mut openmp = OpenMpUse::None;
            if builtins::needs_openmp(import.name) {
                let name = openmp::ANY_ROUTINE;
                self.in_any_library(&Import { name, version: None, ..*import })?;
                openmp = openmp::use_of(import.name);
            }
            return Some(self.routine(address, openmp));
        }
        if let Some(name) = &device_hook(import.name) {
            return self.in_any_library(&Import { name, version: None, ..*import });
        }
        // A version tells which library the linker took the symbol from.
        let linked_to = import.version.map(|(library, _)| library);
        let library = self.libraries.iter().find(|library| Some(&*library.name) == linked_to);
        library
            .and_then(|library| self.in_library(library, import))
            .or_else(|| self.in_earlier_image(import))
            .or_else(|| self.in_any_library(import))
            .or_else(|| {
                let host_only = linked_to.is_some_and(is_offload_runtime);
                host_only.then(|| Binding::Address(builtins::host_only_routine()))
            })
    }

    /// Binds to a symbol of the device or of a plain library, and notes what it may do with libomp.
    fn routine(&mut self, address: usize, openmp: OpenMpUse) -> Binding {
        self.openmp = self.openmp.max(openmp);
        teams::note_routine(address, openmp);
        Binding::Address(address)
    }

    fn in_earlier_image(&mut self, import: &Import<'_>) -> Option<Binding> {
        let define = |(number, module): &'a (u64, Arc<Module>)| {
            Some((*number, module, module.definition(import.name)?))
        };
        let (number, module, binding) = self.earlier.iter().find_map(define)?;
        self.openmp = self.openmp.max(module.openmp);
        self.providers.insert(number, Arc::clone(module));
        Some(binding)
    }

    fn in_any_library(&mut self, import: &Import<'_>) -> Option<Binding> {
        self.libraries.iter().find_map(|library| self.in_library(library, import))
    }

    fn in_library(&mut self, library: &'a Library, import: &Import<'_>) -> Option<Binding> {
        let version = import.version.map(|(_, version)| version);
        let found = match self.loader.libraries.find(library, import.name, version) {
            Ok(found) => found?,
            Err(failure) => {
                self.failures.insert(&library.name, failure);
                return None;
            }
        };
        let binding = self.routine(found.address, found.openmp);
        if !import.thread_local {
            return Some(binding);
        }
        thread_local_of(found.address).map(|(block, offset)| Binding::ThreadLocal { block, offset })
    }
}

/// The starts of the names that code from `simrun cc --check` calls. Each has a version for devices.
const HOOKS: [&str; 2] = ["__simrun_", "__tsan_atomic"];

/// The name of the device's version of an import, if that is a hook.
fn device_hook(name: &str) -> Option<String> {
    HOOKS.iter().any(|start| name.starts_with(start)).then(|| format!("{name}_on_device"))
}

/// The checker, if it is among an image's libraries and this process has loaded it. The runtime has
/// made sure of its version before any device starts.
fn loaded_checker(libraries: &[Library]) -> Option<&'static Checker> {
    libraries.iter().find(|library| library.name == CHECKER_FILE)?;
    // SAFETY: the checker's symbol has this type.
    unsafe { checker::export(CHECKER_SYMBOL) }
}

/// In the program: the path of the memory that its checker shares with those of device processes.
pub fn shadow_memory_path(libraries: &[Library]) -> Option<String> {
    let path =
        simrun_sys::process::descriptor_path((loaded_checker(libraries)?.shadow_memory)()).ok()?;
    Some(path.to_string_lossy().into())
}

/// In a device process: has its checker open that memory.
fn attach_checker(libraries: &[Library], shadow_path: &str, device: u32) -> Result<(), String> {
    let path = CString::new(shadow_path).map_err(|error| error.to_string())?;
    let Some(checker) = loaded_checker(libraries) else { return Ok(()) };
    // SAFETY: the path is a C string.
    match unsafe { (checker.attach)(path.as_ptr(), device) } {
        0 => Ok(()),
        error => {
            let cause = std::io::Error::from_raw_os_error(error);
            Err(format!("the checker cannot open {shadow_path}: {cause}"))
        }
    }
}
