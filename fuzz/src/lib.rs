//! The fuzz targets as plain functions, so that tests run them on stable Rust too.
//!
//! Each module has `run`, which panics if an input breaks a promise, and `seeds`.

mod budget;
pub mod map_arguments;
pub mod ptx;
pub mod register_image;
pub mod scenario;

pub use budget::in_proportion;

/// Makes a target's program. Outside `cargo fuzz`, it writes the seeds to the folder given.
#[macro_export]
macro_rules! main {
    ($target:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$target::run(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            $crate::write_seeds($crate::$target::seeds())
        }
    };
}

/// Writes seeds to the folder that the program's argument names.
pub fn write_seeds(seeds: Vec<Vec<u8>>) -> std::io::Result<()> {
    let folder = std::env::args_os().nth(1).map(std::path::PathBuf::from);
    let folder = folder.ok_or_else(|| std::io::Error::other("name a folder for the seeds"))?;
    std::fs::create_dir_all(&folder)?;
    let write = |(index, seed)| std::fs::write(folder.join(format!("seed-{index}")), seed);
    seeds.iter().enumerate().try_for_each(write)
}
