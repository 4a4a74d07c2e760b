//! Finding and opening the plugins. One that fails never stops the others.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use simrun_core::PluginSlot;
use simrun_image::Target;
use simrun_plugin_api::{Device, DeviceAddr, DeviceInfo, Error, ErrorKind, HostAddr};
use simrun_plugin_api::{LoadedPlugin, Plugin, Requirements};
use simrun_scenario::config::{self, Config};
use simrun_sim_faults::Layer;

use crate::{environment, findings, listener, report};

const DEFAULT_PLUGINS: &str = "cuda,hsa,sim";
const VIRTUAL_PLUGIN: &str = "sim";
const GPU_PLUGINS: [&str; 2] = ["cuda", "hsa"];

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
    let folder = folder();

    let mut slots = Vec::<PluginSlot>::new();
    for name in chosen.as_deref().unwrap_or(DEFAULT_PLUGINS).split(',').map(str::trim) {
        if name.is_empty() || slots.iter().any(|slot| slot.name == name) {
            continue;
        }
        let path = if name.contains('/') {
            PathBuf::from(name)
        } else {
            folder.join(format!("libsimrun_plugin_{name}.so"))
        };
        let plugin: Result<Arc<dyn Plugin>, _> = match chosen {
            // Faults strike a real GPU only if the user has named its plugin.
            None if GPU_PLUGINS.contains(&name) => {
                Ok(Arc::new(OnDemand { name: name.into(), path, opened: OnceLock::new() }))
            }
            _ => load(name, &path, chosen.is_some()).map(|plugin| match fault_layer() {
                Some(layer) => Arc::new(layer.wrap(name, plugin)) as _,
                None => Arc::new(plugin) as _,
            }),
        };
        slots.push(PluginSlot { name: name.to_owned(), plugin });
    }
    slots
}

fn load(name: &str, path: &Path, is_chosen: bool) -> Result<LoadedPlugin, String> {
    // SAFETY: the plugin is installed with this library, or the user asked for it.
    let opened = unsafe { LoadedPlugin::open(path) };
    // Without its virtual devices, a program would fall back to the host and pass untested.
    let is_needed = name == VIRTUAL_PLUGIN && !environment::offload_is_disabled();
    match &opened {
        Ok(plugin) => {
            plugin.connect(findings::REPORTER);
            if is_needed && let Err(error) = plugin.devices() {
                report::stop_untested(format_args!("there are no virtual devices: {error}"));
            }
        }
        // An installation may leave out plugins that it has no use for.
        Err(_) if !is_chosen && !path.exists() => {}
        Err(error) if is_needed => {
            report::stop_untested(format_args!("cannot use the plugin {name}: {error}"))
        }
        Err(error) => report::warn(format_args!("cannot use the plugin {name}: {error}")),
    }
    opened.map_err(|error| error.to_string())
}

/// A GPU's plugin, which a program with only x86-64 images never spends the time to load.
struct OnDemand {
    name: String,
    path: PathBuf,
    opened: OnceLock<Result<LoadedPlugin, String>>,
}

impl OnDemand {
    fn plugin(&self) -> simrun_plugin_api::Result<&LoadedPlugin> {
        // Racing threads each load it: one of them may be a constructor, with the loader's lock.
        let opened = self.opened.get().unwrap_or_else(|| {
            let opened = load(&self.name, &self.path, false);
            self.opened.get_or_init(|| opened)
        });
        opened.as_ref().map_err(|cause| Error::new(ErrorKind::Failed, cause))
    }
}

impl Plugin for OnDemand {
    fn recognises(&self, image: &[u8]) -> bool {
        Target::of(image) != Target::X86_64 && self.plugin().is_ok_and(|it| it.recognises(image))
    }

    fn devices(&self) -> simrun_plugin_api::Result<Vec<DeviceInfo>> {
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
