//! The virtual device, driven through the plugin interface with images that clang builds.
#![allow(clippy::undocumented_unsafe_blocks)]

mod crashes;
mod images;
mod kernels;
mod lifetime;
mod loading;
mod memory;
mod rig;
mod starting;
