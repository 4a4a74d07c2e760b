//! Links all three plugins into one program, so that the fuzzer sees their branches.

fn main() {
    // Each exports its C table under the same name. The targets use the traits instead.
    println!("cargo::rustc-link-arg=-Wl,--allow-multiple-definition");
    // The virtual GPU's driver is a shared library, and is instrumented like everything else.
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=__san*");
}
