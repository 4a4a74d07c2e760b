//! Builds `tests/images` once, for all the tests and their child processes.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use goblin::elf::Elf;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/images");
    let mut texts: Vec<_> = fs::read_dir(&sources)
        .unwrap()
        .map(|file| fs::read(file.unwrap().path()).unwrap())
        .collect();
    texts.sort();
    let mut hasher = DefaultHasher::new();
    texts.hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("sim-{:x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("built").exists() {
        let build = Command::new("sh").arg(sources.join("build.sh")).current_dir(&folder).status();
        assert!(build.unwrap().success(), "the tests need clang-19, lld-19 and libomp-19-dev");
        File::create(folder.join("built")).unwrap();
    }
    folder
});

pub fn library(name: &str) -> String {
    FOLDER.join(format!("lib{name}.so")).to_str().unwrap().into()
}

/// The device image that a library carries.
pub fn image(name: &str) -> Vec<u8> {
    let bytes = fs::read(library(name)).unwrap();
    let elf = Elf::parse(&bytes).unwrap();
    let mut sections = elf.section_headers.iter();
    let section = sections.find(|it| &elf.shdr_strtab[it.sh_name] == ".llvm.offloading").unwrap();
    simrun_image::unwrap_image(&bytes[section.file_range().unwrap()]).unwrap().to_vec()
}

/// The name that clang gave to the kernel in a function.
pub fn kernel_name(image: &[u8], function: &str) -> String {
    let names = Elf::parse(image).unwrap().dynstrtab;
    let is_it = |name: &&str| {
        let mut parts = name.trim_start_matches(".offloading.entry.").splitn(7, '_');
        parts.nth(6).and_then(|rest| rest.rsplit_once("_l")).is_some_and(|it| it.0 == function)
    };
    let name = names.to_vec().unwrap().into_iter().find(is_it).expect(function);
    name.trim_start_matches(".offloading.entry.").into()
}
