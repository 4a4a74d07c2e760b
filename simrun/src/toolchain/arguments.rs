//! The little that simrun needs to know about a user's compiler arguments.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Fortran, Language};

/// Options that stop clang before a full link.
const NO_LINK: &[&str] = &["-c", "-S", "-E", "-M", "-MM", "-r", "-fsyntax-only", "--precompile"];

/// Common options whose value is the next word, which is then neither an option nor an input.
const TAKES_VALUE: &[&str] = &[
    "-D",
    "-I",
    "-J",
    "-L",
    "-MF",
    "-MQ",
    "-MT",
    "-U",
    "-Xclang",
    "-Xlinker",
    "-Xoffload-linker",
    "-Xpreprocessor",
    "-idirafter",
    "-imacros",
    "-include",
    "-iquote",
    "-isystem",
    "-l",
    "-mllvm",
    "-module-dir",
    "-o",
    "-soname",
    "-target",
    "-x",
    "-z",
];

const HEADER_ENDINGS: &[&str] = &[".h", ".hh", ".hpp", ".hxx"];

/// Options that say how much debug information to write. Others that start with `-g`, such as
/// `-gz` and `-gcolumn-info`, only say how to write it.
const DEBUG_LEVELS: &[&str] = &[
    "--debug",
    "-g",
    "-gdbx",
    "-gdwarf",
    "-gfull",
    "-ggdb",
    "-gline-directives-only",
    "-gline-tables-only",
    "-glldb",
    "-gmlt",
    "-gmodules",
    "-gsce",
    "-gused",
];

/// Where the linker finds a library that no `-L` leads to.
const SYSTEM_FOLDERS: [&str; 5] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib64", "/usr/local/lib"];

/// Options that choose devices, by their triples or their architectures.
const TARGET_OPTIONS: [&str; 3] = ["-fopenmp-targets=", "--offload-targets=", "--offload-arch"];

/// Response files can name others. This many levels are read, so that a cycle ends.
const MAX_NESTING: usize = 8;

/// The words of a command line, with those of its response files.
pub struct Arguments(Vec<String>);

/// What a command line gives the compiler and the linker to read.
#[derive(Default)]
pub struct Inputs {
    /// Whether it has C, C++ or Fortran to compile.
    pub has_sources: bool,
    /// The other files, such as objects and archives.
    pub files: Vec<PathBuf>,
    /// What follows each `-l`.
    pub libraries: Vec<String>,
    /// What follows each `-L`.
    pub folders: Vec<PathBuf>,
}

impl Arguments {
    /// `base` is the folder that the compiler runs in.
    pub fn read(args: &[OsString], base: &Path) -> Self {
        let words = args.iter().flat_map(|arg| expand(arg, base));
        Self(words.map(|word| word.to_string_lossy().into_owned()).collect())
    }

    /// Each word, with the next one if that is its value.
    fn options(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        options(self.0.iter().map(String::as_str))
    }

    /// Whether the user has said how much debug information to write, even if that is none.
    pub fn chooses_debug_level(&self) -> bool {
        self.options().any(|(word, _)| {
            // A level or a version may follow, as in `-g0`, `-gdwarf-4` and `--debug=3`.
            let name = word.trim_end_matches(|it: char| it.is_ascii_digit());
            DEBUG_LEVELS.contains(&name.trim_end_matches(['-', '=']))
                && !["-gdwarf32", "-gdwarf64"].contains(&word)
        })
    }

    /// The level of optimisation that holds, such as `-O2`, if the user has given any.
    pub fn optimisation(&self) -> Option<&str> {
        self.options().map(|(word, _)| word).filter(|word| word.starts_with("-O")).last()
    }

    /// The sanitizers that the user asks clang for.
    pub fn sanitizers(&self) -> impl Iterator<Item = &str> {
        let lists = self.options().filter_map(|(word, _)| word.strip_prefix("-fsanitize="));
        lists.flat_map(|list| list.split(','))
    }

    /// What follows each `-I`.
    pub fn include_folders(&self) -> impl Iterator<Item = &str> {
        self.options()
            .filter_map(|(word, value)| word.strip_prefix("-I").map(|it| value.unwrap_or(it)))
    }

