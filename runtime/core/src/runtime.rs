//! The runtime's parts, and registration.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use simrun_plugin_api::{DeviceAddr, DeviceInfo, HostAddr};

use crate::devices::{Active, DeviceTable, Slot};
use crate::listener::Events;
use crate::registry::Registry;
use crate::{
    Cause, Detail, Error, Event, Library, Listener, MappingView, Milestone, PluginSlot, Result,
    SymbolKind,
};
use simrun_sys::sync::{AtomicBool, Mutex, Ordering, rank};

/// `OMP_TARGET_OFFLOAD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// There are no devices.
    Disabled,
    /// The host takes the place of a device that is missing or fails, where that is safe.
    Default,
    /// A device that is missing or fails stops the program.
    Mandatory,
}

/// Calls its argument once, with a lock held that the same thread may take again.
pub type WithLock = fn(&mut dyn FnMut());

/// How the runtime behaves.
#[derive(Clone, Copy)]
pub struct Settings {
    /// Gives the policy. It is not asked during a lazy registration, which runs before `main`.
    pub policy: fn() -> Policy,
    /// Whether devices start at registration rather than at their first use.
    pub eager: bool,
    /// Calls a function with the lock of the program's dynamic loader held.
    pub with_dynamic_loader: WithLock,
}

/// An OpenMP offload runtime.
pub struct Runtime {
    pub(crate) settings: Settings,
    pub(crate) registry: Registry,
    pub(crate) devices: DeviceTable,
    pub(crate) events: Events,
    given_warnings: Mutex<FxHashSet<String>, { rank::RUNTIME }>,
    has_used_device: AtomicBool,
}

impl Runtime {
    /// A runtime with no libraries. It calls no plugin yet.
    pub fn new(plugins: Vec<PluginSlot>, settings: Settings, listener: Box<dyn Listener>) -> Self {
        Self {
            settings,
            registry: Registry::default(),
            devices: DeviceTable::new(plugins, settings.with_dynamic_loader),
            events: Events::new(listener),
            given_warnings: Mutex::default(),
            has_used_device: AtomicBool::new(false),
        }
    }

    /// The runtime for a forked child of this one's process, which must be [at rest](Self::is_at_rest).
    ///
    /// It has the same libraries and device numbers, and starts each device anew. A device that held
    /// data of the parent's is refused instead, since the child would silently find that data gone.
    pub fn for_forked_child(&self, listener: Box<dyn Listener>) -> Self {
        let events = self.events.with_listener(listener);
        Self {
            settings: self.settings,
            registry: self.registry.duplicate(),
            devices: self.devices.for_forked_child(&events),
            events,
            given_warnings: Mutex::default(),
            has_used_device: AtomicBool::new(false),
        }
    }

    /// Turns the stream of events on for good, with at least this much detail. It starts off.
    pub fn listen(&self, detail: Detail) {
        self.events.listen(detail);
    }

    /// Registers a library under a key of the caller's choice.
    pub fn register(&self, key: HostAddr, library: Library) -> Result<()> {
        let library = Arc::new(library);
        self.registry.add(key, library.clone())?;
        self.events.emit(|| {
            let variables = library.symbols.iter().filter(|it| it.kind == SymbolKind::Variable);
            let variables = variables.map(|symbol| (symbol.host, symbol.size)).collect();
            Event::Registered { origin: &library.origin, variables }
        });
        // Starting for a library that states no requirements would pre-empt those of the next.
        if self.settings.eager && library.states_requirements() {
            self.survey();
        }
        Ok(())
    }

    /// Opens the GPU drivers that a library will need, without starting a device.
    ///
    /// A driver shuts down in an exit handler that it registers when it is opened. Opened any later
    /// than this, it would be gone before the library's destructors, which may still offload.
    pub fn open_drivers(&self, library: &Library) {
        self.devices.open_drivers(library);
    }

    /// Unloads a library's images from every device, and stops reading them.
    pub fn unregister(&self, key: HostAddr) {
        let Some((sequence, library)) = self.registry.remove(key) else { return };
        // A load in progress holds its loader, so the loop below finds all that there will be.
        library.withdraw();
        for slot in self.devices.all() {
            if let Some(device) = slot.if_started(&self.events) {
                slot.loader.unload(device, sequence);
            }
        }
        self.events.emit(|| Event::Unregistered { origin: &library.origin });
    }

    /// The number of devices, which is also the host's device number. Starts none lazily.
    pub fn device_count(&self) -> usize {
        self.survey();
        self.devices.count()
    }

    /// The number of devices so far, without looking for more.
    pub fn known_device_count(&self) -> usize {
        self.devices.count()
    }

    /// The properties of each device, by number.
    pub fn device_infos(&self) -> Vec<DeviceInfo> {
        self.survey();
        self.devices.all().map(|slot| slot.info.clone()).collect()
    }

