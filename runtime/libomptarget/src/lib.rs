//! The shared library that programs load in place of LLVM's libomptarget.
//!
//! This is the edge: `exports` holds the C entry points, `simrun-decode` turns the compiler's
//! structures into the core's values, and the rest ties the core to libomp, the environment and
//! stderr.

mod dynamic_loader;
mod environment;
mod exports;
mod findings;
mod fortran;
mod instance;
mod listener;
mod log;
mod ompt;
mod pace;
mod plugins;
mod report;
