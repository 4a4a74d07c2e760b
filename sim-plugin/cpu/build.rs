//! Keeps the library mapped after `dlclose`: its threads, signal handlers and exit handler outlive that.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
