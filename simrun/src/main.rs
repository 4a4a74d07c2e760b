//! The `simrun` executable.

fn main() -> std::process::ExitCode {
    simrun::main()
}
