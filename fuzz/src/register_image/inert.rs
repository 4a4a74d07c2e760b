//! The three real plugins, stopped short of running an image's code.
//!
//! The virtual device maps and binds an image. The GPU plugins make all their own checks, and then
//! their drivers refuse it. Devices start once, and serve one runtime after another.

use std::sync::Arc;

use simrun_core::PluginSlot;
use simrun_plugin_api::*;
use simrun_scenario::config::{Config, DeviceConfig, Isolation};

#[derive(Clone)]
pub struct Inert {
    plugin: Arc<dyn Plugin>,
    device: Arc<dyn Device>,
    before_load: Arc<dyn Fn() + Send + Sync>,
}

impl Inert {
    fn new(plugin: impl Plugin + 'static, before_load: impl Fn() + Send + Sync + 'static) -> Self {
        let device = plugin.start(0, Requirements::empty()).expect("the device starts").into();
        Self { plugin: Arc::new(plugin), device, before_load: Arc::new(before_load) }
    }

    pub fn all() -> [Self; 3] {
        let cuda = simrun_gpu_driver::testing::WatchedDriver::default();
        let hsa = simrun_test_support::hsa::StandIn::new("");
        let devices = vec![DeviceConfig::default()];
        let config = Config { isolation: Isolation::None, devices, ..Config::default() };
        [
            Self::new(simrun_plugin_cuda::CudaPlugin::with_driver(cuda.path()), move || {
                let probe = &mut cuda.state().probe;
                probe.calls.clear();
                probe.fail_after(0, simrun_gpu_driver::cuda::status::INVALID_IMAGE);
            }),
            Self::new(simrun_plugin_hsa::HsaPlugin::with_library(&hsa.path()), move || {
                // The status is `HSA_STATUS_ERROR_INVALID_CODE_OBJECT`.
                hsa.set("fail=hsa_code_object_reader_create_from_memory\nstatus=0x1010");
            }),
            Self::new(simrun_plugin_sim::new(config, Default::default()), || ()),
        ]
    }

    pub fn slot(&self) -> PluginSlot {
        PluginSlot { name: "inert".into(), plugin: Ok(Arc::new(self.clone())) }
    }
}

impl Plugin for Inert {
    fn recognises(&self, image: &[u8]) -> bool {
        self.plugin.recognises(image)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.plugin.devices()
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        self.plugin.rank_image(index, image)
    }

    fn start(&self, _index: u32, _requirements: Requirements) -> Result<Box<dyn Device>> {
        Ok(Box::new(self.clone()))
    }
}

impl Device for Inert {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        (self.before_load)();
        self.device.load(image)
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        self.device.kernel(module, name)
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        self.device.global(module, name)
    }

    fn set_indirect_calls(&self, table: &[IndirectCall]) -> Result<()> {
        self.device.set_indirect_calls(table)
    }

    fn construct(&self, _module: ModuleId) -> Result<()> {
        Ok(())
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        self.device.unload(module)
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        self.device.allocate(request)
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        self.device.free(kind, address)
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.copy(queue, route, len) }
    }

    unsafe fn launch(&self, _queue: &mut Queue, _launch: &Launch<'_>) -> Result<()> {
        Ok(())
    }

    fn sync(&self, queue: &mut Queue) -> Result<()> {
        self.device.sync(queue)
    }
}
