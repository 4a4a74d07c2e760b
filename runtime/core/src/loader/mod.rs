//! One device's images: loaded in the order of registration, and before any later kernel.
//!
//! A launch holds its module. If the library goes away meanwhile, whoever lets go last unloads.

mod load;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use simrun_plugin_api::{Capabilities, HostAddr, IndirectCall, KernelId, ModuleId};

use crate::devices::Active;
use crate::registry::{Registry, Sequence};
use crate::{
    Cause, DeviceEvent, Error, Library, MapFlags, MapItem, Operation, Result, SymbolKind, WithLock,
};
use simrun_sys::sync::{AtomicBool, AtomicU64, Mutex, Once, Ordering, RwLock, rank};

/// A library on one device.
struct Module {
    sequence: Sequence,
    library: Arc<Library>,
    /// The loaded image, or what any use of its kernels fails with.
    id: Result<ModuleId>,
    /// For each symbol, the kernel that it names, found at its first launch.
    kernels: Vec<Once<Result<KernelId>, { rank::KERNEL }>>,
}

#[derive(Default)]
struct Modules {
    loaded: BTreeMap<Sequence, Arc<Module>>,
    /// Each indirect function and virtual table slot, with the library that brought it.
    indirect: Vec<(IndirectCall, Sequence)>,
    /// The first image that was refused, which may explain why later ones lack symbols.
    first_refusal: Option<String>,
}

#[derive(Default)]
struct Lookup {
    /// For each region, its module and the index of its symbol there.
    regions: FxHashMap<HostAddr, (Arc<Module>, usize)>,
    functions: FxHashMap<u64, u64>,
}

pub(crate) struct Loader {
    with_dynamic_loader: WithLock,
    modules: Mutex<Modules, { rank::DEVICE }>,
    lookup: RwLock<Lookup, { rank::REGIONS }>,
    has_functions: AtomicBool,
    /// The libraries up to this sequence have been dealt with.
    reached: AtomicU64,
}

impl Loader {
    pub(crate) fn new(with_dynamic_loader: WithLock) -> Self {
        let (modules, lookup, has_functions, reached) = Default::default();
        Self { with_dynamic_loader, modules, lookup, has_functions, reached }
    }

    /// Locks the modules. A library's constructor comes here with the dynamic loader's lock, so a
    /// device that needs that lock to load must have it first.
    #[cold]
    fn with_modules(&self, device: Active<'_>, mut work: impl FnMut(&mut Modules)) {
        let capabilities = device.slot.info.capabilities;
        let mut locked = || work(&mut self.modules.lock());
        if capabilities.contains(Capabilities::DYNAMIC_LOADER)
            || device.unified && capabilities.contains(Capabilities::DYNAMIC_LOADER_IF_UNIFIED)
        {
            (self.with_dynamic_loader)(&mut locked);
        } else {
            locked();
        }
    }

    /// Loads what has been registered since the last call. A failure of the device leaves the
    /// library next in line; a fault of its image is kept for its kernels.
    #[inline]
    pub(crate) fn catch_up(
        &self,
        device: Active<'_>,
        registry: &Registry,
        device_count: impl Fn() -> usize,
    ) -> Result<()> {
        if self.reached.load(Ordering::Acquire) == registry.latest() {
            return Ok(());
        }
        let mut outcome = Ok(());
        self.with_modules(device, |modules| {
            outcome = self.load_pending(device, modules, registry, &device_count);
        });
        outcome
    }

    #[cold]
    fn load_pending(
        &self,
        device: Active<'_>,
        modules: &mut Modules,
        registry: &Registry,
        device_count: impl Fn() -> usize,
    ) -> Result<()> {
        let (libraries, latest) = registry.after(self.reached.load(Ordering::Relaxed));
        for (sequence, library) in libraries {
            self.load(device, modules, sequence, library, device_count() as u32)?;
            self.reached.store(sequence, Ordering::Release);
        }
        self.reached.store(latest, Ordering::Release);
        Ok(())
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        let has_kernels_at_rest = |module: &Arc<Module>| module.kernels.iter().all(Once::is_free);
        self.lookup.is_free()
            && self.modules.is_free_and(|modules| modules.loaded.values().all(has_kernels_at_rest))
    }

