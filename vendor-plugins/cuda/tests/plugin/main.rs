//! The CUDA plugin against the virtual GPU's driver, taken for NVIDIA's, with real images from clang 19.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all buffers outlive their queue's sync")]

mod devices;
mod failures;
mod launches;
mod memory;
mod modules;
mod programs;
mod rig;
