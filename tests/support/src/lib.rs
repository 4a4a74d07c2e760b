//! Builds what the plugins' tests need. Compilers run once for each source text and command line.

pub mod cuda;
pub mod fake;
pub mod hsa;
pub mod model;

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The folder of built files, beside the running test.
pub fn cache() -> PathBuf {
    let folder = std::env::current_exe().expect("the test has a path").with_file_name("compiled");
    fs::create_dir_all(&folder).expect("the build folder is writable");
    folder
}

/// Compiles a source text, as C unless the flags say otherwise, and returns the product's path.
///
/// One text always has one file, so that its kernels have the same names for every target.
pub fn build(compiler: &str, flags: &str, source: &str) -> PathBuf {
    let input = once(source, "c", |path| fs::write(path, source).expect("the cache is writable"));
    once((compiler, flags, source), "out", |path| {
        run(Command::new(compiler).args(flags.split_whitespace()).arg(&input).arg("-o").arg(path));
    })
}

/// The folder of `libomptarget.so`, the plugins and the device process, freshly built.
///
/// Cargo cannot give a test another package's executable. The build folder and the packages here
/// are those of `simrun`'s build script, which has usually done the work already.
pub fn runtime_folder() -> &'static Path {
    const TARGET: &str = "x86_64-unknown-linux-gnu";
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let builds = cache().join("../../../debug/embedded");
        let packages = ["gpu-driver", "libomptarget", "plugin-cuda", "plugin-hsa", "plugin-sim"];
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--locked", "--target", TARGET]);
        cargo.args(packages.map(|package| format!("--package=simrun-{package}")));
        run(cargo.env("CARGO_TARGET_DIR", &builds).env("CARGO_BUILD_BUILD_DIR", &builds));
        builds.join(TARGET).join("debug")
    });
    &FOLDER
}

/// The first device image in a program.
pub fn device_image(program: PathBuf) -> Vec<u8> {
    let file = fs::read(program).expect("the compiler wrote it");
    simrun_image::first_image_in(&file).expect("the program has a device image").to_vec()
}

/// The file for a key, which the first thread or process to ask makes while the others wait.
fn once(key: impl Hash, extension: &str, make: impl FnOnce(&PathBuf)) -> PathBuf {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
    let path = cache().join(format!("{hash:016x}.{extension}"));
    let lock = File::create(path.with_extension("lock")).expect("the cache is writable");
    lock.lock().expect("the cache can be locked");
    if !path.exists() {
        let unfinished = path.with_extension("part");
        make(&unfinished);
        fs::rename(unfinished, &path).expect("the cache is writable");
    }
    path
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A program of the hardware bundle, with the header that it includes written out.
pub fn with_check_header(source: &str) -> String {
    source.replace(
        "#include \"../../tests/programs/check.h\"",
        include_str!("../../programs/check.h"),
    )
}
