//! The device table, and the only way to reach it.
//!
//! A device joins the table when a registered image fits it, and keeps its number from then on.
//! Plugins are asked with no lock held: racing threads each do the asking, and find the same.

use std::sync::{Arc, OnceLock};

use simrun_image::Target;
use simrun_plugin_api::{Capabilities, DeviceInfo, Plugin};

use super::Slot;
use crate::listener::Events;
use crate::loader::Loader;
use crate::registry::{Registry, Sequence};
use crate::{Cause, DeviceEvent, Error, Event, Library, Result, WithLock};
use simrun_sys::sync::{AtomicU32, AtomicU64, Mutex, Ordering, rank};

/// A plugin that the runtime was asked to use.
#[derive(Clone)]
pub struct PluginSlot {
    /// Its name in messages.
    pub name: String,
    /// The plugin, or why it is not available.
    pub plugin: std::result::Result<Arc<dyn Plugin>, String>,
}

/// The most devices that get a number.
const MAX_DEVICES: usize = 256;

pub(crate) struct DeviceTable {
    plugins: Vec<PluginSlot>,
    with_dynamic_loader: WithLock,
    /// Every device that some image fits, also those that failed an eager start. Its lock makes
    /// numbering exclusive.
    known: Mutex<Vec<Arc<Slot>>, { rank::RUNTIME }>,
    /// The first `count` are set and never change, so looking one up needs no lock.
    numbered: Box<[OnceLock<Arc<Slot>>]>,
    count: AtomicU32,
    /// The libraries up to this sequence have had their devices numbered.
    surveyed: AtomicU64,
}

impl DeviceTable {
    pub(crate) fn new(plugins: Vec<PluginSlot>, with_dynamic_loader: WithLock) -> Self {
        Self {
            plugins,
            with_dynamic_loader,
            known: Mutex::default(),
            numbered: (0..MAX_DEVICES).map(|_| OnceLock::new()).collect(),
            count: AtomicU32::new(0),
            surveyed: AtomicU64::new(0),
        }
    }

