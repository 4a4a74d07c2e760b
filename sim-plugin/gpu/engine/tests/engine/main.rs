//! The engine, given PTX directly.

mod arithmetic;
mod bench;
mod checks;
mod control;
mod faults;
mod generated;
mod happens_before;
mod library;
