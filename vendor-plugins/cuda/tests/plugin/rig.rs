use std::ops::Deref;
use std::sync::LazyLock;

use simrun_gpu::ImageSymbols;
use simrun_gpu_driver::testing::WatchedDriver;
use simrun_gpu_driver::{GpuModel, LaunchRecord};
use simrun_plugin_api::*;
use simrun_plugin_cuda::CudaPlugin;
use simrun_test_support::{cuda, device_image};

pub const SOURCE: &str = include_str!("../sources/regions.cpp");

pub static REGIONS: LazyLock<Vec<u8>> =
    LazyLock::new(|| device_image(cuda::nvidia_program("sm_90", "-xc++ -fno-exceptions", SOURCE)));

/// The kernel of the region in a function of `regions.cpp`.
pub fn kernel_name(function: &str) -> String {
    let symbols = ImageSymbols::read(&REGIONS).unwrap();
    let is_kernel = |name: &&str| {
        name.split_once(&format!("_{function}_l"))
            .is_some_and(|(_, line)| line.parse::<u32>().is_ok())
    };
    symbols.names().find(is_kernel).unwrap().to_owned()
}

pub fn image(bytes: &[u8]) -> Image<'_> {
    Image { bytes, origin: "test", device_number: 2, device_count: 5 }
}

pub fn up(from: &[u8], to: DeviceAddr) -> Route {
    Route::ToDevice { from: HostAddr::from_ptr(from.as_ptr()), to }
}

pub fn down(from: DeviceAddr, to: &mut [u8]) -> Route {
    Route::FromDevice { from, to: HostAddr::from_ptr(to.as_mut_ptr()) }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Device 0 on a driver that records its kernels and does not run them.
///
/// Dropping it checks that no rule was broken and nothing has leaked.
pub struct Rig {
    pub driver: WatchedDriver,
    pub plugin: CudaPlugin,
    device: Option<Box<dyn Device>>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(&[Default::default()])
    }

    pub fn with(gpus: &[GpuModel]) -> Self {
        let driver = WatchedDriver::default();
        driver.state().gpus = gpus.to_vec();
        driver.on_launch(|_, _| Ok(()));
        let plugin = CudaPlugin::with_driver(driver.path());
        let device = Some(plugin.start(0, Requirements::empty()).unwrap());
        Self { driver, plugin, device }
    }

    pub fn alloc(&self, size: usize) -> DeviceAddr {
        self.allocate(Allocation::new(MemoryKind::Device, size)).unwrap()
    }

    /// Queues some work and syncs, and gives the first error.
    pub fn queue(&self, work: impl FnOnce(&mut Queue) -> Result<()>) -> Result<()> {
        let mut queue = Queue::IDLE;
        let outcome = work(&mut queue).and(self.sync(&mut queue));
        assert_eq!(queue, Queue::IDLE);
        outcome
    }

    pub fn find(&self, function: &str) -> KernelId {
        self.kernel(self.load(&image(&REGIONS)).unwrap(), &kernel_name(function)).unwrap()
    }

    /// Runs a kernel, and gives what reached the driver.
    pub fn run(
        &self,
        kernel: KernelId,
        arguments: &[u64],
        size: LaunchSize,
    ) -> Result<LaunchRecord> {
        self.queue(|queue| unsafe {
            self.launch(queue, &Launch { kernel, arguments, convention: Default::default(), size })
        })?;
        Ok(self.driver.state().probe.launches.pop().unwrap())
    }

    /// The driver's functions that some work calls.
    pub fn calls(&self, work: impl FnOnce()) -> Vec<&'static str> {
        let before = self.driver.state().probe.calls.len();
        work();
        self.driver.state().probe.calls[before..].to_vec()
    }

    pub fn peek(&self, at: DeviceAddr, len: usize) -> Vec<u8> {
        self.driver.memory().read(at.0, len)
    }
}

impl Deref for Rig {
    type Target = dyn Device;

    fn deref(&self) -> &Self::Target {
        self.device.as_deref().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.device = None;
        if !std::thread::panicking() && !self.driver.state().is_shut_down {
            self.driver.assert_clean();
        }
    }
}