    pub(crate) fn unload(&self, device: Active<'_>, sequence: Sequence) {
        self.with_modules(device, |modules| self.remove(device, modules, sequence));
    }

    fn remove(&self, device: Active<'_>, modules: &mut Modules, sequence: Sequence) {
        let Some(module) = modules.loaded.remove(&sequence) else { return };
        let mut lookup = self.lookup.write();
        for symbol in &module.library.symbols {
            if lookup.regions.get(&symbol.host).is_some_and(|(owner, _)| owner.sequence == sequence)
            {
                lookup.regions.remove(&symbol.host);
            }
            if symbol.kind == SymbolKind::IndirectFunction {
                lookup.functions.remove(&(symbol.host.0 as u64));
            }
        }
        drop(lookup);
        device.slot.mappings.remove_globals(device, sequence, &module.library.symbols);
        if let Some(module) = Arc::into_inner(module) {
            modules.release(device, &module);
        }
    }

    pub(crate) fn kernel<'a>(&self, device: Active<'a>, region: HostAddr) -> Result<Kernel<'a>> {
        let lookup = self.lookup.read();
        let (module, symbol) = lookup.regions.get(&region).ok_or(Cause::UnknownRegion)?;
        Ok(Kernel { device, module: Some(module.clone()), symbol: *symbol })
    }

    /// Replaces the host addresses of indirect functions among a kernel's pointer arguments, which
    /// come from `items`. clang 19 to 22 call through such pointers without asking the device's table.
    pub(crate) fn translate_function_pointers(&self, items: &[MapItem<'_>], arguments: &mut [u64]) {
        if self.has_functions.load(Ordering::Acquire) {
            let functions = &self.lookup.read().functions;
            let items = items.iter().filter(|item| item.has(MapFlags::ARGUMENT));
            for (_, argument) in items.zip(arguments).filter(|(item, _)| item.is_pointer()) {
                *argument = *functions.get(argument).unwrap_or(argument);
            }
        }
    }
}

impl Modules {
    /// Takes a module that nobody holds off the device.
    fn release(&mut self, device: Active<'_>, module: &Module) {
        let Ok(id) = module.id else { return };
        let origin = &module.library.origin;
        let forgotten = self.forget_indirect_calls(device, module.sequence);
        match device.backend.unload(id).and(forgotten) {
            Ok(()) => device.emit(|| DeviceEvent::Unloaded(origin)),
            // The device's failure has been reported, and its images went with it.
            Err(_) if device.slot.mappings.is_retired() => {}
            Err(error) => {
                device
                    .events
                    .warn(&device.slot.blame(Operation::Unload(origin.clone()).failed(error)));
            }
        }
    }
}

/// A region's kernel, whose image stays loaded while this lives.
pub(crate) struct Kernel<'a> {
    device: Active<'a>,
    /// Taken only when dropped.
    module: Option<Arc<Module>>,
    symbol: usize,
}

impl Kernel<'_> {
    pub(crate) fn name(&self) -> &str {
        self.module.as_ref().map_or("", |module| &module.library.symbols[self.symbol].name)
    }

    pub(crate) fn id(&self) -> Result<KernelId> {
        let module = self.module.as_ref().ok_or(Cause::UnknownRegion)?;
        let id = *module.id.as_ref().map_err(Error::clone)?;
        let find = || {
            (self.device.backend.kernel(id, self.name()))
                .map_err(|error| Operation::Load(module.library.origin.clone()).failed(error))
        };
        module.kernels[self.symbol].get_or_init(find).clone()
    }
}

impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        if let Some(module) = self.module.take().and_then(Arc::into_inner) {
            let device = self.device;
            device.slot.loader.with_modules(device, |modules| modules.release(device, &module));
        }
    }
}
