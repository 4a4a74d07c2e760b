//! Runs PTX on the CPU, a warp at a time. `docs/virtual-gpu.md` says what it models.
//!
//! A [`Memory`] is the address space that a process's virtual GPUs share. A [`Program`] is a set of
//! linked modules on one [`Gpu`], and [`Gpu::run`] runs one of its kernels. There is no global state.
//!
//! A function is translated when it is first called (`code`). Each of its instructions becomes a few
//! closures, called steps, which work on all 32 lanes of a warp under a mask (`instructions`,
//! `lanes`). A warp is therefore plain data. `warp` decides which of its lanes go next, `block` which
//! warp, and `grid` which block, on which core. `deadlock` and `check` watch them.

mod access;
mod block;
mod check;
mod code;
mod deadlock;
mod fault;
mod grid;
mod instructions;
mod lanes;
mod library;
mod memory;
mod program;
mod warp;

pub use check::{GlobalAccess, Observer, Party, Race, Violation};
pub use deadlock::TIMER_THREAD;
pub use fault::{AccessKind, Cause, Deadlock, Fault, SourceFrame, ThreadId};
pub use grid::{Gpu, Launch, Outcome, Print, Settings};
pub use memory::{Extent, Memory, Place, Usage, View};
pub use program::{Kernel, LoadError, Program};
