//! What a user's command line asks a compiler to build for.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use goblin::elf::Elf;
use goblin::elf::header::ET_REL;
use memchr::memmem;
use simrun_image::{PTX_SECTION, Target, first_image_in};

use super::arguments::Arguments;
use super::gpu;

/// The kind of device that a command line builds for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// The virtual CPU device, since the line names no other.
    Cpu,
    /// NVIDIA's GPUs, with our own tools. Only the virtual GPU runs the result.
    VirtualGpu,
    /// NVIDIA's GPUs, with NVIDIA's tools.
    Nvidia,
    /// Any other that the line names, or none.
    Other,
}

/// A compiler's command line, as the user wrote it.
pub struct Request<'a> {
    /// The words before any `--`, without [`gpu::OPTION`].
    pub options: Vec<OsString>,
    /// Any `--` and what follows it, which are file names.
    pub files: &'a [OsString],
    /// The folder that the compiler runs in.
    pub base: &'a Path,
    /// The kind of device that it builds for.
    pub device: Device,
    pub(super) arguments: Arguments,
}

impl<'a> Request<'a> {
    pub fn new(args: &'a [OsString], base: &'a Path) -> Result<Self> {
        let (options, files) =
            args.split_at(args.iter().position(|arg| arg == "--").unwrap_or(args.len()));
        let is_asked = options.iter().any(|option| option == gpu::OPTION);
        let options = options.iter().filter(|option| *option != gpu::OPTION).cloned().collect();
        let arguments = Arguments::read(args, base);
        let device = if arguments.chooses_nvidia() {
            let has_toolkit = || arguments.has("--cuda-path=") || gpu::has_toolkit();
            if is_asked || !has_toolkit() { Device::VirtualGpu } else { Device::Nvidia }
        } else if arguments.chooses_targets() {
            ensure!(
                !is_asked || arguments.disables_openmp(),
                "{} builds for NVIDIA's GPUs, but other options choose another device: remove them, \
                 or name an architecture such as --offload-arch={}",
                gpu::OPTION,
                gpu::ARCHITECTURE
            );
            Device::Other
        } else if is_asked || arguments.links() && arguments.inputs().any(base, is_for_virtual_gpu)
        {
            Device::VirtualGpu
        } else {
            Device::Cpu
        };
        Ok(Self { options, files, base, device, arguments })
    }

    /// Whether the compiler will link.
    pub fn links(&self) -> bool {
        self.arguments.links()
    }

    /// Whether it builds for the virtual GPU with no flags of the project's own for that. A build with
    /// such flags must give the code that the project ships, even where other flags would be better.
    pub fn leaves_gpu_flags_to_us(&self) -> bool {
        self.device == Device::VirtualGpu && !self.arguments.chooses_nvidia()
    }

    /// Whether the compiler must have LLVM's device runtime, since the user brings none.
    pub fn needs_device_runtime(&self) -> bool {
        let own = ["-nogpulib", "--no-offloadlib", "--libomptarget-nvptx-bc-path="];
        matches!(self.device, Device::VirtualGpu | Device::Nvidia)
            && !own.iter().any(|option| self.arguments.has(option))
    }

    /// The flags that turn on OpenMP, and that choose the device if the user has not.
    ///
    /// `host` is the compiler's own target. An image for that needs none of LLVM's libraries for GPUs.
    pub fn offload_flags(&self, host: &str) -> Vec<String> {
        let mut flags = vec!["-fopenmp".into()];
        if self.device == Device::Cpu {
            flags.extend([format!("-fopenmp-targets={host}"), "-nogpulib".into()]);
        } else if self.device == Device::VirtualGpu && !self.arguments.chooses_architecture() {
            flags.push(format!("--offload-arch={}", gpu::ARCHITECTURE));
        }
        flags
    }
}

/// Whether a file is an object or an archive with code from our `ptxas`, or with the bitcode for NVIDIA
/// that `--gpu` compiles to. A shared library has its image already.
fn is_for_virtual_gpu(content: &[u8]) -> bool {
    let has = |text: &str| memmem::find(content, text.as_bytes()).is_some();
    let has_bitcode =
        || first_image_in(content).is_some_and(|it| Target::of(it) == Target::Bitcode);
    !is_linked(content) && (has(PTX_SECTION) || has(gpu::TRIPLE) && has_bitcode())
}

/// Whether a file is an executable or a shared library.
pub(super) fn is_linked(content: &[u8]) -> bool {
    Elf::parse_header(content).is_ok_and(|header| header.e_type != ET_REL)
}
