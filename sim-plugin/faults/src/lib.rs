//! A layer that makes any plugin's operations fail, crawl, hang or change their order.
//!
//! Each operation is first judged by the [`layer`], which counts it and finds the faults that
//! strike it. The [`device`] then acts on the verdict. With nothing configured, a device is handed
//! out unwrapped.

mod caller;
mod context;
mod device;
mod lane;
mod layer;
mod pace;
mod team;
mod turns;
mod work;

use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::sync::Arc;

use rand_pcg::rand_core::{RngCore, SeedableRng};
use simrun_plugin_api::{Capabilities, Device, DeviceInfo, Error, ErrorKind};
use simrun_plugin_api::{Plugin, Requirements, Result};
use simrun_sim_config::{Config, Feature, Op, Subject};
use simrun_sys::lock;

use device::FaultyDevice;
use layer::Layer;

/// A plugin with the layer over it.
pub struct WithFaults<P> {
    plugin: P,
    layer: Result<Option<Arc<Layer>>>,
}

impl<P> WithFaults<P> {
    /// Wraps a plugin. The settings name its devices by their index.
    pub fn new(plugin: P, config: &Config) -> Self {
        Self { plugin, layer: Layer::if_needed(config) }
    }

    fn layer(&self) -> Result<Option<&Arc<Layer>>> {
        self.layer.as_ref().map(Option::as_ref).map_err(Error::clone)
    }
}

impl<P: Plugin> Plugin for WithFaults<P> {
    fn recognises(&self, image: &[u8]) -> bool {
        self.plugin.recognises(image)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut devices = self.plugin.devices()?;
        let Some(layer) = self.layer()? else { return Ok(devices) };
        for (info, settings) in devices.iter_mut().zip(&layer.config.devices) {
            info.capabilities |= Capabilities::NOTES;
            for (feature, capability) in [
                (Feature::UnifiedMemory, Capabilities::UNIFIED_MEMORY),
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
        let is_configured = |layer: &&Arc<Layer>| (index as usize) < layer.config.devices.len();
        let Some(layer) = self.layer()?.filter(is_configured) else {
            return self.plugin.start(index, requirements);
        };
        let settings = layer.settings(index);
        if requirements.contains(Requirements::UNIFIED_SHARED_MEMORY)
            && !settings.has(Feature::UnifiedMemory)
        {
            let cause = "the program requires unified shared memory, which this device lacks";
            return Err(Error::injected(ErrorKind::Failed, cause));
        }
        layer.admit(index, Op::Init, Subject::default())?;
        layer.pace.wait(index, settings.startup);
        let inner = self.plugin.start(index, requirements)?;
        Ok(Box::new(FaultyDevice::new(inner, index, Arc::clone(layer))))
    }
}

/// Writes one of the runtime's messages, in one piece.
fn say(level: &str, message: impl Display) {
    let line = format!("simrun: {level}: {message}\n");
    _ = std::io::stderr().write_all(line.as_bytes());
}

/// The random number for one decision. It depends on nothing else, such as what other threads draw.
fn draw(seed: u64, decision: impl Hash) -> u64 {
    let key = rustc_hash::FxBuildHasher.hash_one((seed, decision));
    rand_pcg::Pcg64Mcg::seed_from_u64(key).next_u64()
}
