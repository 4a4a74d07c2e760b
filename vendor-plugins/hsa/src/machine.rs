//! The machine's GPUs and memory pools, and the faults that the driver reports for them.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use simrun_gpu::{Health, PinnedRanges};
use simrun_image::{AmdFeature, AmdTarget};
use simrun_plugin_api::{Capabilities, DeviceInfo, Error, ErrorKind, Result};

use crate::calls::{Hsa, failed, status_name};
use crate::raw::*;

/// The usual rate of the GPU's real-time counter, for a driver too old to say.
const USUAL_CLOCK_HZ: u64 = 100_000_000;

/// What all devices share. It lives as long as the driver, which keeps pointers into it.
pub struct Machine {
    pub hsa: Hsa,
    pub gpus: Vec<Gpu>,
    /// The agent that stands for the host in copies.
    pub cpu: hsa_agent_t,
    /// Host memory that is coherent with running kernels.
    pub host_pool: hsa_amd_memory_pool_t,
    pub kernarg_pool: hsa_amd_memory_pool_t,
    pub pinned: PinnedRanges,
    pub ticks_per_second: u64,
}

/// A GPU, started or not.
pub struct Gpu {
    pub agent: hsa_agent_t,
    pub info: DeviceInfo,
    pub isas: Isas,
    pub pool: hsa_amd_memory_pool_t,
    pub profile: u32,
    pub compute_units: u32,
    pub waves_per_unit: u32,
    pub max_team_threads: u32,
    pub max_team_bytes: usize,
    /// The fewest and the most packets in an AQL queue.
    pub queue_sizes: [u32; 2],
    pub clock_hz: u64,
    pub started: AtomicBool,
    pub health: Health,
}

impl Machine {
    /// Fails, with the reason, if there is no GPU.
    pub fn discover(hsa: Hsa) -> Result<Self> {
        let (mut gpus, mut host) = (Vec::<Gpu>::new(), None);
        for agent in hsa.agents()? {
            match hsa.agent_info(agent, HSA_AGENT_INFO_DEVICE)? {
                HSA_DEVICE_TYPE_GPU => gpus.extend(Gpu::describe(&hsa, agent, &gpus)?),
                // A NUMA node may have no memory.
                HSA_DEVICE_TYPE_CPU if host.is_none() => {
                    let pools = Pools::of(&hsa, agent)?;
                    host = pools.kernarg.map(|kernarg| (agent, pools.fine, kernarg));
                }
                _ => {}
            }
        }
        if gpus.is_empty() {
            return Err(failed("the HSA runtime finds no GPU"));
        }
        let (cpu, fine_pool, kernarg_pool) =
            host.ok_or_else(|| failed("the HSA runtime has no memory for kernel arguments"))?;
        let (host_pool, pinned) = (fine_pool.unwrap_or(kernarg_pool), PinnedRanges::default());
        let ticks_per_second = hsa.ticks_per_second()?;
        Ok(Self { hsa, gpus, cpu, host_pool, kernarg_pool, pinned, ticks_per_second })
    }

    /// The GPUs that can be given access to a pool's memory.
    pub fn gpus_reaching(&self, pool: hsa_amd_memory_pool_t) -> Result<Vec<hsa_agent_t>> {
        let mut agents = Vec::new();
        for gpu in &self.gpus {
            agents.extend(self.hsa.can_reach(gpu.agent, pool)?.then_some(gpu.agent));
        }
        Ok(agents)
    }
}

impl Gpu {
    /// Makes the device lost, unless it already is, and returns the error.
    pub fn lose(&self, cause: impl Into<String>) -> Error {
        self.health.record(Error::new(ErrorKind::Lost, cause))
    }

