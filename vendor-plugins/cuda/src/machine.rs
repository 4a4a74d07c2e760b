//! The machine's GPUs, as the driver describes them before they start.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use simrun_gpu::{Limits, PinnedRanges};
use simrun_image::Target;
use simrun_plugin_api::{Capabilities, DeviceInfo, Error, ErrorKind, Result};

use crate::calls::Driver;
use crate::owned::PrimaryContext;
use crate::raw::*;

/// The sizes for which LLVM's device runtime and its users have tuned their code.
const DEFAULT_THREADS: u32 = 128;
const DEFAULT_TEAMS: u32 = 3200;

/// What all devices share.
pub struct Machine {
    pub driver: Arc<Driver>,
    pub gpus: Vec<Gpu>,
    /// The contexts of the started GPUs, by index, for copies between them.
    pub started: Mutex<BTreeMap<u32, Weak<PrimaryContext>>>,
    pub pinned: PinnedRanges,
}

impl Machine {
    /// Fails, with the reason, if there is no GPU.
    pub fn discover(driver: Driver) -> Result<Self> {
        let devices = driver.devices()?.into_iter();
        let gpus: Vec<_> =
            devices.map(|device| Gpu::describe(&driver, device)).collect::<Result<_>>()?;
        if gpus.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "the NVIDIA driver reports no GPU"));
        }
        let (started, pinned) = Default::default();
        Ok(Self { driver: Arc::new(driver), gpus, started, pinned })
    }
}

/// A GPU, started or not.
#[derive(Clone)]
pub struct Gpu {
    pub device: CUdevice,
    pub info: DeviceInfo,
    /// The compute capability: 90 for `sm_90`.
    sm: u32,
    /// Each kernel replaces `max_threads` and `max_shared_bytes` with its own, lower limits.
    pub limits: Limits,
    pub resident_warps: u32,
    /// The largest pitch of a two-dimensional copy.
    pub max_pitch: usize,
}

impl Gpu {
    fn describe(driver: &Driver, device: CUdevice) -> Result<Self> {
        let attribute = |which| driver.attribute(device, which);
        let sm = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let warp = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?;
        let compute_units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let resident_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        let mut capabilities = Capabilities::QUEUED_KERNELS;
        let unified = attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0;
        capabilities.set(Capabilities::UNIFIED_MEMORY, unified);
        if driver.is_virtual() {
            capabilities |=
                Capabilities::VIRTUAL | Capabilities::NO_FALLBACK | Capabilities::LAST_RESORT;
        }
        let (major, minor) = driver.version()?;
        Ok(Self {
            device,
            info: DeviceInfo {
                name: driver.name(device)?,
                architecture: format!("sm_{sm}"),
                uid: uid(driver.uuid(device)?),
                details: format!(
                    "driver: CUDA {major}.{minor}\nmultiprocessors: {compute_units}\n\
                     threads per multiprocessor: {resident_threads}\nwarp size: {warp}"
                ),
                memory: driver.total_memory(device)? as u64,
                capabilities,
            },
            sm,
            limits: Limits {
                warp,
                compute_units,
                max_threads: resident_threads,
                max_teams: attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                default_threads: DEFAULT_THREADS,
                default_teams: DEFAULT_TEAMS,
                max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            },
            resident_warps: compute_units * resident_threads / warp,
            max_pitch: attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH)? as usize,
        })
    }

    /// Zero if the code cannot run. Any cubin that fits beats PTX, which must be compiled first;
    /// after that, the newer code wins.
    pub fn rank(&self, image: Target) -> u32 {
        const CUBIN: u32 = 1 << 16;
        let is_virtual = self.info.capabilities.contains(Capabilities::VIRTUAL);
        let (code, bonus) = match image {
            // The virtual GPU runs the PTX of any architecture, and a cubin may hold none.
            Target::Cubin(code) if is_virtual => return 1 + code.sm,
            Target::VirtualCubin(code) | Target::Ptx(code) if is_virtual => return CUBIN + code.sm,
            Target::Cubin(code) if code.sm / 10 == self.sm / 10 => (code, CUBIN),
            Target::Ptx(code) => (code, 0),
            _ => return 0,
        };
        let fits = if code.exact { code.sm == self.sm } else { code.sm <= self.sm };
        if fits { bonus + code.sm * 2 + u32::from(code.exact) } else { 0 }
    }
}

/// A GPU's identifier, spelled as `nvidia-smi -L` and `CUDA_VISIBLE_DEVICES` spell it.
fn uid(uuid: CUuuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
