//! See `simrun_fuzz::ptx`.

#![cfg_attr(fuzzing, no_main)]

simrun_fuzz::main!(ptx);
