//! The driver through its C interface. Whole programs run on it in `simrun/tests/cli/virtual_gpu.rs`.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each call passes what cuda.h asks for")]

mod header;
mod rig;
mod rules;
mod streams;
