//! One device's images: loaded in the order of registration, and before any later kernel.
//!
//! A launch holds its module. If the library goes away meanwhile, whoever lets go last unloads.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use simrun_plugin_api::{
    self as plugin, Capabilities, DeviceAddr, ErrorKind, HostAddr, Image, IndirectCall, KernelId,
    ModuleId,
};
use simrun_sys::sync::{AtomicBool, AtomicU64, Mutex, Once, Ordering, RwLock, rank};

use crate::devices::Active;
use crate::registry::{Registry, Sequence};
use crate::stream::if_supported;
use crate::stream::{POINTER_SIZE, Stream};
use crate::{
    Cause, DeviceEvent, Error, Library, MapFlags, MapItem, Operation, Result, Symbol, SymbolKind,
    VariableName, WithLock, Work,
};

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
        let Some((module, symbol)) = lookup.regions.get(&region) else {
            return Err(Cause::UnknownRegion.into());
        };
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

// Loading one library: choose its image, tie its symbols to the host's, run its constructors.

/// Each symbol that is no kernel, with the device address of what it stands for.
type Bound<'a> = Vec<(Cow<'a, Symbol>, DeviceAddr)>;

impl Loader {
    fn load(
        &self,
        device: Active<'_>,
        modules: &mut Modules,
        sequence: Sequence,
        library: Arc<Library>,
        device_count: u32,
    ) -> Result<()> {
        let wants_empty = device.slot.info.capabilities.contains(Capabilities::EMPTY_IMAGES);
        if library.symbols.is_empty() && !wants_empty {
            return Ok(());
        }
        let origin = &library.origin;
        let id = match modules.bring_up(device, sequence, &library, device_count) {
            Ok(Some((id, bound))) => {
                self.publish(device, sequence, &bound);
                Ok(id)
            }
            Ok(None) => Err(Cause::NoImage {
                origin: origin.clone(),
                architecture: device.slot.info.architecture.clone(),
                images: library.targets(),
            }
            .into()),
            Err(error) if error.is_bad_image() => Err(modules.refuse(device, &library, error)),
            Err(error) => return Err(error),
        };

        let kernels = library.symbols.iter().map(|_| Once::default()).collect();
        let module = Arc::new(Module { sequence, library, id, kernels });
        let regions = &mut self.lookup.write().regions;
        for (index, symbol) in module.library.symbols.iter().enumerate() {
            if symbol.kind == SymbolKind::Kernel {
                // Two libraries can share the region of an inline function; either kernel will do.
                regions.entry(symbol.host).or_insert_with(|| (module.clone(), index));
            }
        }
        modules.loaded.insert(sequence, module);
        Ok(())
    }

    fn publish(&self, device: Active<'_>, sequence: Sequence, bound: &Bound<'_>) {
        for &(ref symbol, address) in bound {
            match symbol.kind {
                SymbolKind::Variable | SymbolKind::Reference(_) => {
                    device.slot.mappings.add_global(device, sequence, symbol, address);
                }
                SymbolKind::IndirectFunction => {
                    self.lookup.write().functions.insert(symbol.host.0 as u64, address.0 as u64);
                    self.has_functions.store(true, Ordering::Release);
                }
                SymbolKind::Kernel | SymbolKind::VirtualTable => {}
            }
        }
    }
}

