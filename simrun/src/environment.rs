//! The environment variables that put a program on our runtime, with the devices asked for.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use simrun_events::findings::CHECK_VARIABLE;
use simrun_plugin_api::VIRTUAL_GPU;
use simrun_scenario::Scenario;
use simrun_scenario::config::{Config, DeviceConfig, Fault, Isolation, MAX_DEVICES};

use crate::releases::GCC_VARIABLE;
use crate::runtime::{PLUGINS, Runtime};

/// The variable that lists the plugins for the runtime to load.
pub const PLUGINS_VARIABLE: &str = "SIMRUN_PLUGINS";

/// Its value for a run that must not use a real GPU. A program gets the kind that it was built for.
pub const VIRTUAL_PLUGINS: &str = "sim,sim-gpu";

pub const OFFLOAD_VARIABLE: &str = "OMP_TARGET_OFFLOAD";

/// Variables that change a run's outcome. For a scenario or a test, the shell does not set them.
pub const DECISIVE_VARIABLES: [&str; 4] =
    [OFFLOAD_VARIABLE, "OMP_DEFAULT_DEVICE", "LIBOMPTARGET_LAZY_DEVICE_INIT", HELPERS_VARIABLE];

/// With this at 0, libomp has no helper threads, so a `nowait` construct can run at once.
pub const HELPERS_VARIABLE: &str = "LIBOMP_USE_HIDDEN_HELPER_TASK";

/// With an auditor, glibc sizes static thread-local storage before it has seen the libraries, and
/// jemalloc would not fit. Much more would leave no room on the smallest thread stacks.
const STATIC_TLS: &str = "glibc.rtld.optional_static_tls=8192";

/// Variables to set over those that simrun inherited.
pub type Variables = BTreeMap<String, OsString>;

// The options of every command that runs programs or looks at devices.
#[derive(Default, clap::Args)]
pub struct DeviceOptions {
    /// Take the devices, faults and environment from a scenario file
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// The number of virtual devices [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=MAX_DEVICES as i64))]
    devices: Option<u8>,
    /// Run kernels in a process for each device, or in the program's own [default: process]
    #[arg(long, value_name = "MODE", value_parser = isolation_parser())]
    isolation: Option<Isolation>,
    /// Use only these plugins: cuda, hsa, sim, sim-gpu or a library's path [default: all four]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_plugin)]
    plugin: Vec<String>,
    /// Add a fault, with the keys of a scenario's: op=alloc,nth=2 [default effect: fail]
    #[arg(long, value_name = "KEY=VALUE,…", value_parser = simrun_scenario::parse_fault)]
    fault: Vec<Fault>,
    /// Find races and undefined reads inside kernels, in a program that is built for NVIDIA's GPUs
    #[arg(long)]
    check: bool,
    /// Let MPI take the addresses of virtual devices' memory, as a GPU-aware MPI library does
    #[arg(long)]
    gpu_aware_mpi: bool,
}

impl DeviceOptions {
    /// The variables for these options.
    pub fn variables(&self, runtime: &Runtime) -> Result<Variables> {
        self.variables_over(self.scenario()?.as_ref(), runtime)
    }

    pub fn scenario(&self) -> Result<Option<Scenario>> {
        Ok(self.scenario.as_deref().map(Scenario::load).transpose()?)
    }

    pub fn scenario_path(&self) -> Option<&Path> {
        self.scenario.as_deref()
    }

    /// The faults that these options have put into `variables` and that never fired, unless they are
    /// optional. Inherited ones are the concern of whoever set them.
    pub fn unfired_faults(
        &self,
        variables: &Variables,
        has_fired: impl Fn(usize) -> bool,
    ) -> Result<Vec<Fault>> {
        let faults = sim_of(variables)?.faults;
        let inherited = if self.scenario.is_some() { 0 } else { faults.len() - self.fault.len() };
        let own = faults.into_iter().enumerate().skip(inherited);
        Ok(own
            .filter(|(at, fault)| !fault.optional && !has_fired(*at))
            .map(|(_, fault)| fault)
            .collect())
    }

