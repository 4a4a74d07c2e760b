//! What `--check` adds to a compiler's command line, and whether a link has code that needs it.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use goblin::archive::Archive;
use goblin::elf::Elf;
use goblin::elf::sym::STB_GLOBAL;
use memchr::memmem;
use simrun_events::checker::CHECKER_FILE;

use super::arguments::Arguments;
use super::{Device, Request, never_unused};
use crate::cache;

/// The option, which is simrun's own among the compiler's.
pub(super) const OPTION: &str = "--check";

/// AddressSanitizer's pass calls a hook for each access, of any size, and keeps the optimiser from
/// loading what the source does not. ThreadSanitizer's tells atomics apart. The driver would refuse
/// the pair, and link their runtimes, so they go past it.
const PASSES: &str = "-fsanitize=thread,kernel-address";

const PASS_OPTIONS: [&str; 11] = [
    "-asan-memory-access-callback-prefix=__simrun_",
    "-asan-instrumentation-with-call-threshold=0",
    "-asan-kernel-mem-intrinsic-prefix",
    "-asan-stack=0",
    "-asan-globals=0",
    // An access that cannot be out of bounds may still be stale.
    "-asan-opt=0",
    "-asan-use-stack-safety=0",
    "-tsan-instrument-memory-accesses=0",
    "-tsan-instrument-memintrinsics=0",
    "-tsan-instrument-func-entry-exit=0",
    "-tsan-handle-cxx-exceptions=0",
];

/// A vector load may take in bytes that the source does not read. Each access must keep one
/// call of its own, and its hook must see the caller.
const EXACTNESS: [&str; 4] =
    ["-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fno-optimize-sibling-calls"];

/// The passes make every file call this when it is loaded, even one with no loads or stores.
const START_HOOK: &str = "__tsan_init";

/// Whether a user's options have [`OPTION`].
pub fn is_given(options: &[OsString]) -> bool {
    options.iter().any(|option| option == OPTION)
}

/// Whether a command that links must add the checker, which is so if any of the code is checked.
/// `base` is the folder that the command runs in.
pub(super) fn needs_checker(is_given: bool, arguments: &Arguments, base: &Path) -> Result<bool> {
    let inputs = arguments.inputs();
    if is_given {
        ensure!(
            inputs.has_sources || inputs.any(base, is_checked),
            "{OPTION} was given to the link, but none of its inputs was compiled with it, so \
             nothing would be checked: add {OPTION} to the compiler's flags too, and rebuild the \
             objects"
        );
        return Ok(true);
    }
    // ThreadSanitizer's own objects call the same hook.
    Ok(arguments.sanitizers().next().is_none() && inputs.any(base, is_checked))
}

/// These go first: the checker must precede the C library and libomp, and any allocator of the user's.
pub(super) fn link_flags() -> Vec<OsString> {
    super::always_needed(CHECKER_FILE)
}

/// A user's options, with [`OPTION`] replaced by what it stands for, and the checker if it `is_linked`.
pub fn expand(request: &Request, is_linked: bool) -> Result<Vec<OsString>> {
    let mut expanded = Vec::new();
    if is_linked {
        expanded.extend(never_unused(link_flags()));
    }
    expanded.extend(request.options.iter().filter(|option| *option != OPTION).cloned());
    if is_given(&request.options) {
        ensure!(
            request.arguments.sanitizers().next().is_none(),
            "{OPTION} cannot be combined with -fsanitize=, since both use the same passes of the \
             compiler: make a build for each"
        );
        // These follow the user's `-O2`, which would override them.
        let flags = match request.device {
            // The virtual GPU sees each access by itself, so its code only gets a mark from our ptxas.
            Device::VirtualGpu => {
                let for_host = EXACTNESS.map(Into::into).into_iter().chain([passes_in_disguise()?]);
                let for_host = for_host.flat_map(|flag| ["-Xarch_host".into(), flag]);
                pass_options().map(Into::into).chain(for_host).collect()
            }
            _ => instrumentation().map(Into::into).collect(),
        };
        expanded.extend(never_unused(flags));
    }
    Ok(expanded)
}

/// The options that make clang instrument all that it compiles.
pub(super) fn instrumentation() -> impl Iterator<Item = &'static str> {
    pass_options().chain(["-Xclang", PASSES]).chain(EXACTNESS)
}

fn pass_options() -> impl Iterator<Item = &'static str> {
    PASS_OPTIONS.into_iter().flat_map(|option| ["-Xclang", "-mllvm", "-Xclang", option])
}

/// An option that stands for [`PASSES`] and, unlike `-Xclang`, may follow `-Xarch_host`.
///
/// The driver hands the width of a tab to the compiler proper as a word of its own, where `@FILE` is
/// replaced by the words in that file. The first of them is the default width.
fn passes_in_disguise() -> Result<OsString> {
    Ok(super::joined("-ftabstop=@", &cache::file_with(&format!("8 {PASSES}\n"))?))
}

/// Whether an object, a shared library or a member of an archive imports [`START_HOOK`].
fn is_checked(content: &[u8]) -> bool {
    // Nearly every file fails this quick test.
    if memmem::find(content, START_HOOK.as_bytes()).is_none() {
        return false;
    }
    if let Ok(elf) = Elf::parse(content) {
        let tables = [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)];
        tables.iter().any(|(symbols, names)| {
            let mut imports =
                symbols.iter().filter(|it| it.st_shndx == 0 && it.st_bind() == STB_GLOBAL);
            imports.any(|symbol| names.get_at(symbol.st_name) == Some(START_HOOK))
        })
    } else if let Ok(archive) = Archive::parse(content) {
        // Members are taken by position, since several can have one name.
        let mut members = (0..archive.len()).filter_map(|index| archive.get_at(index));
        members.any(|it| {
            let rest = content.get(it.offset as usize..).unwrap_or_default();
            rest.get(..it.size()).is_some_and(is_checked)
        })
    } else {
        // An object for link-time optimisation is LLVM bitcode, which has its names as plain text.
        content.starts_with(b"BC\xc0\xde")
    }
}
