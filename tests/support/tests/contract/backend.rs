//! Each plugin with what it runs on: two devices of 256 MiB.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use simrun_scenario::config::{Config, DeviceConfig, Feature, Isolation, Link, Schedule};
use simrun_test_support::build;
use simrun_test_support::cuda::{cubin, ptx};
use simrun_test_support::hsa::amd_code_object;

use crate::drivers;

/// Names the file to which the constructors and destructors of `kernels.c` append.
pub const LOG_VARIABLE: &str = "CONTRACT_LOG";

pub const MEMORY: usize = 256 << 20;

/// What a device may answer with `Unsupported`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Optional {
    IndirectCalls,
    RowsWithHost,
    RowsOnDevice,
    Fill,
    Events,
    Pin,
    Peers,
    Batches,
}

/// What lies below a plugin.
pub trait Driver: Send + Sync {
    /// Says that the next kernel is `crash`, which a stand-in must act out.
    fn arm_crash(&self);

    /// Panics if the plugin has broken the driver's rules, or has leaked.
    fn judge(&self, may_leak: bool);
}

pub struct Backend {
    pub name: &'static str,
    pub plugin: &'static str,
    pub architecture: &'static str,
    pub lacks: &'static [Optional],
    /// Compiles `kernels.c` with these macros defined.
    pub build: fn(&[&str]) -> Vec<u8>,
    /// Sets up a case's process, given an empty folder that is on the loader's path.
    pub prepare: fn(&Path) -> Box<dyn Driver>,
    /// A case that must end the program instead, and what the program must say.
    pub ends_program: Option<(&'static str, &'static str)>,
}

const SIM: Backend = Backend {
    name: "sim_process",
    plugin: "sim",
    architecture: "x86-64",
    lacks: &[Optional::Events],
    build: |macros| fs::read(host_library(macros)).unwrap(),
    prepare: |_| sim(Isolation::Process, |_| ()),
    ends_program: None,
};

pub const BACKENDS: &[Backend] = &[
    SIM,
    Backend {
        name: "sim_none",
        prepare: |_| sim(Isolation::None, |_| ()),
        // With no isolation, the kernel crashes in the program's own process.
        ends_program: Some(("a_crash_is_a_kernel_fault", "kernel crashed with SIGILL")),
        ..SIM
    },
    Backend {
        name: "sim_slow",
        lacks: &[Optional::Events],
        prepare: |_| sim(Isolation::Process, slow_links),
        ..SIM
    },
    Backend {
        name: "sim_in_turns",
        lacks: &[Optional::Events, Optional::Fill, Optional::Peers],
        prepare: |_| sim(Isolation::Process, turns_and_few_features),
        ..SIM
    },
    Backend {
        name: "cuda",
        plugin: "cuda",
        architecture: "sm_90",
        lacks: &[Optional::RowsOnDevice, Optional::Batches],
        build: |macros| cubin("ptxas", "sm_90", &ptx("sm_90", &source(macros))),
        prepare: drivers::cuda,
        ends_program: None,
    },
    Backend {
        name: "hsa",
        plugin: "hsa",
        architecture: "gfx90a",
        lacks: &[Optional::RowsWithHost, Optional::RowsOnDevice, Optional::Batches],
        build: |macros| amd_code_object("gfx90a", "-fvisibility=protected", &source(macros)),
        prepare: drivers::hsa,
        ends_program: None,
    },
];

fn source(macros: &[&str]) -> String {
    let lines = macros.iter().map(|definition| format!("#define {definition}\n"));
    lines.collect::<String>() + include_str!("kernels.c")
}

/// `kernels.c` for x86-64.
pub fn host_library(macros: &[&str]) -> PathBuf {
    build("clang-19", "-O2 -shared -fPIC -Wl,-Bsymbolic", &source(macros))
}

/// The virtual device, which has no driver below it.
struct NoDriver;

impl Driver for NoDriver {
    fn arm_crash(&self) {}

    fn judge(&self, _may_leak: bool) {}
}

/// Through the fault layer, whose copies then take effect long after their calls return.
fn slow_links(config: &mut Config) {
    let link = Link { latency: Duration::from_micros(200), ..Link::default() };
    for device in &mut config.devices {
        (device.to_device, device.from_device, device.to_peer) = (link, link, link);
    }
}

fn turns_and_few_features(config: &mut Config) {
    config.schedule = Schedule::Varied;
    config.devices[0].lacks = vec![Feature::Fill, Feature::PeerAccess];
}

fn sim(isolation: Isolation, adjust: fn(&mut Config)) -> Box<dyn Driver> {
    let devices = vec![DeviceConfig::with_memory(MEMORY as u64); 2];
    let mut config = Config { isolation, devices, ..Config::default() };
    adjust(&mut config);
    // SAFETY: a case is set up before its process has a second thread.
    unsafe { std::env::set_var(simrun_scenario::config::VARIABLE, config.to_json()) };
    Box::new(NoDriver)
}