    /// The options as they would be typed.
    pub fn words(&self) -> Vec<String> {
        let isolation = |mode| if mode == Isolation::None { "none" } else { "process" };
        let singles = [
            ("--scenario", self.scenario.as_ref().map(|path| path.display().to_string())),
            ("--devices", self.devices.map(|count| count.to_string())),
            ("--isolation", self.isolation.map(|mode| isolation(mode).into())),
            ("--plugin", (!self.plugin.is_empty()).then(|| self.plugin.join(","))),
        ];
        let faults =
            self.fault.iter().map(|it| ("--fault", Some(simrun_scenario::describe_fault(it))));
        let given = singles
            .into_iter()
            .chain(faults)
            .filter_map(|(name, value)| Some([name.into(), value?]));
        let switches = [(self.check, "--check"), (self.gpu_aware_mpi, "--gpu-aware-mpi")];
        given
            .flatten()
            .chain(switches.into_iter().filter(|it| it.0).map(|it| it.1.into()))
            .collect()
    }

    /// The variables for a scenario, or else for inherited settings, as these options change them.
    pub fn variables_over(
        &self,
        scenario: Option<&Scenario>,
        runtime: &Runtime,
    ) -> Result<Variables> {
        self.variables_from(Variables::new(), scenario, runtime)
    }

    /// The same for a command that uses only virtual devices, unless the options name other plugins.
    pub fn virtual_variables_over(
        &self,
        scenario: Option<&Scenario>,
        runtime: &Runtime,
    ) -> Result<Variables> {
        let variables = [(PLUGINS_VARIABLE.into(), VIRTUAL_PLUGINS.into())];
        self.variables_from(variables.into(), scenario, runtime)
    }

    fn variables_from(
        &self,
        mut variables: Variables,
        scenario: Option<&Scenario>,
        runtime: &Runtime,
    ) -> Result<Variables> {
        let mut sim = match scenario {
            Some(scenario) => {
                // A scenario's device numbers must mean the same on a machine with GPUs.
                variables.insert(PLUGINS_VARIABLE.into(), VIRTUAL_PLUGINS.into());
                variables
                    .extend(scenario.env.iter().map(|(name, text)| (name.clone(), text.into())));
                scenario.sim.clone()
            }
            None => Config::from_env().context(simrun_scenario::config::VARIABLE)?,
        };
        if let Some(count) = self.devices {
            sim.devices.resize(count.into(), DeviceConfig::default());
            sim.check().with_context(|| format!("--devices {count}"))?;
        }
        if !self.fault.is_empty() {
            variables.insert(PLUGINS_VARIABLE.into(), VIRTUAL_PLUGINS.into());
            sim.faults.extend_from_slice(&self.fault);
            sim.check().context("--fault")?;
        }
        if self.check {
            let plugins = value_of(&variables, PLUGINS_VARIABLE).unwrap_or(VIRTUAL_PLUGINS.into());
            variables.insert(PLUGINS_VARIABLE.into(), plugins);
            variables.insert(CHECK_VARIABLE.into(), "1".into());
        }
        sim.isolation = self.isolation.unwrap_or(sim.isolation);
        sim.gpu_aware_mpi |= self.gpu_aware_mpi;
        if scenario.is_some()
            || self.gpu_aware_mpi
            || self.devices.is_some()
            || self.isolation.is_some()
            || !self.fault.is_empty()
        {
            variables.insert(simrun_scenario::config::VARIABLE.into(), sim.to_json().into());
        }
        if !self.plugin.is_empty() {
            variables.insert(PLUGINS_VARIABLE.into(), self.plugin.join(",").into());
        }

        // libgomp knows nothing of our plugins, so the choice of its driver is made here.
        let plugins = plugins_of(&variables);
        let is_for_gcc =
            plugins.iter().any(|it| it == VIRTUAL_GPU) && !may_use_nvidia_gpu(&plugins);
        variables.insert(GCC_VARIABLE.into(), u8::from(is_for_gcc).to_string().into());
        // A program that calls the driver itself gets it only if nothing else was asked for.
        if plugins == [VIRTUAL_GPU] {
            let folder = runtime.driver_folder();
            prepend(&mut variables, "LD_LIBRARY_PATH", &folder, |old| old == folder)?;
        }

        // Another build's auditor would undo the work of ours.
        let redirect = runtime.redirect();
        let is_redirect = |path: &Path| path.file_name() == redirect.file_name();
        prepend(&mut variables, "LD_AUDIT", &redirect, is_redirect)?;
        prepend(&mut variables, "LD_LIBRARY_PATH", runtime.folder(), |old| {
            old == runtime.folder()
        })?;
        prepend(&mut variables, "GLIBC_TUNABLES", Path::new(STATIC_TLS), |old| old == STATIC_TLS)?;
        Ok(variables)
    }
}

