//! A started device with shorthands.

use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use simrun_plugin_api::*;
use simrun_scenario::config::{Config, Isolation};

use crate::images;

pub const BOTH: [Isolation; 2] = [Isolation::Process, Isolation::None];

pub fn plugin(config: Config) -> impl Plugin {
    simrun_plugin_sim::new(config, env!("CARGO_BIN_EXE_simrun-device").into())
}

pub struct Rig {
    pub device: Box<dyn Device>,
    index: u32,
}

pub struct Code<'a> {
    rig: &'a Rig,
    pub module: ModuleId,
    image: Vec<u8>,
}

impl Rig {
    pub fn start(plugin: &impl Plugin, index: u32) -> Self {
        Self { device: plugin.start(index, Requirements::empty()).unwrap(), index }
    }

    pub fn several<const N: usize>(isolation: Isolation) -> [Self; N] {
        let plugin = plugin(Config { isolation, ..Config::default() });
        std::array::from_fn(|index| Self::start(&plugin, index as u32))
    }

    pub fn new(isolation: Isolation) -> Self {
        let [rig] = Self::several(isolation);
        rig
    }

    pub fn unified() -> Self {
        let device = plugin(Config::default()).start(0, Requirements::UNIFIED_SHARED_MEMORY);
        Self { device: device.unwrap(), index: 0 }
    }

    /// Loads an image without constructing it. The device's number is its index plus ten.
    pub fn load_bytes(&self, name: &str, image: Vec<u8>) -> Result<Code<'_>> {
        let (origin, device_number) = (&images::library(name), self.index + 10);
        let module =
            self.device.load(&Image { bytes: &image, origin, device_number, device_count: 20 })?;
        Ok(Code { rig: self, module, image })
    }

    pub fn try_load(&self, name: &str) -> Result<Code<'_>> {
        self.load_bytes(name, images::image(name))
    }

    pub fn load(&self, name: &str) -> Code<'_> {
        let code = self.try_load(name).unwrap();
        self.device.construct(code.module).unwrap();
        code
    }

    pub fn allocate(&self, size: usize) -> DeviceAddr {
        self.device.allocate(Allocation::new(MemoryKind::Device, size)).unwrap()
    }

    /// Words that the test and every kernel can reach.
    pub fn shared<const N: usize>(&self, words: [i64; N]) -> *mut [i64; N] {
        let request = Allocation::new(MemoryKind::Shared, size_of_val(&words));
        let address = self.device.allocate(request).unwrap().as_ptr::<[i64; N]>();
        unsafe { address.write(words) };
        address
    }

    pub fn free(&self, address: DeviceAddr) -> Result<()> {
        self.device.free(MemoryKind::Device, address)
    }

    pub fn copy(&self, route: Route, len: usize) -> Result<()> {
        unsafe { self.device.copy(&mut Queue::default(), route, len) }
    }

    pub fn write(&self, to: DeviceAddr, bytes: &[u8]) -> Result<()> {
        self.copy(Route::ToDevice { from: HostAddr::from_ptr(bytes.as_ptr()), to }, bytes.len())
    }

    pub fn read(&self, from: DeviceAddr, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.copy(Route::FromDevice { from, to: HostAddr::from_ptr(bytes.as_mut_ptr()) }, len)?;
        Ok(bytes)
    }
}

impl Code<'_> {
    pub fn launch(&self, function: &str, arguments: &[u64], size: LaunchSize) -> Result<()> {
        let kernel =
            self.rig.device.kernel(self.module, &images::kernel_name(&self.image, function))?;
        unsafe {
            self.rig.device.launch(
                &mut Queue::default(),
                &Launch { kernel, arguments, convention: Default::default(), size },
            )
        }
    }

    pub fn run_sized<const N: usize>(
        &self,
        function: &str,
        words: [i64; N],
        size: LaunchSize,
    ) -> Result<[i64; N]> {
        let words = self.rig.shared(words);
        self.launch(function, &[words as u64], size).map(|()| unsafe { words.read() })
    }

    /// Runs a kernel on some words, and returns what it made of them.
    pub fn try_run<const N: usize>(&self, function: &str, words: [i64; N]) -> Result<[i64; N]> {
        self.run_sized(function, words, LaunchSize::default())
    }

    pub fn run<const N: usize>(&self, function: &str, words: [i64; N]) -> [i64; N] {
        self.try_run(function, words).unwrap()
    }

    pub fn global(&self, name: &str) -> Global {
        self.rig.device.global(self.module, name).unwrap()
    }

    pub fn unload(self) {
        self.rig.device.unload(self.module).unwrap();
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("it succeeded") };
    assert_eq!(error.kind, kind, "{error}");
    assert!(parts.iter().all(|part| error.message.contains(part)), "{error}");
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Runs `program` as a process of its own, by running the named test again. Its `case` comes with it.
pub fn as_program(
    test: &str,
    case: &str,
    variables: &[(&str, &str)],
    program: impl FnOnce(&str),
) -> Output {
    if let Ok(case) = std::env::var("SIMRUN_TEST_CASE") {
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        program(&case);
        std::process::exit(0);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).stdin(Stdio::null());
    command.env("SIMRUN_TEST_CASE", case).envs(variables.iter().copied()).output().unwrap()
}

/// Runs `program` as a process of its own, which must succeed, and returns its output.
#[track_caller]
pub fn output_of(test: &str, variables: &[(&str, &str)], program: impl FnOnce()) -> String {
    let output = as_program(test, "", variables, |_| {
        program();
        eprint!("finished");
    });
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors == "finished", "{}: {errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}
