//! `SIMRUN_TARGET`, which replaces the offload flags that a project has for a real compiler and GPU.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};

use super::{arguments, gpu};
use crate::text;

/// The variable, whose value is `cpu` or `gpu`.
pub const VARIABLE: &str = "SIMRUN_TARGET";

// In these lists, `*` at the end stands for any text. A space separates an option from its value.

/// The options with which each vendor's compilers turn offloading on, and choose and tune a device.
const OFFLOAD_FLAGS: &[&str] = &[
    // clang and flang, and the compilers of AMD, Intel and Cray that are built on them
    "-fopenmp-targets=*",
    "--offload-targets=*",
    "--offload-arch=*",
    "--offload-arch *",
    "--no-offload-arch=*",
    "--cuda-gpu-arch=*",
    "--amdgpu-target=*",
    "-march=sm_*",
    "-march=gfx*",
    "-fopenmp-target-*",
    "-fno-openmp-target-*",
    "-fopenmp-cuda-*",
    "-fopenmp-gpu-*",
    "-Xopenmp-target* *",
    "-Xoffload-linker-* *",
    "-Xoffload-compiler-* *",
    "-Xcuda-* *",
    "-Xarch_nvptx* *",
    "-Xarch_sm_* *",
    "-Xarch_amdgcn* *",
    "-Xarch_gfx* *",
    // GCC
    "-foffload=*",
    "-foffload-options=*",
    "-foffload-abi=*",
    // NVIDIA
    "-mp",
    "-mp=*",
    "-gpu=*",
    "-ta=*",
    "-target=gpu*",
    "-target=multicore*",
    "-Minfo*",
    // Intel
    "-fiopenmp*",
    "-qopenmp*",
    "-qnextgen",
    "-fopenmp-device-*",
    "-Xs *",
    // Cray, besides `CRAY_SETTINGS`
    "-target-accel=*",
    // IBM
    "-qsmp*",
    "-qoffload",
    "-qtgtarch=*",
];

/// Options that come with those, and that do not change what a program means. They name libraries and
/// toolkits, tune code, or ask for reports.
const COMPANIONS: &[&str] = &[
    "-fopenmp=*",
    "-fopenmp-assume-*",
    "-fopenmp-max-parallel-link-jobs=*",
    "-foffload-lto*",
    "-fno-offload-lto",
    "-fgpu-*",
    "-fno-gpu-*",
    "-ftarget-*",
    "-famd-opt",
    "--cuda-path*",
    "--ptxas-path=*",
    "--rocm-*",
    "--libomptarget-*",
    "--no-offloadlib",
    "-nogpulib",
    "-nocudalib",
    "-gpulibc",
    "-lomptarget.devicertl",
    "-mcode-object-version=*",
    "-mcumode",
    "-munsafe-fp-atomics",
    "-mno-unsafe-fp-atomics",
    "-mwavefrontsize*",
    "-mllvm -amdgpu-*",
    "-mllvm --amdgpu-*",
    "-mllvm -nvptx-*",
    "-mllvm -vpo-*",
    "-Minform=*",
    "-Mneginfo*",
    "-noacc",
    "-fast",
    "-tp=*",
    "-tp *",
    "-qopt-*",
    "-xHost",
    "-xHOST",
    "-xhost",
    "-xCORE-*",
];

/// What Cray's `-h` may have in its list, which is in the same word or the next.
const CRAY_SETTINGS: &[&str] =
    &["omp", "noacc", "accel=*", "acc_model=*", "list=*", "msgs", "negmsgs"];

/// With these in the list of NVIDIA's `-gpu=`, kernels can use any host memory.
const UNIFIED_MEMORY: &[&str] = &["unified", "mem:unified*"];

/// With these, they can use the host's heap, but not its stacks or its static variables.
const MANAGED_MEMORY: &[&str] = &["managed*", "mem:managed*"];

/// A compiler's arguments for the virtual device that [`VARIABLE`] names, or `None` if it is not set.
pub fn replace_flags(args: &[OsString]) -> Result<Option<Vec<OsString>>> {
    let value = env::var_os(VARIABLE).unwrap_or_default();
    let own_flag = match value.to_str() {
        Some("") => return Ok(None),
        Some("cpu") => None,
        Some("gpu") => Some(gpu::OPTION),
        _ => bail!("{VARIABLE} must be `cpu` or `gpu`, not `{}`", value.display()),
    };
    let sorted = Sorted::of(args);
    let mut memory = sorted.offload_flags.iter().filter_map(|flag| flag.strip_prefix("-gpu="));
    let asks_for = |kinds| move |list: &str| list.split(',').any(|it| is_among(it, kinds));
    let is_unified = memory.clone().any(asks_for(UNIFIED_MEMORY));
    if !is_unified && memory.any(asks_for(MANAGED_MEMORY)) {
        text::warn(
            "the virtual devices have no managed memory, so data that is not mapped gives findings\n  \
             note: add -fopenmp-force-usm to let kernels use all of the host's memory",
        );
    }
    let added = own_flag.into_iter().chain(is_unified.then_some("-fopenmp-force-usm"));
    Ok(Some(added.map(Into::into).chain(sorted.kept).collect()))
}