    /// A table with the same devices under the same numbers, none of which has started.
    pub(crate) fn for_forked_child(&self, events: &Events) -> Self {
        let table = Self::new(self.plugins.clone(), self.with_dynamic_loader);
        let renew = |slot: &Slot| {
            table.intern(slot.for_forked_child(Loader::new(self.with_dynamic_loader)))
        };
        let known = self.known.lock().clone();
        known.iter().for_each(|slot| drop(renew(slot)));
        let numbered: Vec<_> = self.all().map(renew).collect();
        table.number(&numbered, self.surveyed.load(Ordering::Acquire), events);
        table
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count.load(Ordering::Acquire) as usize
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Slot> {
        self.numbered[..self.count()].iter().filter_map(|slot| slot.get().map(Arc::as_ref))
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.known.is_free_and(|known| known.iter().all(|slot| slot.is_at_rest()))
    }

    /// The device with this number, or none for the host's number.
    #[inline]
    pub(crate) fn get(&self, number: i64) -> Result<Option<&Slot>> {
        let count = self.count();
        match usize::try_from(number)
            .ok()
            .and_then(|number| self.numbered[..count].get(number)?.get())
        {
            Some(slot) => Ok(Some(slot)),
            None if number == -1 || number == count as i64 => Ok(None),
            None => Err(Cause::NoSuchDevice { number, count }.into()),
        }
    }

    /// Numbers the devices that fit newly registered libraries. If `eager`, it starts them first,
    /// and leaves out those that fail.
    #[inline]
    pub(crate) fn survey(&self, registry: &Registry, events: &Events, eager: bool) {
        let surveyed = self.surveyed.load(Ordering::Acquire);
        if surveyed != registry.latest() {
            self.survey_after(surveyed, registry, events, eager);
        }
    }

    #[cold]
    fn survey_after(&self, surveyed: Sequence, registry: &Registry, events: &Events, eager: bool) {
        let (libraries, reached) = registry.after(surveyed);
        let libraries: Vec<_> = libraries.iter().map(|(_, library)| &**library).collect();
        let mut fitting: Vec<_> =
            self.plugins.iter().flat_map(|plugin| self.fitting(plugin, &libraries)).collect();
        let is_last_resort =
            |slot: &Slot| slot.info.capabilities.contains(Capabilities::LAST_RESORT);
        if !fitting.iter().all(|slot| is_last_resort(slot)) {
            fitting.retain(|slot| !is_last_resort(slot));
        }
        fitting.sort_by_key(|slot| slot.info.capabilities.contains(Capabilities::VIRTUAL));
        fitting.retain(|slot| {
            let failure = eager.then(|| slot.start(registry, events).err()).flatten();
            // Skipping a virtual device that should have started would leave its regions to the host.
            let failure = failure.filter(|error| {
                !error.is_virtual_device_failure() && *error.cause() != Cause::Forked
            });
            let skipped = |error: Error| error.note("it is skipped, and gets no device number");
            failure.map(|error| slot.warn_once(events, || skipped(error))).is_none()
        });
        self.number(&fitting, reached, events);
    }

    /// Gives the next numbers to those of the devices that have none, for the libraries up to `reached`.
    fn number(&self, slots: &[Arc<Slot>], reached: Sequence, events: &Events) {
        let _exclusive = self.known.lock();
        let mut count = self.count() as u32;
        let unnumbered = slots.iter().filter(|slot| !slot.is_numbered());
        for (device, slot) in (count..MAX_DEVICES as u32).zip(unnumbered) {
            slot.set_number(device);
            self.numbered[device as usize].get_or_init(|| slot.clone());
            count += 1;
            events.emit(|| Event::Device(device, DeviceEvent::Numbered(slot.name())));
        }
        // All at once: the count is also the host's number, and loading writes it into images.
        self.count.store(count, Ordering::Release);
        self.surveyed.fetch_max(reached, Ordering::Release);
    }

    /// A plugin's devices that can run an image of one of the libraries.
    fn fitting(&self, source: &PluginSlot, libraries: &[&Library]) -> Vec<Arc<Slot>> {
        let Ok(plugin) = &source.plugin else { return Vec::new() };
        let any_image = |test: &dyn Fn(&[u8]) -> bool| {
            let passes = |image: &&[u8]| plugin.recognises(image) && test(image);
            libraries.iter().any(|library| library.images().iter().any(passes))
        };
        if !any_image(&|_| true) {
            return Vec::new();
        }
        // A plugin with no devices matters only if nothing else fits; `explain_absence` tells then.
        (0..)
            .zip(plugin.devices().unwrap_or_default())
            .filter(|(index, _)| any_image(&|image| plugin.rank_image(*index, image) > 0))
            .map(|(index, info)| {
                let loader = Loader::new(self.with_dynamic_loader);
                self.intern(Slot::new(&source.name, plugin.clone(), index, info, loader))
            })
            .collect()
    }

    /// The plugins that could be opened.
    pub(crate) fn plugins(&self) -> impl Iterator<Item = &Arc<dyn Plugin>> {
        self.plugins.iter().flat_map(|slot| &slot.plugin)
    }

    /// Makes each plugin that recognises one of a library's images for a GPU open its driver.
    pub(crate) fn open_drivers(&self, library: &Library) {
        let images = library.images();
        let for_gpus = images.iter().filter(|image| Target::of(image) != Target::X86_64);
        for plugin in self.plugins() {
            if for_gpus.clone().any(|image| plugin.recognises(image)) {
                // The plugin keeps a failure, and gives it again when devices are needed.
                let _ = plugin.devices();
            }
        }
    }

    fn intern(&self, new: Slot) -> Arc<Slot> {
        let known = &mut *self.known.lock();
        let same =
            |slot: &&Arc<Slot>| Arc::ptr_eq(&slot.plugin, &new.plugin) && slot.index == new.index;
        known.iter().find(same).cloned().unwrap_or_else(|| {
            let slot = Arc::new(new);
            known.push(slot.clone());
            slot
        })
    }

    /// Whether every plugin offers devices that allow no fallback, but knows none of the program's images.
    pub(crate) fn has_only_wrong_virtual_devices(&self, registry: &Registry) -> bool {
        let libraries = registry.after(0).0;
        let any_image = |test: &dyn Fn(&[u8]) -> bool| {
            libraries.iter().any(|(_, library)| library.images().iter().any(|image| test(image)))
        };
        let is_wrong = |plugin: &Arc<dyn Plugin>| {
            let is_strict =
                |info: &DeviceInfo| info.capabilities.contains(Capabilities::NO_FALLBACK);
            !any_image(&|image| plugin.recognises(image))
                && plugin.devices().is_ok_and(|devices| devices.iter().any(is_strict))
        };
        any_image(&|_| true)
            && !self.plugins.is_empty()
            && self.plugins.iter().all(|slot| slot.plugin.as_ref().is_ok_and(is_wrong))
    }

    /// Why the table is empty: the images that the program has, and what the machine offers.
    pub(crate) fn explain_absence(&self, registry: &Registry, events: &Events) -> Error {
        let mut error = Error::from(Cause::NoDevices);
        for (_, library) in registry.after(0).0 {
            error = error.note(format!("{} has images for: {}", library.origin, library.targets()));
        }
        for PluginSlot { name, plugin } in &self.plugins {
            let devices = (plugin.as_ref().map_err(String::clone))
                .and_then(|plugin| plugin.devices().map_err(|error| error.to_string()));
            error = error.note(match devices {
                Err(reason) => format!("the {name} plugin offers no device: {reason}"),
                Ok(devices) if devices.is_empty() => format!("the {name} plugin offers no device"),
                Ok(devices) => {
                    let mut kinds: Vec<_> =
                        devices.iter().map(|info| &*info.architecture).collect();
                    kinds.dedup();
                    format!("the {name} plugin offers: {}", kinds.join(", "))
                }
            });
        }
        let known = self.known.lock().clone();
        // They have all failed an eager start, so this only recalls why.
        for failure in known.iter().filter_map(|slot| slot.start(registry, events).err()) {
            error = error.note(failure.to_string());
        }
        error
    }
}
