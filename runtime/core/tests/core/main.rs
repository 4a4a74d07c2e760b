//! The core's promises, shown on a fake device that can fail or block at any call.

mod devices;
mod failures;
mod loading;
mod prefetch;
mod routines;
mod threads;
