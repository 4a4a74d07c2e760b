//! Loading one library: choose its image, tie its symbols to the host's, run its constructors.

use std::borrow::Cow;
use std::sync::Arc;

use simrun_plugin_api::{
    self as plugin, Capabilities, DeviceAddr, ErrorKind, HostAddr, Image, IndirectCall, ModuleId,
};

use super::{Loader, Module, Modules};
use crate::devices::Active;
use crate::registry::Sequence;
use crate::stream::{POINTER_SIZE, Stream};
use crate::{Cause, Library, Operation, Result, Symbol, SymbolKind, VariableName, Work};
use simrun_sys::sync::{Once, Ordering};

/// Each symbol that is no kernel, with the device address of what it stands for.
type Bound<'a> = Vec<(Cow<'a, Symbol>, DeviceAddr)>;

impl Loader {
    pub(super) fn load(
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

    pub(super) fn forget_indirect_calls(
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
        match device.backend.set_indirect_calls(&table) {
            Err(error) if error.kind == ErrorKind::Unsupported => Ok(()),
            outcome => outcome,
        }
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
