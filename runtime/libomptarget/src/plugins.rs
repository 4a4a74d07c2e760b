//! Finding and opening the plugins. One that fails never stops the others.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use simrun_core::PluginSlot;
use simrun_image::Target;
use simrun_plugin_api::{Device, DeviceAddr, DeviceInfo, Error, ErrorKind, HostAddr};
use simrun_plugin_api::{LoadedPlugin, Location, Plugin, Requirements, VIRTUAL_GPU};
use simrun_scenario::config::{self, Config};
use simrun_sim_faults::Layer;

use crate::{environment, findings, listener, report};

const DEFAULT_PLUGINS: &str = "cuda,hsa,sim,sim-gpu";
const VIRTUAL_PLUGIN: &str = "sim";
const CUDA_PLUGIN: &str = "cuda";
const GPU_PLUGINS: [&str; 2] = [CUDA_PLUGIN, "hsa"];

/// The folder of this library, as it was before the program could change its directory.
pub(crate) fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let this_library = simrun_sys::loaded::this_object().path().canonicalize().ok();
        this_library.as_deref().and_then(Path::parent).unwrap_or(Path::new("/")).into()
    })
}

/// The layer that injects faults into the plugins, if the settings ask anything of it.
pub(crate) fn fault_layer() -> Option<&'static Arc<Layer>> {
    static LAYER: LazyLock<Option<Arc<Layer>>> = LazyLock::new(|| {
        if environment::offload_is_disabled() {
            return None;
        }
        let config = Config::from_env().unwrap_or_else(|cause| {
            report::stop_untested(format_args!("{} is invalid: {cause}", config::VARIABLE))
        });
        Layer::if_needed(config, listener::record)
            .unwrap_or_else(|error| report::stop_untested(error))
    });
    LAYER.as_ref()
}

/// Opens the plugins that `SIMRUN_PLUGINS` names: by path, or by name beside this library.
pub(crate) fn open() -> Vec<PluginSlot> {
    let chosen = std::env::var("SIMRUN_PLUGINS").ok().filter(|list| !list.trim().is_empty());
    let mut slots = Vec::<PluginSlot>::new();
    for name in chosen.as_deref().unwrap_or(DEFAULT_PLUGINS).split(',').map(str::trim) {
        if name.is_empty() || slots.iter().any(|slot| slot.name == name) {
            continue;
        }
        let is_chosen = chosen.is_some();
        let on_demand = |real_gpus| OnDemand {
            name: name.into(),
            is_chosen,
            real_gpus,
            opened: OnceLock::new(),
        };
        let plugin: Result<Arc<dyn Plugin>, _> = match name {
            // Faults strike a real GPU only if the user has named its plugin.
            _ if !is_chosen && GPU_PLUGINS.contains(&name) => Ok(Arc::new(on_demand(None))),
            VIRTUAL_GPU => {
                let cuda = slots.iter().find(|slot| slot.name == CUDA_PLUGIN);
                Ok(with_faults(name, on_demand(cuda.and_then(|slot| slot.plugin.clone().ok()))))
            }
            _ => load(name, is_chosen).map(|plugin| with_faults(name, plugin)),
        };
        slots.push(PluginSlot { name: name.to_owned(), plugin });
    }
    slots
}

fn with_faults(name: &str, plugin: impl Plugin + 'static) -> Arc<dyn Plugin> {
    match fault_layer() {
        Some(layer) => Arc::new(layer.wrap(name, plugin)),
        None => Arc::new(plugin),
    }
}

fn load(name: &str, is_chosen: bool) -> Result<LoadedPlugin, String> {
    let location = Location::of(name, folder());
    // SAFETY: the plugin is installed with this library, or the user asked for it.
    let opened = unsafe { LoadedPlugin::open_at(&location) };
    // Without its virtual devices, a program would fall back to the host and pass untested.
    let is_needed =
        [VIRTUAL_PLUGIN, VIRTUAL_GPU].contains(&name) && !environment::offload_is_disabled();
    match &opened {
        Ok(plugin) => {
            plugin.connect(findings::REPORTER);
            if is_needed
                && let Err(error) = plugin.devices()
                && (is_chosen || !is_absence(&error))
            {
                report::stop_untested(format_args!("there are no virtual devices: {error}"));
            }
        }
        // An installation may leave out plugins that it has no use for.
        Err(_) if !is_chosen && !location.path.exists() => {}
        Err(error) if is_needed => {
            report::stop_untested(format_args!("cannot use the plugin {name}: {error}"))
        }
        Err(error) => report::warn(format_args!("cannot use the plugin {name}: {error}")),
    }
    opened.map_err(|error| error.to_string())
}

/// Whether a plugin has no devices because their driver or the hardware is not there at all.
fn is_absence(error: &Error) -> bool {
    error.kind == ErrorKind::Unsupported
}

/// A GPU's plugin, which a program with only x86-64 images never spends the time to load.
struct OnDemand {
    name: String,
    is_chosen: bool,
    /// For the virtual GPU, the plugin of the real ones, if that is named before it.
    real_gpus: Option<Arc<dyn Plugin>>,
    opened: OnceLock<Result<LoadedPlugin, String>>,
}

impl OnDemand {
    fn plugin(&self) -> simrun_plugin_api::Result<&LoadedPlugin> {
        // Racing threads each load it: one of them may be a constructor, with the loader's lock.
        let opened = self.opened.get().unwrap_or_else(|| {
            let opened = load(&self.name, self.is_chosen);
            self.opened.get_or_init(|| opened)
        });
        opened.as_ref().map_err(|cause| Error::new(ErrorKind::Failed, cause))
    }

    /// A job that was given a GPU must not run on the CPU because that GPU's driver is broken.
    fn leave_failure_visible(&self) -> simrun_plugin_api::Result<()> {
        match self.real_gpus.as_ref().and_then(|plugin| plugin.devices().err()) {
            Some(error) if !is_absence(&error) || simrun_sys::gpu::has_nvidia() => {
                let cause = "the virtual GPU does not stand in for a real one whose driver fails; \
                             ask for it with `--plugin sim-gpu`";
                Err(Error::new(ErrorKind::Failed, cause))
            }
            _ => Ok(()),
        }
    }
}

impl Plugin for OnDemand {
    fn recognises(&self, image: &[u8]) -> bool {
        let is_candidate = match Target::of(image) {
            Target::X86_64 => false,
            Target::VirtualCubin(_) => self.name == VIRTUAL_GPU,
            Target::Cubin(_) | Target::Ptx(_) => self.leave_failure_visible().is_ok(),
            _ => self.name != VIRTUAL_GPU,
        };
        is_candidate && self.plugin().is_ok_and(|it| it.recognises(image))
    }

    fn devices(&self) -> simrun_plugin_api::Result<Vec<DeviceInfo>> {
        // It is not open yet only when the runtime asks why a program has no devices.
        if self.opened.get().is_none() {
            self.leave_failure_visible()?;
        }
        self.plugin()?.devices()
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        self.plugin().map_or(0, |plugin| plugin.rank_image(index, image))
    }

    fn start(&self, index: u32, needs: Requirements) -> simrun_plugin_api::Result<Box<dyn Device>> {
        self.plugin()?.start(index, needs)
    }

    fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        self.opened.get()?.as_ref().ok()?.image_at(instruction)
    }

    fn view(&self, index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        self.plugin().ok()?.view(index, address, len)
    }
}
