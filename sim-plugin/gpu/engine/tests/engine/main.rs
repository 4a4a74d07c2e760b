//! The engine, given PTX directly.

mod arithmetic;
mod bench;
mod control;
mod faults;
mod generated;
mod library;