impl Modules {
    /// Loads and constructs the library's best image for the device, if it has one.
    fn bring_up<'a>(
        &mut self,
        device: Active<'_>,
        sequence: Sequence,
        library: &'a Library,
        device_count: u32,
    ) -> Result<Option<(ModuleId, Bound<'a>)>> {
        let failed = |error| Operation::Load(library.origin.clone()).failed(error);
        let images = library.images();
        let plugin = &device.slot.plugin;
        let ranked = (images.iter().rev().filter(|image| plugin.recognises(image)))
            .map(|image| (plugin.rank_image(device.slot.index, image), *image));
        let Some((1.., bytes)) = ranked.max_by_key(|(rank, _)| *rank) else { return Ok(None) };
        let image =
            Image { bytes, origin: &library.origin, device_number: device.number, device_count };
        let load = || {
            let id = device.backend.load(&image).map_err(failed)?;
            drop(images);
            self.prepare(device, sequence, library, id)
        };
        let (image, len) = (HostAddr::from_ptr(bytes.as_ptr()), bytes.len());
        device.work(|_| Work::Load { origin: &library.origin, image, len }, load).map(Some)
    }

    /// Binds and constructs a loaded image, or else unloads it.
    fn prepare<'a>(
        &mut self,
        device: Active<'_>,
        sequence: Sequence,
        library: &'a Library,
        id: ModuleId,
    ) -> Result<(ModuleId, Bound<'a>)> {
        let failed = |error| Operation::Load(library.origin.clone()).failed(error);
        let prepared = bind(device, id, library).and_then(|bound| {
            self.add_indirect_calls(device, sequence, &bound).map_err(failed)?;
            device.backend.construct(id).map_err(failed)?;
            Ok((id, bound))
        });
        if prepared.is_err() {
            // The first failure is the one to report.
            let _ = self.forget_indirect_calls(device, sequence);
            let _ = device.backend.unload(id);
        }
        prepared
    }

    /// Notes that an image is at fault. If no launch will say so, a warning does.
    fn refuse(
        &mut self,
        device: Active<'_>,
        library: &Library,
        error: crate::Error,
    ) -> crate::Error {
        if !library.symbols.iter().any(|symbol| symbol.kind == SymbolKind::Kernel) {
            device.events.warn(&device.slot.blame(error.clone()));
        }
        match &self.first_refusal {
            Some(earlier) => error.note(format!("earlier, {earlier}")),
            None => {
                self.first_refusal = Some(error.cause().to_string());
                error
            }
        }
    }

    fn add_indirect_calls(
        &mut self,
        device: Active<'_>,
        sequence: Sequence,
        bound: &Bound<'_>,
    ) -> plugin::Result<()> {
        let before = self.indirect.len();
        for &(ref symbol, address) in bound {
            let slots = match symbol.kind {
                SymbolKind::IndirectFunction => 1,
                SymbolKind::VirtualTable => symbol.size / POINTER_SIZE,
                _ => 0,
            };
            self.indirect.extend((0..slots).map(|slot| slot * POINTER_SIZE).map(|offset| {
                (IndirectCall { host: symbol.host + offset, device: address + offset }, sequence)
            }));
        }
        self.send_indirect_calls(device, before)
    }

    fn forget_indirect_calls(
        &mut self,
        device: Active<'_>,
        sequence: Sequence,
    ) -> plugin::Result<()> {
        let before = self.indirect.len();
        self.indirect.retain(|(_, owner)| *owner != sequence);
        self.send_indirect_calls(device, before)
    }

    fn send_indirect_calls(&mut self, device: Active<'_>, len_before: usize) -> plugin::Result<()> {
        if self.indirect.len() == len_before {
            return Ok(());
        }
        self.indirect.sort_by_key(|(call, _)| call.host);
        let mut table: Vec<_> = self.indirect.iter().map(|(call, _)| *call).collect();
        table.dedup_by_key(|call| call.host);
        if_supported(device.backend.set_indirect_calls(&table)).map(drop)
    }
}

/// Whether a variable takes `size` bytes with its padding. The entry of a `long double` gives 10
/// bytes of its 16, and that of a vector of three elements leaves out the fourth. Such types are
/// padded to a power of two, and aligned to it.
fn is_padded_to(symbol: &Symbol, size: usize) -> bool {
    symbol.size < size
        && symbol.size.checked_next_power_of_two() == Some(size)
        && symbol.host.0.is_multiple_of(size)
}

/// Finds the library's variables and indirect functions in a loaded image.
fn bind<'a>(device: Active<'_>, id: ModuleId, library: &'a Library) -> Result<Bound<'a>> {
    let failed = |error| Operation::Load(library.origin.clone()).failed(error);
    let mut stream = Stream::new(device);
    let bind_one = |symbol: &'a Symbol| {
        let Symbol { kind, name, size, .. } = symbol;
        let global = device.backend.global(id, name).map_err(failed)?;
        let is_pointer = matches!(kind, SymbolKind::IndirectFunction | SymbolKind::VirtualTable);
        let expected = if is_pointer { POINTER_SIZE } else { *size };
        let is_padded = *kind == SymbolKind::Variable && is_padded_to(symbol, global.size);
        if global.size != expected && !is_padded {
            let message =
                format!("`{name}` has {} bytes there, and {expected} on the host", global.size);
            return Err(failed(plugin::Error::new(ErrorKind::BadImage, message)));
        }
        if let (SymbolKind::Reference(variable), true) = (kind, device.unified) {
            let name = VariableName::text_for_symbol(name);
            stream.upload_bytes(
                variable.0.to_ne_bytes().into(),
                global.address,
                VariableName(&name),
            )?;
        }
        // Clauses name all of `sizeof`, so the mapping must take in the padding.
        let symbol = if is_padded {
            Cow::Owned(Symbol { size: global.size, ..symbol.clone() })
        } else {
            Cow::Borrowed(symbol)
        };
        Ok((symbol, if is_pointer { stream.read_pointer(global.address)? } else { global.address }))
    };
    let symbols = library.symbols.iter().filter(|symbol| symbol.kind != SymbolKind::Kernel);
    let bound = symbols.map(bind_one).collect();
    stream.finish(bound)
}