    /// Shows a device's mappings in address order. `visit` must not call the runtime.
    pub fn visit_mappings(&self, device: i64, visit: impl FnMut(MappingView<'_>)) {
        if let Ok(Some(slot)) = self.devices.get(device) {
            slot.mappings.visit(visit);
        }
    }

    /// Whether the device's copy of the pointer at a host address holds a device address.
    pub fn is_attached(&self, device: i64, pointer: HostAddr) -> bool {
        matches!(self.devices.get(device), Ok(Some(slot)) if slot.mappings.is_attached(pointer))
    }

    /// The symbol of a target region's kernel. It searches every library, so it is for messages only.
    pub fn kernel_name(&self, region: HostAddr) -> Option<String> {
        let libraries = self.registry.after(0).0;
        let mut symbols = libraries.iter().flat_map(|(_, library)| &library.symbols);
        symbols.find(|symbol| symbol.host == region).map(|symbol| symbol.name.clone())
    }

    /// Shows `visit` each image of each registered library.
    pub fn visit_images(&self, mut visit: impl FnMut(&[u8])) {
        for (_, library) in self.registry.after(0).0 {
            library.images().iter().for_each(|image| visit(image));
        }
    }

    /// Where the image that holds an instruction is loaded, and its origin, if any plugin knows.
    pub fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        self.devices.plugins().find_map(|plugin| plugin.image_at(instruction))
    }

    /// Where the program can reach `len` bytes of a device's memory, if its plugin offers that. It
    /// takes no lock of the core's, so a listener may call it.
    pub fn view(&self, device: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        let slot = self.devices.get(device.into()).ok()??;
        slot.plugin.view(slot.index, address, len)
    }

    /// Whether no thread holds a lock, or is making a copy that others would wait for. Never waits.
    ///
    /// A forked child has none of the other threads, so it can use only a runtime that is at rest.
    pub fn is_at_rest(&self) -> bool {
        self.registry.is_at_rest() && self.devices.is_at_rest() && self.given_warnings.is_free()
    }

    pub(crate) fn policy(&self) -> Policy {
        (self.settings.policy)()
    }

    pub(crate) fn survey(&self) {
        if self.policy() != Policy::Disabled {
            self.devices.survey(&self.registry, &self.events, self.settings.eager);
            if self.devices.count() == 0 {
                self.refuse_wrong_devices();
            }
        }
    }

    /// A run on virtual devices alone tests nothing if they are not the kind that it was built for.
    #[cold]
    fn refuse_wrong_devices(&self) {
        if self.devices.has_only_wrong_virtual_devices(&self.registry) {
            let error = self.devices.explain_absence(&self.registry, &self.events);
            self.events.warn(&error.without_fallback().note(
                "`simrun cc` builds for the plugin `sim`, and `simrun cc --gpu` for `sim-gpu`",
            ));
        }
    }

    /// The device, started and with every registered image loaded; or none if the host has taken
    /// its place. It is inlined because a call returns the result through memory, and reading that back
    /// stalls the processor for a tenth of a short launch.
    #[inline(always)]
    pub(crate) fn activate<'a>(&'a self, slot: &'a Slot) -> Result<Option<Active<'a>>> {
        let device = match slot.start(&self.registry, &self.events) {
            Ok(device) => device,
            Err(error) if *error.cause() == Cause::Forked => return Err(error),
            Err(error) if error.is_virtual_device_failure() => return Err(error),
            Err(error) if self.policy() == Policy::Mandatory => return Err(mandatory(error)),
            Err(error) => {
                slot.warn_once(&self.events, || self.fall_back(error));
                return Ok(None);
            }
        };
        if slot.mappings.is_retired() {
            return Ok(None);
        }
        match slot.loader.catch_up(device, &self.registry, || self.devices.count()) {
            Ok(()) => {
                if !self.has_used_device.load(Ordering::Relaxed) {
                    self.has_used_device.store(true, Ordering::Relaxed);
                    self.events.milestone(Milestone::DeviceUsed);
                }
                Ok(Some(device))
            }
            Err(error) => self.retire(slot, error, |warning| warning).map(|()| None),
        }
    }

    /// Lets the host take a failed device's place for good, or returns the reason to stop.
    ///
    /// For good, because the host's version of a region changes the host's `declare target`
    /// variables, which the device would not see.
    pub(crate) fn retire(
        &self,
        slot: &Slot,
        error: Error,
        locate: impl FnOnce(Error) -> Error,
    ) -> Result<()> {
        let error = slot.blame(error);
        if !error.blames_device() || error.is_virtual_device_failure() {
            return Err(error);
        }
        if self.policy() == Policy::Mandatory {
            return Err(mandatory(error));
        }
        if let Err(obstacle) = slot.mappings.retire() {
            return Err(error.note(format!("the host cannot take over: {obstacle}")));
        }
        // Only the failure that retired the device says why.
        if *error.cause() != Cause::Retired {
            slot.warn_once(&self.events, || self.fall_back(locate(error)));
        }
        Ok(())
    }

    /// Notes that the host takes over because of `error`, and gives the warning that says so.
    pub(crate) fn fall_back(&self, error: Error) -> Error {
        self.events.milestone(Milestone::FellBack);
        error.note("falling back to the host; set OMP_TARGET_OFFLOAD=mandatory to stop instead")
    }

    /// Gives a warning unless one has been given under the same key.
    pub(crate) fn warn_once(&self, key: String, warning: impl FnOnce() -> Error) {
        let first = self.given_warnings.lock().insert(key);
        if first {
            self.events.warn(&warning());
        }
    }
}

pub(crate) fn mandatory(error: Error) -> Error {
    error.note("OMP_TARGET_OFFLOAD is mandatory, so the host does not take over")
}