    /// `None` for a GPU with no memory of its own, as integrated ones were before gfx9.
    fn describe(hsa: &Hsa, agent: hsa_agent_t, earlier: &[Gpu]) -> Result<Option<Self>> {
        let pools = Pools::of(hsa, agent)?;
        let Some(pool) = pools.coarse else { return Ok(None) };
        let number = |which| hsa.agent_info::<u32>(agent, which);
        let isas = Isas::new(&hsa.isa_names(agent)?);
        let compute_units = number(HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT)?;
        let max_team_threads = number(HSA_AGENT_INFO_WORKGROUP_MAX_SIZE)?;
        let pci =
            pci_address(number(HSA_AMD_AGENT_INFO_DOMAIN)?, number(HSA_AMD_AGENT_INFO_BDFID)?);
        let (capabilities, unified) = match isas.retries_faults() {
            true if shares_memory(hsa, agent, &isas)? => (
                Capabilities::UNIFIED_MEMORY | Capabilities::ZERO_COPY,
                "yes, and maps make no copies",
            ),
            true => (Capabilities::UNIFIED_MEMORY, "yes"),
            false if isas.own().contains("xnack") => (Capabilities::empty(), "with HSA_XNACK=1"),
            false => (Capabilities::empty(), "no"),
        };
        let details = [
            format!("compute units: {compute_units}"),
            format!("clock: {} MHz", number(HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY)?),
            format!("wavefront size: {}", number(HSA_AGENT_INFO_WAVEFRONT_SIZE)?),
            format!("threads in a team: {max_team_threads}"),
            format!("shared memory of a team: {} bytes", pools.group_bytes),
            format!("unified shared memory: {unified}"),
            format!("PCI address: {pci}"),
        ];
        let mut uid = hsa.agent_text(agent, HSA_AMD_AGENT_INFO_UUID)?;
        // Some cards have no serial number, and the partitions of one card may share theirs.
        if uid == "GPU-XX" || earlier.iter().any(|gpu| gpu.info.uid == uid) {
            uid = format!("{uid}-{pci}");
        }
        let name = hsa.agent_text(agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME)?;
        let info = DeviceInfo {
            name: if name.is_empty() { "AMD GPU".into() } else { name },
            architecture: isas.own().into(),
            uid,
            details: details.join("\n"),
            memory: hsa.pool_info(pool, HSA_AMD_MEMORY_POOL_INFO_SIZE)?,
            capabilities,
        };
        let clock_hz = hsa.agent_info(agent, HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY).ok();
        Ok(Some(Self {
            agent,
            info,
            isas,
            pool,
            profile: number(HSA_AGENT_INFO_PROFILE)?,
            compute_units,
            waves_per_unit: number(HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU)?,
            max_team_threads,
            max_team_bytes: pools.group_bytes,
            queue_sizes: [
                number(HSA_AGENT_INFO_QUEUE_MIN_SIZE)?,
                number(HSA_AGENT_INFO_QUEUE_MAX_SIZE)?,
            ],
            clock_hz: clock_hz.filter(|&hz| hz > 0).unwrap_or(USUAL_CLOCK_HZ),
            started: AtomicBool::new(false),
            health: Health::default(),
        }))
    }
}

/// Whether maps should use the host's memory in place of copies, by the same rule as in LLVM: on an MI300A,
/// whose GPU and CPU have the same memory, or on any GPU if `OMPX_APU_MAPS` is on.
fn shares_memory(hsa: &Hsa, agent: hsa_agent_t, isas: &Isas) -> Result<bool> {
    let asked = std::env::var("OMPX_APU_MAPS").unwrap_or_default().trim().to_ascii_lowercase();
    // The MI300X runs the same code, and has an odd chip number.
    Ok(["1", "true", "on", "yes"].contains(&&*asked)
        || isas.own().starts_with("gfx942")
            && hsa.agent_info::<u32>(agent, HSA_AMD_AGENT_INFO_CHIP_ID)?.is_multiple_of(2))
}

fn pci_address(domain: u32, location: u32) -> String {
    format!("{domain:04x}:{:02x}:{:02x}.{}", location >> 8, location >> 3 & 0x1f, location & 7)
}

/// An agent's first pool of each kind.
#[derive(Default)]
struct Pools {
    coarse: Option<hsa_amd_memory_pool_t>,
    fine: Option<hsa_amd_memory_pool_t>,
    kernarg: Option<hsa_amd_memory_pool_t>,
    group_bytes: usize,
}

impl Pools {
    fn of(hsa: &Hsa, agent: hsa_agent_t) -> Result<Self> {
        let mut pools = Self::default();
        for pool in hsa.pools(agent)? {
            let segment: u32 = hsa.pool_info(pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT)?;
            if segment == HSA_AMD_SEGMENT_GROUP {
                pools.group_bytes = hsa.pool_info(pool, HSA_AMD_MEMORY_POOL_INFO_SIZE)?;
            }
            if segment != HSA_AMD_SEGMENT_GLOBAL
                || hsa.pool_info::<u8>(pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED)? == 0
                || hsa.pool_info::<usize>(pool, HSA_AMD_MEMORY_POOL_INFO_SIZE)? == 0
            {
                continue;
            }
            let flags: u32 = hsa.pool_info(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)?;
            let kinds = [
                (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT, &mut pools.kernarg),
                (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED, &mut pools.fine),
                (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED, &mut pools.coarse),
            ];
            if let Some((_, kind)) = kinds.into_iter().find(|(flag, _)| flags & flag != 0) {
                kind.get_or_insert(pool);
            }
        }
        Ok(pools)
    }
}