/// Says that faults never fired. A run that was meant to meet them has not tested what it should.
pub fn describe_unfired(faults: &[Fault]) -> String {
    let names: Vec<_> = faults.iter().map(simrun_scenario::describe_fault).collect();
    format!(
        "the fault {} never fired; if that is fine, add `optional=true` to it",
        names.join(" and the fault ")
    )
}

/// The value that a program gets for a variable: ours, or else the inherited one.
pub fn value_of(variables: &Variables, name: &str) -> Option<OsString> {
    variables.get(name).cloned().or_else(|| env::var_os(name)).filter(|value| !value.is_empty())
}

/// Whether these variables turn on the virtual GPU's checks.
pub fn asks_for_checks(variables: &Variables) -> bool {
    value_of(variables, CHECK_VARIABLE).is_some_and(|value| value == "1")
}

/// The plugins that a program gets with these variables.
pub fn plugins_of(variables: &Variables) -> Vec<String> {
    let list = value_of(variables, PLUGINS_VARIABLE).unwrap_or_else(|| PLUGINS.join(",").into());
    let list = list.to_string_lossy();
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
}

fn may_use_nvidia_gpu(plugins: &[String]) -> bool {
    plugins.iter().any(|name| name == "cuda") && simrun_sys::gpu::has_nvidia()
}

/// Whether a program may run its kernels on a real GPU, where libgomp's are not counted.
pub fn may_use_real_gpu(variables: &Variables) -> bool {
    let plugins = plugins_of(variables);
    may_use_nvidia_gpu(&plugins)
        || plugins.iter().any(|name| name == "hsa") && simrun_sys::gpu::has_amd()
}

/// The virtual devices that a program gets with these variables.
pub fn sim_of(variables: &Variables) -> Result<Config> {
    let json = value_of(variables, simrun_scenario::config::VARIABLE);
    Ok(json.map(|json| Config::from_json(&json.to_string_lossy())).transpose()?.unwrap_or_default())
}

/// Puts `first` at the head of a list separated by colons, and drops the entries that it replaces.
pub fn prepend(
    variables: &mut Variables,
    name: &str,
    first: &Path,
    is_replaced: impl Fn(&Path) -> bool,
) -> Result<()> {
    let old = value_of(variables, name);
    let kept = old.iter().flat_map(env::split_paths).filter(|path| !is_replaced(path));
    let list = env::join_paths([first.to_owned()].into_iter().chain(kept))
        .with_context(|| format!("cannot put {} in {name}", first.display()))?;
    variables.insert(name.into(), list);
    Ok(())
}

fn isolation_parser() -> impl TypedValueParser<Value = Isolation> {
    PossibleValuesParser::new(["process", "none"])
        .map(|mode| if mode == "none" { Isolation::None } else { Isolation::Process })
}

fn parse_plugin(plugin: &str) -> Result<String> {
    if PLUGINS.contains(&plugin) {
        return Ok(plugin.to_owned());
    }
    let path = std::path::absolute(plugin).unwrap_or_default();
    ensure!(path.is_file(), "expected {} or the path of a plugin's library", PLUGINS.join(", "));
    Ok(path.to_str().context("its path is not UTF-8")?.to_owned())
}
