//! A kernel: what its code object says of it, its argument buffer and its dispatch packet.

use std::ops::{Range, RangeInclusive};

use goblin::elf::Elf;
use goblin::elf::section_header::SHN_UNDEF;
use goblin::elf::sym::STB_GLOBAL;
use serde::Deserialize;
use serde::de::IgnoredAny;
use simrun_gpu::{Grid, ImageSymbols, KernelEnvironment, Limits, Mode, bad_image};
use simrun_image::AmdTarget;
use simrun_plugin_api::{Convention, Error, ErrorKind, Result};

use crate::context::Context;
use crate::raw::hsa_kernel_dispatch_packet_t;

const DEFAULT_THREADS: u32 = 256;
/// The stack of each thread of a kernel that recurses or calls through pointers.
const DEFAULT_STACK_BYTES: usize = 16 << 10;

pub struct Kernel {
    /// The address of its descriptor.
    object: u64,
    pub environment: KernelEnvironment,
    pub limits: Limits,
    pub layout: Layout,
    pub kernarg_bytes: usize,
    shared_bytes: u32,
    private_bytes: u32,
}

impl Kernel {
    pub fn new(
        context: &Context,
        metadata: &KernelMetadata,
        environment: KernelEnvironment,
        object: u64,
    ) -> Result<Self> {
        let gpu = context.gpu;
        let warp = metadata.wavefront.clamp(1, DEFAULT_THREADS);
        let max_threads = metadata.max_threads.min(gpu.max_team_threads).max(1);
        let limits = Limits {
            warp,
            compute_units: gpu.compute_units,
            max_threads,
            // A packet counts the threads along an axis in 32 bits.
            max_teams: u32::MAX / if environment.mode == Mode::Bare { 1 } else { max_threads },
            default_threads: DEFAULT_THREADS,
            default_teams: (gpu.compute_units * gpu.waves_per_unit * warp / DEFAULT_THREADS).max(1),
            max_shared_bytes: (gpu.max_team_bytes as u32).saturating_sub(metadata.shared_bytes),
        };
        let stack_bytes = match metadata.dynamic_stack {
            true => context.settings.stack_bytes.unwrap_or(DEFAULT_STACK_BYTES),
            false => 0,
        };
        Ok(Self {
            object,
            environment,
            limits,
            layout: Layout::of(metadata)?,
            kernarg_bytes: metadata.kernarg_bytes as usize,
            shared_bytes: metadata.shared_bytes,
            private_bytes: metadata.private_bytes.max(stack_bytes.try_into().unwrap_or(u32::MAX)),
        })
    }

    /// A packet that lacks only its header, arguments and signal. Sizes are checked here, since the
    /// GPU would answer a bad one by stopping its queue.
    pub fn packet(&self, context: &Context, grid: &Grid) -> Result<hsa_kernel_dispatch_packet_t> {
        let too_large = |what: String| Error::new(ErrorKind::InvalidArgument, what);
        let shared_bytes = self.shared_bytes as usize + grid.shared_bytes as usize;
        let most = context.gpu.max_team_bytes;
        if shared_bytes > most {
            return Err(too_large(format!(
                "the kernel needs {shared_bytes} bytes of shared memory, and a team can have {most}"
            )));
        }
        let threads_along = |axis: usize| {
            let (teams, threads) = (grid.teams[axis], grid.threads[axis]);
            teams.checked_mul(threads).ok_or_else(|| {
                too_large(format!("{teams} teams of {threads} threads are too many for one axis"))
            })
        };
        Ok(hsa_kernel_dispatch_packet_t {
            setup: dimensions(grid),
            workgroup_size_x: grid.threads[0] as u16,
            workgroup_size_y: grid.threads[1] as u16,
            workgroup_size_z: grid.threads[2] as u16,
            grid_size_x: threads_along(0)?,
            grid_size_y: threads_along(1)?,
            grid_size_z: threads_along(2)?,
            private_segment_size: self.private_bytes,
            group_segment_size: shared_bytes as u32,
            kernel_object: self.object,
            ..Default::default()
        })
    }
}

