//! What `--check` adds to a compiler's command line, and whether a link has code that needs it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use goblin::archive::Archive;
use goblin::elf::Elf;
use goblin::elf::sym::STB_GLOBAL;
use memchr::memmem;
use simrun_events::checker::CHECKER_FILE;

use super::arguments::{Arguments, Inputs};
use super::never_unused;

/// The option, which is simrun's own among the compiler's.
const OPTION: &str = "--check";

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

/// Where the linker finds a library that no `-L` leads to.
const SYSTEM_FOLDERS: [&str; 5] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib64", "/usr/local/lib"];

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
            inputs.has_sources || has_checked_file(&inputs, base),
            "{OPTION} was given to the link, but none of its inputs was compiled with it, so \
             nothing would be checked: add {OPTION} to the compiler's flags too, and rebuild the \
             objects"
        );
        return Ok(true);
    }
    // ThreadSanitizer's own objects call the same hook.
    Ok(!arguments.sanitizes() && has_checked_file(&inputs, base))
}

/// These go first: the checker must precede the C library and libomp, and any allocator of the user's.
pub(super) fn link_flags() -> Vec<OsString> {
    super::always_needed(CHECKER_FILE)
}

/// A user's options, with [`OPTION`] replaced by what it stands for, and the checker if it `is_linked`.
pub fn expand(options: &[OsString], is_linked: bool) -> Vec<OsString> {
    let mut expanded = Vec::new();
    if is_linked {
        expanded.extend(never_unused(link_flags()));
    }
    expanded.extend(options.iter().filter(|option| *option != OPTION).cloned());
    if is_given(options) {
        // These follow the user's `-O2`, which would override them.
        let passes = PASS_OPTIONS.into_iter().flat_map(|option| ["-mllvm", option]).chain([PASSES]);
        let last = passes.flat_map(|word| ["-Xclang", word]).chain(EXACTNESS);
        expanded.extend(never_unused(last.map(Into::into).collect()));
    }
    expanded
}

fn has_checked_file(inputs: &Inputs, base: &Path) -> bool {
    let inherited = env::var_os("LIBRARY_PATH").unwrap_or_default();
    let folders: Vec<_> = (inputs.folders.iter().cloned())
        .chain(env::split_paths(&inherited).filter(|_| !inherited.is_empty()))
        .chain(SYSTEM_FOLDERS.map(PathBuf::from))
        .map(|folder| base.join(folder))
        .collect();
    let libraries = inputs.libraries.iter().flat_map(|name| library_files(name, &folders));
    let mut files = inputs.files.iter().map(|file| base.join(file)).chain(libraries);
    files.any(|file| is_checked_file(&file))
}

/// The shared and the static library for `-lNAME`, from the first folder that has either.
fn library_files(name: &str, folders: &[PathBuf]) -> Vec<PathBuf> {
    let names = match name.strip_prefix(':') {
        Some(exact) => vec![exact.to_owned()],
        None => vec![format!("lib{name}.so"), format!("lib{name}.a")],
    };
    let in_folder = |folder: &PathBuf| -> Vec<_> {
        names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()).collect()
    };
    folders.iter().map(in_folder).find(|files| !files.is_empty()).unwrap_or_default()
}

fn is_checked_file(path: &Path) -> bool {
    // Reading a pipe would take its content away from the linker, which reports any other error.
    let read = |path: &Path| path.is_file().then(|| fs::read(path).ok())?;
    let Some(content) = read(path) else { return false };
    if !content.starts_with(b"!<thin>\n") {
        return is_checked(&content);
    }
    // goblin does not read thin archives. They hold only their members' paths, each on a line.
    let members = content.split(|byte| *byte == b'\n').filter_map(|line| line.strip_suffix(b"/"));
    let folder = path.parent().unwrap_or(path);
    members.filter_map(|it| read(&folder.join(OsStr::from_bytes(it)))).any(|it| is_checked(&it))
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
