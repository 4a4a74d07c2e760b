//! Links the library as a replacement for NVIDIA's.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Once it is loaded, a program that opens the driver by name must get this one.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    // It has an exit handler, a signal handler and threads.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
