//! Keeps the library mapped after `dlclose`: its threads, signal handlers and exit handler outlive that.
//! Also lets AddressSanitizer find its options in `simrun-device`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol=__asan_default_options");
}