/// What hidden arguments tell a kernel.
pub struct Dispatch<'a> {
    pub grid: &'a Grid,
    /// The address of its AQL queue.
    pub queue: u64,
    /// The high halves of the flat addresses of shared and of private memory.
    pub apertures: [u32; 2],
}

type HiddenValue = fn(&Dispatch<'_>) -> u64;

/// Where a kernel's arguments go in its argument buffer.
///
/// Hidden arguments differ between code object versions, and the compiler leaves out those that a
/// kernel does not use. The metadata lists each with its place, so no version needs a layout here.
pub struct Layout {
    explicit: Vec<Range<usize>>,
    hidden: Vec<(Range<usize>, HiddenValue)>,
}

impl Layout {
    /// Refuses a kernel with an argument that the plugin cannot give.
    fn of(kernel: &KernelMetadata) -> Result<Self> {
        let mut layout = Self { explicit: Vec::new(), hidden: Vec::new() };
        for argument in &kernel.arguments {
            let (offset, size) = (argument.offset as usize, argument.size as usize);
            let (place, kind) = (offset..offset + size, argument.kind.as_str());
            let refuse = || {
                bad_image(format!(
                    "kernel {} has an argument that is not supported: {kind}, {size} bytes at {offset}",
                    kernel.name
                ))
            };
            if size > size_of::<u64>() || place.end > kernel.kernarg_bytes as usize {
                return Err(refuse());
            }
            match kind {
                "by_value" | "global_buffer" => layout.explicit.push(place),
                _ => layout.hidden.push((place, hidden_value(kind).ok_or_else(refuse)?)),
            }
        }
        Ok(layout)
    }

    /// Fills a buffer of the kernel's size. The environment is left out for a kernel that has no
    /// parameters, as constructors and destructors do.
    pub fn write(
        &self,
        buffer: &mut [u8],
        environment: u64,
        arguments: &[u64],
        convention: Convention,
        dispatch: &Dispatch<'_>,
    ) -> Result<()> {
        let taken = self.explicit.len().saturating_sub(1);
        if arguments.len() != taken {
            let message = format!("the kernel takes {taken} arguments, not {}", arguments.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        buffer.fill(0);
        let explicit = self.explicit.iter().zip(convention.parameters(environment, arguments));
        let hidden = self.hidden.iter().map(|(place, value)| (place, value(dispatch)));
        for (place, value) in explicit.chain(hidden) {
            buffer[place.clone()].copy_from_slice(&value.to_le_bytes()[..place.len()]);
        }
        Ok(())
    }
}

/// How many dimensions of a grid are in use.
fn dimensions(grid: &Grid) -> u16 {
    let highest = (1..3).rfind(|&axis| grid.teams[axis] > 1 || grid.threads[axis] > 1);
    highest.map_or(1, |axis| axis as u16 + 1)
}

fn hidden_value(kind: &str) -> Option<HiddenValue> {
    Some(match kind.strip_prefix("hidden_")? {
        "block_count_x" => |it| it.grid.teams[0].into(),
        "block_count_y" => |it| it.grid.teams[1].into(),
        "block_count_z" => |it| it.grid.teams[2].into(),
        "group_size_x" => |it| it.grid.threads[0].into(),
        "group_size_y" => |it| it.grid.threads[1].into(),
        "group_size_z" => |it| it.grid.threads[2].into(),
        "grid_dims" => |it| dimensions(it.grid).into(),
        "dynamic_lds_size" => |it| it.grid.shared_bytes.into(),
        "queue_ptr" => |it| it.queue,
        "shared_base" => |it| it.apertures[0].into(),
        "private_base" => |it| it.apertures[1].into(),
        // Grids are whole teams, and start at the origin.
        "remainder_x" | "remainder_y" | "remainder_z" => |_| 0,
        "global_offset_x" | "global_offset_y" | "global_offset_z" => |_| 0,
        // These are services of OpenCL and HIP. The compiler lists them wherever it cannot prove
        // them unused, so they are null rather than refused.
        "none" | "printf_buffer" | "hostcall_buffer" | "heap_v1" => |_| 0,
        "default_queue" | "completion_action" | "multigrid_sync_arg" => |_| 0,
        _ => return None,
    })
}

const VERSIONS: RangeInclusive<u32> = 4..=6;
const NT_AMDGPU_METADATA: u32 = 32;

/// Prefixes of the symbols of code that makes hostcalls, which no host thread would serve.
///
/// The argument `hidden_hostcall_buffer` proves nothing: most kernels list it and never use it.
const HOSTCALL_SYMBOLS: [&str; 5] = [
    "needs_hostcall_buffer",
    "__ockl_hostcall_",
    "__ockl_printf_",
    "__ockl_fprintf_",
    "__ockl_dm_",
];

/// The MessagePack note in which a code object describes its kernels.
#[derive(Deserialize)]
pub struct Metadata {
    #[serde(rename = "amdhsa.kernels", default)]
    pub kernels: Vec<KernelMetadata>,
    #[serde(rename = "amdhsa.printf", default)]
    printf_formats: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct KernelMetadata {
    #[serde(rename = ".name")]
    pub name: String,
    /// The name of its descriptor.
    #[serde(rename = ".symbol")]
    pub symbol: String,
    #[serde(rename = ".args", default)]
    pub arguments: Vec<ArgumentMetadata>,
    #[serde(rename = ".kernarg_segment_size")]
    pub kernarg_bytes: u32,
    #[serde(rename = ".group_segment_fixed_size")]
    pub shared_bytes: u32,
    #[serde(rename = ".private_segment_fixed_size")]
    pub private_bytes: u32,
    #[serde(rename = ".uses_dynamic_stack", default)]
    pub dynamic_stack: bool,
    #[serde(rename = ".wavefront_size")]
    pub wavefront: u32,
    #[serde(rename = ".max_flat_workgroup_size")]
    pub max_threads: u32,
}

#[derive(Deserialize)]
pub struct ArgumentMetadata {
    #[serde(rename = ".offset")]
    pub offset: u32,
    #[serde(rename = ".size")]
    pub size: u32,
    #[serde(rename = ".value_kind")]
    pub kind: String,
}

impl Metadata {
    /// Reads a code object's note. Refuses a code object that needs what the plugin cannot give.
    pub fn read(image: &[u8], target: &AmdTarget, symbols: &ImageSymbols) -> Result<Self> {
        let version = target.code_object_version;
        if !VERSIONS.contains(&version) {
            let (oldest, newest) = VERSIONS.into_inner();
            return Err(bad_image(format!(
                "the image has code object version {version}, and only {oldest} to {newest} \
                 are supported: choose one with -mcode-object-version"
            )));
        }
        let is_hostcall =
            |name: &&str| HOSTCALL_SYMBOLS.iter().any(|start| name.starts_with(start));
        if let Some(name) = symbols.names().find(is_hostcall) {
            let message = format!("the image makes hostcalls ({name}), which are not supported");
            return Err(bad_image(message));
        }
        let elf = Elf::parse(image).map_err(|error| bad_image(error.to_string()))?;
        if let Some(name) = first_import(&elf) {
            return Err(bad_image(format!("the image uses {name}, which it does not define")));
        }
        let notes = elf.iter_note_headers(image).into_iter().flatten().map_while(|note| note.ok());
        let mut notes = notes.filter(|note| note.n_type == NT_AMDGPU_METADATA);
        let note = notes.next().ok_or_else(|| bad_image("the image has no AMDGPU metadata"))?;
        // An image that was linked from several partitions has a note for each.
        let mut all = Self::decode(note.desc)?;
        for note in notes {
            all.kernels.extend(Self::decode(note.desc)?.kernels);
        }
        Ok(all)
    }

    fn decode(note: &[u8]) -> Result<Self> {
        let metadata: Self = rmp_serde::from_slice(note)
            .map_err(|error| bad_image(format!("the image's metadata is malformed: {error}")))?;
        if !metadata.printf_formats.is_empty() {
            return Err(bad_image("the image uses buffered printf, which is not supported"));
        }
        Ok(metadata)
    }
}

fn first_import<'a>(elf: &Elf<'a>) -> Option<&'a str> {
    let mut symbols = elf.dynsyms.iter();
    let import = symbols.find(|it| it.st_shndx == SHN_UNDEF as usize && it.st_bind() == STB_GLOBAL);
    elf.dynstrtab.get_at(import?.st_name)
}