    /// The inputs, with those that are handed to the linker by `-Wl,` and `-Xlinker`.
    pub fn inputs(&self) -> Inputs {
        let (mut inputs, mut for_linker, mut language) = (Inputs::default(), Vec::new(), "none");
        for (word, value) in self.options() {
            if let Some(list) = word.strip_prefix("-Wl,") {
                for_linker.extend(list.split(','));
            } else if word == "-Xlinker" {
                for_linker.extend(value);
            } else if let Some(joined) = word.strip_prefix("-x") {
                language = value.unwrap_or(joined);
            } else if (word == "-" || !word.starts_with('-')) && is_source(word, language) {
                inputs.has_sources = true;
            } else {
                inputs.add(word, value);
            }
        }
        options(for_linker.into_iter()).for_each(|(word, value)| inputs.add(word, value));
        inputs
    }

    /// Whether the user has said which devices to compile for, or that there is to be no OpenMP.
    pub fn chooses_targets(&self) -> bool {
        TARGET_OPTIONS.iter().any(|option| self.has(option)) || self.disables_openmp()
    }

    /// Whether the user builds without OpenMP.
    pub fn disables_openmp(&self) -> bool {
        self.has_exactly("-fno-openmp")
    }

    /// Whether NVIDIA's GPUs are among the devices that the user has chosen.
    pub fn chooses_nvidia(&self) -> bool {
        self.chooses("nvptx") || self.chooses("sm_")
    }

    /// Whether the host's own processor is among them, as it is for the CPU device.
    pub fn chooses_host_as_device(&self) -> bool {
        self.chooses("x86_64")
    }

    fn chooses(&self, part_of_name: &str) -> bool {
        let is_choice = |word: &&String| TARGET_OPTIONS.iter().any(|it| word.starts_with(it));
        self.0.iter().filter(is_choice).any(|word| word.contains(part_of_name))
            && !self.disables_openmp()
    }

    /// Whether the user has named a GPU's architecture, and not only its vendor.
    pub fn chooses_architecture(&self) -> bool {
        self.has("--offload-arch") || self.has("-march=sm_")
    }

    /// Whether a word starts with `option`.
    pub fn has(&self, option: &str) -> bool {
        self.0.iter().any(|word| word.starts_with(option))
    }

    /// Whether a word is `option`.
    pub fn has_exactly(&self, option: &str) -> bool {
        self.0.iter().any(|word| word == option)
    }

    /// Whether clang will link. Libraries added to `-v` or to a lone header would make it try.
    pub fn links(&self) -> bool {
        let mut has_input = false;
        for (word, value) in self.options() {
            let language = word.strip_prefix("-x").map(|joined| value.unwrap_or(joined));
            if NO_LINK.contains(&word) || language.is_some_and(|name| name.ends_with("-header")) {
                return false;
            }
            let is_header = HEADER_ENDINGS.iter().any(|ending| word.ends_with(ending));
            has_input |=
                word == "-" || word.starts_with("-l") || !word.starts_with('-') && !is_header;
        }
        has_input
    }
}

impl Inputs {
    /// Whether the content of any file or library is as `holds` asks. `base` is the folder that the
    /// linker runs in.
    pub fn any(&self, base: &Path, holds: fn(&[u8]) -> bool) -> bool {
        let inherited = env::var_os("LIBRARY_PATH").unwrap_or_default();
        let folders: Vec<_> = (self.folders.iter().cloned())
            .chain(env::split_paths(&inherited).filter(|_| !inherited.is_empty()))
            .chain(SYSTEM_FOLDERS.map(PathBuf::from))
            .map(|folder| base.join(folder))
            .collect();
        let libraries = self.libraries.iter().flat_map(|name| library_files(name, &folders));
        let mut files = self.files.iter().map(|file| base.join(file)).chain(libraries);
        files.any(|file| holds_for_file(&file, holds))
    }