/// What to tell the user if a build with these arguments fails, if they have a project's offload flags.
pub fn hint(args: &[OsString]) -> Option<String> {
    let mut flags = Sorted::of(args).offload_flags;
    // This is how the CPU device itself is chosen.
    flags.retain(|flag| !flag.contains("=x86_64"));
    (!flags.is_empty()).then(|| {
        format!(
            "this build has offload flags of its own ({}): set {VARIABLE}=cpu or {VARIABLE}=gpu to \
             replace them with those for a virtual device",
            flags.join(" ")
        )
    })
}

/// A command line, taken apart.
#[derive(Default)]
struct Sorted {
    /// The arguments without the offload flags and their companions.
    kept: Vec<OsString>,
    /// Each offload flag, with its value after a space.
    offload_flags: Vec<String>,
}

impl Sorted {
    fn of(args: &[OsString]) -> Self {
        let files: Vec<_> = args.iter().map(|arg| arguments::expand(arg, Path::new("."))).collect();
        let mut sorted = Self::default();
        let mut verdicts = sorted.judge(&files.concat()).into_iter();
        for (arg, words) in args.iter().zip(files) {
            let count = words.len();
            let kept: Vec<_> =
                words.into_iter().filter(|_| verdicts.next() != Some(false)).collect();
            // A response file that loses nothing stays one, since it may be too long for a command line.
            sorted.kept.extend(if kept.len() == count { vec![arg.clone()] } else { kept });
        }
        sorted
    }

    /// Whether each word is kept, up to any `--`. This collects the offload flags.
    fn judge(&mut self, words: &[OsString]) -> Vec<bool> {
        let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        let mut verdicts = Vec::new();
        while let Some(word) = words.get(verdicts.len()).filter(|word| *word != "--") {
            let next = words.get(verdicts.len() + 1).map(|next| &**next);
            let (offload, companion) =
                (offload_words(word, next), words_of(word, next, COMPANIONS));
            if let Some(count) = offload {
                self.offload_flags.push(words[verdicts.len()..][..count].join(" "));
            }
            match offload.or(companion) {
                Some(count) => verdicts.extend(vec![false; count]),
                None => verdicts.extend(vec![true; 1 + usize::from(arguments::takes_value(word))]),
            }
        }
        verdicts
    }
}

/// The number of words in the offload flag that starts with `word`, if one does.
fn offload_words(word: &str, next: Option<&str>) -> Option<usize> {
    let are_settings = |list: &str| list.split(',').all(|it| is_among(it, CRAY_SETTINGS));
    match word {
        "-h" => next.filter(|list| are_settings(list)).map(|_| 2),
        // This passes any option on to the device's compiler.
        "-Xarch_device" => {
            offload_words(next?, None).or(words_of(next?, None, COMPANIONS)).map(|_| 2)
        }
        _ if word.strip_prefix("-h").is_some_and(are_settings) => Some(1),
        _ => words_of(word, next, OFFLOAD_FLAGS),
    }
}

/// The number of words in the option that starts with `word`, if it is among `patterns`.
fn words_of(word: &str, next: Option<&str>, patterns: &[&str]) -> Option<usize> {
    patterns.iter().find_map(|pattern| match pattern.split_once(' ') {
        Some((option, value)) => {
            (is_among(word, &[option]) && is_among(next?, &[value])).then_some(2)
        }
        None => is_among(word, &[pattern]).then_some(1),
    })
}

fn is_among(word: &str, patterns: &[&str]) -> bool {
    patterns
        .iter()
        .any(|it| it.strip_suffix('*').map_or(word == *it, |start| word.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        shlex::split(line).unwrap().into_iter().map(Into::into).collect()
    }

    #[test]
    fn each_vendors_flags_go_with_their_values() {
        for flags in [
            "-fopenmp=libomp -fopenmp-targets=nvptx64 -Xopenmp-target=nvptx64 -march=sm_60 --cuda-path=/c",
            "--offload-arch=gfx90a:xnack+ -fopenmp-target-fast -mllvm -amdgpu-early-inline-all=true",
            "--offload-arch= -Xarch_device -munsafe-fp-atomics -Xcuda-ptxas -v",
            "-foffload=nvptx-none '-foffload-options=-lm -misa=sm_80'",
            "-mp=gpu -gpu=cc80,lineinfo -Minfo=mp,accel -tp zen3 -mp",
            "-qopenmp -fiopenmp -fopenmp-targets=spir64_gen -Xopenmp-target-backend '-device pvc' -xHost",
            "-h omp -homp,noacc -h acc_model=auto_async_none -target-accel=amd_gfx90a",
        ] {
            let args = words(&format!("-O2 {flags} a.c"));
            assert_eq!(Sorted::of(&args).kept, words("-O2 a.c"), "{flags}");
            assert!(hint(&args).is_some(), "{flags}");
        }
    }

    #[test]
    fn other_options_and_values_that_look_like_offload_flags_stay() {
        let args = words(
            "-fopenmp -fopenmp-version=52 -fopenmp-force-usm -march=native -mpopcnt -MD -MP -help \
             -acc -h acc -o -mp -Xlinker -h -Xarch_device -O1 -mllvm -inline-threshold=9 -- -mp",
        );
        assert_eq!((Sorted::of(&args).kept, hint(&args)), (args.clone(), None));
        assert_eq!(hint(&words("-fopenmp=libomp -fopenmp-targets=x86_64-pc-linux-gnu")), None);
    }
}
