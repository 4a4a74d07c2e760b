//! A started device on a stand-in of its own, which must end with no violation and no leak.

use std::collections::BTreeMap;
use std::ops::Deref;

use simrun_gpu::ImageSymbols;
use simrun_plugin_api::*;
use simrun_plugin_hsa::HsaPlugin;
use simrun_test_support::hsa::{Dispatch, StandIn, amd_program};

pub const REGIONS: &str = include_str!("../sources/regions.c");
pub const EMPTY_KERNEL: &str = "__attribute__((amdgpu_kernel)) void empty(void *environment) {}";
pub const TWO_GPUS: &str = "gpus=gfx90a:sramecc+:xnack-,gfx90a:sramecc+:xnack-";

pub fn regions() -> Vec<u8> {
    simrun_test_support::device_image(amd_program("gfx90a", "", REGIONS))
}

pub fn image(bytes: &[u8]) -> Image<'_> {
    Image { bytes, origin: "test", device_number: 2, device_count: 5 }
}

/// The kernel of the target region in a function of `regions.c`.
pub fn kernel_name(function: &str) -> String {
    let symbols = ImageSymbols::read(&regions()).unwrap();
    let mut kernels = symbols.names().filter_map(|name| name.strip_suffix(".kd"));
    kernels.find(|name| name.contains(&format!("_{function}_l"))).unwrap().into()
}

pub fn plugin(settings: &str) -> (StandIn, HsaPlugin) {
    let driver = StandIn::new(settings);
    let plugin = HsaPlugin::with_library(&driver.path());
    (driver, plugin)
}

pub fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind == kind && error.message.contains(text), "{error:?}");
}

pub struct Rig {
    pub driver: StandIn,
    pub plugin: HsaPlugin,
    device: Option<Box<dyn Device>>,
}

impl Deref for Rig {
    type Target = dyn Device;

    fn deref(&self) -> &Self::Target {
        self.device.as_deref().unwrap()
    }
}

impl Rig {
    pub fn new(settings: &str) -> Self {
        let (driver, plugin) = plugin(settings);
        let device = Some(plugin.start(0, Requirements::empty()).unwrap());
        Self { driver, plugin, device }
    }

    pub fn second_device(&self) -> Box<dyn Device> {
        self.plugin.start(1, Requirements::empty()).unwrap()
    }

    /// Loads `regions.c`, and finds the kernel in one of its functions.
    pub fn region(&self, function: &str) -> KernelId {
        self.kernel(self.load(&image(&regions())).unwrap(), &kernel_name(function)).unwrap()
    }

    pub fn buffer(&self, size: usize) -> DeviceAddr {
        self.allocate(Allocation::new(MemoryKind::Device, size)).unwrap()
    }

    pub fn upload(&self, queue: &mut Queue, bytes: &[u8], to: DeviceAddr) -> Result<()> {
        let route = Route::ToDevice { from: HostAddr::from_ptr(bytes.as_ptr()), to };
        // SAFETY: tests keep their buffers until they have synced.
        unsafe { self.copy(queue, route, bytes.len()) }
    }

    pub fn read(&self, from: DeviceAddr, len: usize) -> Vec<u8> {
        read(&**self, from, len).unwrap()
    }

    pub fn start(&self, queue: &mut Queue, kernel: KernelId, arguments: &[u64]) -> Result<()> {
        // SAFETY: the stand-in runs no device code.
        unsafe {
            self.launch(
                queue,
                &Launch {
                    kernel,
                    arguments,
                    convention: Default::default(),
                    size: LaunchSize::default(),
                },
            )
        }
    }

    /// Runs a kernel, and returns what the driver saw of it.
    pub fn run(&self, kernel: KernelId, arguments: &[u64], size: LaunchSize) -> Result<Dispatch> {
        let mut queue = Queue::IDLE;
        // SAFETY: the stand-in runs no device code.
        let launched = unsafe {
            self.launch(
                &mut queue,
                &Launch { kernel, arguments, convention: Default::default(), size },
            )
        };
        self.sync(&mut queue).and(launched)?;
        Ok(self.driver.report().dispatches.pop().unwrap())
    }

    pub fn calls(&self, function: &str) -> usize {
        self.driver.report().calls.get(function).copied().unwrap_or(0)
    }
}

pub fn read(device: &dyn Device, from: DeviceAddr, len: usize) -> Result<Vec<u8>> {
    let (mut bytes, mut queue) = (vec![0; len], Queue::IDLE);
    let route = Route::FromDevice { from, to: HostAddr::from_ptr(bytes.as_mut_ptr()) };
    // SAFETY: the buffer outlives the sync.
    let copied = unsafe { device.copy(&mut queue, route, len) };
    copied.and(device.sync(&mut queue)).map(|()| bytes)
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let lost = self.sync(&mut Queue::default()).is_err();
        self.device = None;
        let mut report = self.driver.report();
        assert_eq!(report.violations, [""; 0]);
        // What the engines of a lost device may still touch is left alone.
        report
            .live
            .retain(|kind, _| !(lost && ["queues", "signals", "operations"].contains(&&**kind)));
        assert_eq!(report.live, BTreeMap::new());
    }
}