    fn add(&mut self, word: &str, value: Option<&str>) {
        if let Some(joined) = word.strip_prefix("-l") {
            self.libraries.push(value.unwrap_or(joined).into());
        } else if let Some(joined) = word.strip_prefix("-L") {
            self.folders.push(value.unwrap_or(joined).into());
        } else if !word.starts_with('-') {
            self.files.push(word.into());
        }
    }
}

/// The words that an argument stands for, which are those in the file if it is `@FILE`.
pub fn expand(arg: &OsStr, base: &Path) -> Vec<OsString> {
    let read = |word: &OsStr| {
        let file = base.join(OsStr::from_bytes(word.as_bytes().strip_prefix(b"@")?));
        // Reading a pipe would take its words away from clang.
        let words = shlex::bytes::split(&file.is_file().then(|| fs::read(file).ok())??)?;
        Some(words.into_iter().map(OsString::from_vec).collect())
    };
    let expand_one = |word: OsString| read(&word).unwrap_or_else(|| vec![word]);
    (0..MAX_NESTING)
        .fold(vec![arg.into()], |words, _| words.into_iter().flat_map(expand_one).collect())
}

/// Whether the word after an option is its value.
pub fn takes_value(option: &str) -> bool {
    TAKES_VALUE.contains(&option)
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

fn holds_for_file(path: &Path, holds: fn(&[u8]) -> bool) -> bool {
    // Reading a pipe would take its content away from the linker, which reports any other error.
    let read = |path: &Path| path.is_file().then(|| fs::read(path).ok())?;
    let Some(content) = read(path) else { return false };
    if !content.starts_with(b"!<thin>\n") {
        return holds(&content);
    }
    // goblin does not read thin archives. They hold only their members' paths, each on a line.
    let members = content.split(|byte| *byte == b'\n').filter_map(|line| line.strip_suffix(b"/"));
    let folder = path.parent().unwrap_or(path);
    members.filter_map(|it| read(&folder.join(OsStr::from_bytes(it)))).any(|it| holds(&it))
}

fn options<'a>(
    mut words: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
    std::iter::from_fn(move || {
        let word = words.next()?;
        Some((word, if takes_value(word) { words.next() } else { None }))
    })
}

/// Whether a file is compiled as C, C++ or Fortran, given the `-x` before it.
fn is_source(file: &str, language: &str) -> bool {
    match language {
        "none" => {
            let path = Path::new(file);
            Language::of(path).is_some()
                || Fortran::is_source(path)
                || file.ends_with(".i")
                || file.ends_with(".ii")
        }
        _ => language.starts_with(['c', 'f']),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Arguments {
        Arguments::read(
            &line.split_whitespace().map(Into::into).collect::<Vec<_>>(),
            Path::new("."),
        )
    }

    #[test]
    fn only_a_line_with_inputs_and_no_early_stop_links() {
        for line in ["a.c", "-shared a.o -o l.so", "-x c -", "-Xlinker -E a.o", "-MD a.c", "-lapp"]
        {
            assert!(read(line).links(), "{line}");
        }
        for line in ["", "-v", "-v -I x", "-c a.c", "a.c -E", "a.h -o a.pch", "-x c++-header a"] {
            assert!(!read(line).links(), "{line}");
        }
    }

    #[test]
    fn only_a_level_of_debug_information_is_a_choice() {
        for line in ["-g", "-g0", "-g3", "-ggdb0", "-gdwarf-4", "-gmlt", "--debug", "--debug=2"] {
            assert!(read(line).chooses_debug_level(), "{line}");
        }
        for line in ["-gz", "-gno-column-info", "-gcc-toolchain", "-gdwarf64", "-Xlinker -g"] {
            assert!(!read(line).chooses_debug_level(), "{line}");
        }
    }

    #[test]
    fn a_choice_of_targets_is_noticed() {
        for line in ["--offload-arch=sm_90", "-fopenmp-targets=amdgcn-amd-amdhsa", "-fno-openmp"] {
            assert!(read(line).chooses_targets(), "{line}");
        }
        assert!(!read("-fopenmp -fopenmp-version=52 -fno-openmp-extensions").chooses_targets());
    }
}