/// An agent's target IDs, such as `gfx942:sramecc+:xnack-`: its own, then the generic ones that
/// the driver accepts for it.
pub struct Isas(Vec<String>);

impl Isas {
    /// From the driver's names, which start with a triple: `amdgcn-amd-amdhsa--gfx90a:xnack-`.
    pub fn new(names: &[String]) -> Self {
        let target_id = |name: &String| name.split_once("--").map_or(&**name, |(_, id)| id).into();
        Self(names.iter().map(target_id).collect())
    }

    /// The agent's own target ID.
    pub fn own(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }

    /// Whether the GPU retries after a page fault (`xnack+`), so that kernels can reach all of the
    /// program's memory.
    pub fn retries_faults(&self) -> bool {
        self.feature("xnack") == AmdFeature::On
    }

    /// Zero if the code cannot run. Code for the very processor beats generic code; after that,
    /// code that assumes more is faster.
    pub fn rank(&self, target: &AmdTarget) -> u32 {
        let processor = target.processor();
        let Some(position) = self.0.iter().position(|id| id.split(':').next() == processor) else {
            return 0;
        };
        let mut rank = if position == 0 { 4 } else { 1 };
        for (name, assumed) in [("xnack", target.xnack), ("sramecc", target.sramecc)] {
            match assumed {
                AmdFeature::Any => {}
                _ if assumed == self.feature(name) => rank += 1,
                _ => return 0,
            }
        }
        rank
    }

    fn feature(&self, name: &str) -> AmdFeature {
        match self.own().split(':').find_map(|feature| feature.strip_prefix(name)) {
            Some("+") => AmdFeature::On,
            Some("-") => AmdFeature::Off,
            _ => AmdFeature::Any,
        }
    }
}

/// Asks to be told of memory faults and resets, for which the driver would abort the program.
///
/// The driver calls the handlers below on its own thread. They mark GPUs as lost, which every
/// waiting thread polls for.
pub fn watch_faults(machine: &'static Machine) -> Result<()> {
    // SAFETY: the handler only reads the machine, which is never freed.
    unsafe { machine.hsa.on_events(on_event, std::ptr::from_ref(machine).cast_mut().cast()) }
}

/// The error handler of each AQL queue.
///
/// # Safety
/// The context must be the queue's [`Gpu`].
pub unsafe extern "C" fn on_queue_error(
    status: hsa_status_t,
    _: *mut hsa_queue_t,
    gpu: *mut c_void,
) {
    // SAFETY: the caller's promise.
    let gpu = unsafe { &*gpu.cast::<Gpu>() };
    gpu.lose(format!("a kernel stopped with {}", status_name(status)));
}

unsafe extern "C" fn on_event(event: *const hsa_amd_event_t, machine: *mut c_void) -> hsa_status_t {
    // SAFETY: `watch_faults` gave the context, and the event is valid during this call.
    let (event, machine) = unsafe { (&*event, &*machine.cast::<Machine>()) };
    // SAFETY: the member holds only integers, and that of every kind of event starts with the agent.
    let fault = unsafe { event.__bindgen_anon_1.memory_fault };
    let culprit = machine.gpus.iter().find(|gpu| gpu.agent.handle == fault.agent.handle);
    // A fault on a GPU that we have not started is left to the program's other users of the driver,
    // or to the driver's default handling.
    let Some(culprit) = culprit.filter(|gpu| gpu.started.load(Ordering::Relaxed)) else {
        return HSA_STATUS_ERROR;
    };
    let cause = match event.event_type {
        HSA_AMD_GPU_MEMORY_FAULT_EVENT => {
            let bits = (0..u32::BITS).map(|bit| fault.fault_reason_mask & 1 << bit);
            let reasons: Vec<_> =
                bits.filter_map(|bit| name_of("HSA_AMD_MEMORY_FAULT_", bit)).collect();
            format!("a memory fault at {:#x} ({})", fault.virtual_address, reasons.join(", "))
        }
        HSA_AMD_GPU_HW_EXCEPTION_EVENT => "a hardware exception that reset it".into(),
        _ => return HSA_STATUS_ERROR,
    };
    culprit.lose(format!("the GPU had {cause}"));
    // The driver reports only the first such event in a process. A later one on any GPU would leave
    // its waiter hanging, so all GPUs are given up.
    for gpu in &machine.gpus {
        gpu.lose(format!("another GPU, {}, had {cause}", culprit.info.uid));
    }
    HSA_STATUS_SUCCESS
}
