//! One device's place in the table: its identity, its one start, and its state.

use std::sync::Arc;

use simrun_events::{DeviceName, UNNUMBERED};
use simrun_plugin_api::{Capabilities, Device, DeviceInfo, Plugin, Requirements};

use super::Active;
use crate::listener::Events;
use crate::loader::Loader;
use crate::mapping::Mappings;
use crate::registry::Registry;
use crate::{Cause, DeviceEvent, Error, Event, Operation, Result, Work};
use simrun_sys::sync::{AtomicBool, AtomicU32, Once, Ordering, rank};

struct Started {
    backend: Box<dyn Device>,
    requirements: Requirements,
}

pub(crate) struct Slot {
    pub(crate) plugin: Arc<dyn Plugin>,
    pub(crate) plugin_name: String,
    /// The plugin's own index for the device.
    pub(crate) index: u32,
    pub(crate) info: DeviceInfo,
    pub(crate) loader: Loader,
    pub(crate) mappings: Mappings,
    /// Set once, under the table's lock, before any construct can reach the slot.
    number: AtomicU32,
    started: Once<Result<Started>, { rank::DEVICE }>,
    warned: AtomicBool,
}

impl Slot {
    pub(super) fn new(
        plugin_name: &str,
        plugin: Arc<dyn Plugin>,
        index: u32,
        info: DeviceInfo,
        loader: Loader,
    ) -> Self {
        Self {
            plugin,
            plugin_name: plugin_name.to_owned(),
            index,
            info,
            loader,
            mappings: Mappings::default(),
            number: AtomicU32::new(UNNUMBERED),
            started: Once::default(),
            warned: AtomicBool::new(false),
        }
    }

    /// The same device for a forked child: not started, unless the child cannot have it.
    pub(super) fn for_forked_child(&self, loader: Loader) -> Self {
        let slot = Self::new(
            &self.plugin_name,
            self.plugin.clone(),
            self.index,
            self.info.clone(),
            loader,
        );
        let refusal = match self.started.get() {
            Some(Err(error)) => Some(error.clone()),
            _ if self.mappings.is_retired() => Some(self.blame(Cause::Retired.into())),
            _ => self.mappings.data_on_device_alone().map(|obstacle| {
                self.blame(Cause::Forked.into())
                    .note(format!("the child cannot have a device of its own: {obstacle}"))
                    .note(
                        "fork before the first mapping or allocation, or after the last has ended",
                    )
            }),
        };
        if let Some(refusal) = refusal {
            slot.started.get_or_init(|| Err(refusal));
            slot.warned.store(self.warned.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        slot
    }

    pub(super) fn name(&self) -> DeviceName<'_> {
        let DeviceInfo { name: product, architecture, .. } = &self.info;
        DeviceName { plugin: &self.plugin_name, index: self.index, product, architecture }
    }

    pub(super) fn is_numbered(&self) -> bool {
        self.number.load(Ordering::Relaxed) != UNNUMBERED
    }

    pub(super) fn is_at_rest(&self) -> bool {
        self.started.is_free() && self.loader.is_at_rest() && self.mappings.is_at_rest()
    }

    pub(super) fn set_number(&self, number: u32) {
        self.number.store(number, Ordering::Relaxed);
    }

    /// Starts the device unless that has been tried. Every caller sees the same outcome.
    #[inline(always)]
    pub(crate) fn start<'a>(
        &'a self,
        registry: &Registry,
        events: &'a Events,
    ) -> Result<Active<'a>> {
        let outcome = self.started.get_or_init(|| {
            let requirements = registry.promise_requirements();
            let (number, work) = (self.number.load(Ordering::Relaxed), Work::Start(self.name()));
            events.emit(|| Event::Device(number, DeviceEvent::Starting(work)));
            let started = self.plugin.start(self.index, requirements);
            events.ended(number, work, started.is_ok());
            let backend = started.map_err(|error| self.blame(Operation::Start.failed(error)))?;
            Ok(Started { backend, requirements })
        });
        outcome.as_ref().map(|started| self.active(started, events)).map_err(Error::clone)
    }

    /// The device, if it has started. Never waits for a start.
    pub(crate) fn if_started<'a>(&'a self, events: &'a Events) -> Option<Active<'a>> {
        Some(self.active(self.started.get()?.as_ref().ok()?, events))
    }

    fn active<'a>(&'a self, started: &'a Started, events: &'a Events) -> Active<'a> {
        Active {
            number: self.number.load(Ordering::Relaxed),
            unified: started.requirements.contains(Requirements::UNIFIED_SHARED_MEMORY)
                || self.info.capabilities.contains(Capabilities::ZERO_COPY),
            backend: &*started.backend,
            slot: self,
            events,
        }
    }

    /// Names this device in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let has_no_fallback = self.info.capabilities.contains(Capabilities::NO_FALLBACK);
        error.on_device(has_no_fallback, || match self.number.load(Ordering::Relaxed) {
            UNNUMBERED => {
                format!("{} device {} ({})", self.plugin_name, self.index, self.info.name)
            }
            number => format!("device {number} ({})", self.info.name),
        })
    }

    /// Gives the one warning that a failed device gets.
    pub(crate) fn warn_once(&self, events: &Events, warning: impl FnOnce() -> Error) {
        if !self.warned.swap(true, Ordering::Relaxed) {
            events.warn(&warning());
        }
    }
}
