//! The contract, as one function for each promise.

use crate::subject::Subject;

/// A promise's name, and its test.
pub type Case = (&'static str, fn(&Subject));

/// Lists the cases of a module. One that is left out is reported as dead code.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[super::Case] = &[$((stringify!($name), $name)),*];
    };
}

mod batches;
mod copies;
mod interop;
mod kernels;
mod memory;
mod modules;
mod plugin;
mod threads;

pub const ALL: &[&[Case]] = &[
    plugin::CASES,
    modules::CASES,
    memory::CASES,
    copies::CASES,
    batches::CASES,
    kernels::CASES,
    threads::CASES,
    interop::CASES,
];
