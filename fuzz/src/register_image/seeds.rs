//! Seeds: what clang makes of the project's own programs.

use std::path::PathBuf;

use goblin::elf::Elf;
use goblin::elf::reloc::R_X86_64_RELATIVE;
use simrun_test_support::build;
use simrun_test_support::cuda::{cubin, ptx};
use simrun_test_support::hsa::amd_code_object;

use super::input::{RELOCATED, encode};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs");
const GPU_KERNELS: &str = include_str!("../../../tests/support/tests/contract/kernels.c");
/// Without padding between segments, most mutations strike something that is read.
const OFFLOAD: &str = "-O1 -fopenmp -fopenmp-version=51 -fopenmp-targets=x86_64-pc-linux-gnu \
    -L/usr/lib/llvm-19/lib -fPIE -pie -Wl,--unresolved-symbols=ignore-all,-z,noseparate-code";

/// Valid inputs, with both layouts of entries and an image for each plugin.
pub fn seeds() -> Vec<Vec<u8>> {
    let programs = [
        ("clang-19", "indirect_function.c", ""),
        (
            "clang-22",
            "indirect_function.c",
            "-Xoffload-linker -z -Xoffload-linker pack-relative-relocs",
        ),
        ("clang-22", "link_variable.c", "-fuse-ld=lld"),
        ("clang-19", "usm_close_and_link.c", ""),
        ("clang++-22", "device_global_dynamic_init.cpp", "-xc++"),
    ];
    let mut seeds = Vec::from(programs.map(|(compiler, name, flags)| {
        let source = std::fs::read_to_string(format!("{PROGRAMS}/{name}")).expect("it exists");
        registration(build(compiler, &format!("{OFFLOAD} -I{PROGRAMS} {flags}"), &source))
    }));

    let kernels = format!("#define WITH_CONSTRUCTORS\n{GPU_KERNELS}{ENVIRONMENT}");
    let text = ptx("sm_90", &kernels);
    let images = [
        cubin("ptxas", "sm_90", &text),
        amd_code_object("gfx90a", "-fvisibility=protected -Wl,-zmax-page-size=16", &kernels),
        text.into_bytes(),
    ];
    let table = [RELOCATED | 1, RELOCATED, 0, 0].map(u64::to_le_bytes).concat();
    seeds.extend(images.map(|image| encode(&table, b"add", &image)));
    seeds
}

/// What LLVM's device runtime adds for each kernel.
const ENVIRONMENT: &str = "const char __omp_offloading_add_kernel_environment[48] = {0, 0, 2};";

/// The entries, their names and the offload binary of a position-independent executable.
fn registration(program: PathBuf) -> Vec<u8> {
    let file = std::fs::read(program).expect("the compiler wrote it");
    let elf = Elf::parse(&file).expect("it is ELF");
    let section = |suffix: &str| {
        let mut sections = elf.section_headers.iter();
        let found = sections.find(|section| elf.shdr_strtab[section.sh_name].ends_with(suffix));
        found.expect("the program offloads")
    };
    let contents = |suffix| &file[section(suffix).file_range().expect("it is in the file")];
    let (place, mut table) = (section("_entries").vm_range(), contents("_entries").to_vec());

    let mut data = Vec::new();
    for relocation in &elf.dynrelas {
        let at = relocation.r_offset as usize;
        if relocation.r_type != R_X86_64_RELATIVE || !place.contains(&at) {
            continue;
        }
        table[at - place.start..][..8]
            .copy_from_slice(&(RELOCATED | data.len() as u64).to_le_bytes());
        // Read-only data has the same offset in the file as in memory. Variables become noise.
        let target = file.get(relocation.r_addend.unwrap_or(0) as usize..).unwrap_or_default();
        data.extend(target.iter().take_while(|byte| **byte != 0).chain(&[0; 8]));
    }
    encode(&table, &data, contents(".llvm.offloading"))
}
