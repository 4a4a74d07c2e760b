//! A layer that makes any plugin's operations fail, crawl, hang or change their order.
//!
//! The runtime [wraps](Layer::wrap) its plugins, and passes its [events](Layer::event) to the layer,
//! which learns from them what each operation is for. The `injector` counts the operation and finds the
//! faults that strike it, and the `device` acts on that verdict. `link` makes copies slow, and
//! `schedule` varies or replays the order of threads. With nothing configured there is no layer.

mod context;
mod device;
mod injector;
mod link;
mod schedule;
mod work;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Mutex};

use rand_pcg::rand_core::{RngCore, SeedableRng};
use simrun_events::{Action, DeviceEvent, Event, Op, StepKind, Subject};
use simrun_plugin_api::{Capabilities, Device, DeviceAddr, DeviceInfo, Error, ErrorKind, HostAddr};
use simrun_plugin_api::{Plugin, Reporter, Requirements, Result};
use simrun_scenario::config::{Config, DeviceConfig, Feature, MAX_DEVICES, Schedule};
use simrun_sys::lock;

use device::FaultyDevice;
use injector::Injector;
use schedule::Scheduler;

/// What all the wrapped plugins of a process share.
pub struct Layer {
    /// It has settings for every position that a device can have.
    config: Config,
    scheduler: Option<Scheduler>,
    /// Adds one of the layer's own events to the runtime's stream.
    emit: fn(&Event<'_>),
    /// The process's MPI rank.
    rank: u32,
    wrapped: Mutex<Wrapped>,
}

#[derive(Default)]
struct Wrapped {
    plugins: Vec<String>,
    /// For the OpenMP number of each of their devices, its position in its plugin.
    positions: BTreeMap<u32, u32>,
}

impl Layer {
    /// The layer for these settings, unless they ask nothing of it.
    pub fn if_needed(mut config: Config, emit: fn(&Event<'_>)) -> Result<Option<Arc<Self>>> {
        if config.faults.is_empty()
            && config.schedule == Schedule::Free
            && !config.census
            && config.devices.iter().all(DeviceConfig::is_plain)
        {
            return Ok(None);
        }
        config.devices.resize(MAX_DEVICES, DeviceConfig::default());
        let rank = simrun_events::rank().unwrap_or(0);
        let scheduler = Scheduler::of(&config, rank, emit)?;
        Ok(Some(Arc::new(Self { config, scheduler, emit, rank, wrapped: Mutex::default() })))
    }

    /// Puts the layer around a plugin. The settings name its devices by their position in it.
    pub fn wrap<P: Plugin>(self: &Arc<Self>, name: &str, plugin: P) -> impl Plugin + use<P> {
        lock(&self.wrapped).plugins.push(name.into());
        FaultyPlugin { plugin, injector: Arc::new(Injector::new(Arc::clone(self))) }
    }

    /// Takes one of the runtime's events, on the thread that caused it.
    pub fn event(&self, event: &Event<'_>) {
        let Event::Device(number, event) = event else { return };
        match event {
            DeviceEvent::Numbered(name) => {
                let mut wrapped = lock(&self.wrapped);
                if wrapped.plugins.iter().any(|plugin| plugin == name.plugin) {
                    wrapped.positions.insert(*number, name.index);
                }
            }
            DeviceEvent::Began(_, site, _) => {
                context::begin(site.describe().unwrap_or_default());
                let position = lock(&self.wrapped).positions.get(number).copied();
                if let (Some(device), Some(_)) = (position, &self.scheduler) {
                    context::set_construct(self.step(device, StepKind::Begin, &context::site(), 0));
                }
            }
            DeviceEvent::Ended(_) => {
                context::end();
                self.release();
            }
            DeviceEvent::Starting(work) => work.variable().into_iter().for_each(context::announce),
            DeviceEvent::Finished(work) | DeviceEvent::Failed(work)
                if work.variable().is_some() =>
            {
                context::finish_first();
            }
            _ => {}
        }
    }

    fn settings(&self, device: u32) -> &DeviceConfig {
        &self.config.devices[device as usize]
    }

    /// Waits until this thread may take a step, if the order is varied or replayed. Returns the step's
    /// position in the run.
    fn step(&self, device: u32, kind: StepKind, name: &str, size: u64) -> Option<usize> {
        let scheduler = self.scheduler.as_ref()?;
        let construct = context::construct();
        scheduler.step(Action { construct, device, kind, name: name.to_owned(), size })
    }

    /// Lets another thread take its step.
    fn release(&self) {
        self.scheduler.iter().for_each(Scheduler::release);
    }
}

struct FaultyPlugin<P> {
    plugin: P,
    injector: Arc<Injector>,
}

impl<P: Plugin> Plugin for FaultyPlugin<P> {
    fn recognises(&self, image: &[u8]) -> bool {
        self.plugin.recognises(image)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut devices = self.plugin.devices()?;
        devices.truncate(MAX_DEVICES);
        for (info, settings) in devices.iter_mut().zip(&self.injector.layer.config.devices) {
            // Each copy must come at its own time and with its variable, to be struck, delayed or ordered.
            info.capabilities -= Capabilities::QUEUED_KERNELS;
            for (feature, capability) in [
                (Feature::UnifiedMemory, Capabilities::UNIFIED_MEMORY | Capabilities::ZERO_COPY),
                (Feature::EmptyImages, Capabilities::EMPTY_IMAGES),
            ] {
                if !settings.has(feature) {
                    info.capabilities -= capability;
                }
            }
        }
        Ok(devices)
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        self.plugin.rank_image(index, image)
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        let injector = &self.injector;
        let settings = injector.layer.settings(index);
        if requirements.contains(Requirements::UNIFIED_SHARED_MEMORY)
            && !settings.has(Feature::UnifiedMemory)
        {
            let cause = "the program requires unified shared memory, which this device lacks";
            return Err(Error::injected(ErrorKind::Failed, cause));
        }
        injector.admit(index, Op::Init, Subject::default())?;
        injector.layer.wait(index, settings.startup);
        let inner = self.plugin.start(index, requirements)?;
        Ok(Box::new(FaultyDevice::new(inner, index, Arc::clone(injector))))
    }

    fn connect(&self, reporter: Reporter) {
        self.plugin.connect(reporter);
    }

    fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        self.plugin.image_at(instruction)
    }

    fn view(&self, index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        self.plugin.view(index, address, len)
    }
}

/// The random number for one decision. It depends on nothing else, such as what other threads draw.
fn draw(seed: u64, decision: impl Hash) -> u64 {
    let key = rustc_hash::FxBuildHasher.hash_one((seed, decision));
    rand_pcg::Pcg64Mcg::seed_from_u64(key).next_u64()
}
