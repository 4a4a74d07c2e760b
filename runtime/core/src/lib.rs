//! OpenMP offloading over any [`Plugin`](simrun_plugin_api::Plugin).
//!
//! [`Runtime`] is the way in. This crate has no globals, knows neither libomp nor the compiler's C
//! structures, and prints nothing: it returns [`Error`]s and sends [`Event`]s to a [`Listener`].

mod construct;
mod devices;
mod directives;
mod error;
mod listener;
mod loader;
mod mapping;
mod rect;
mod registry;
mod routines;
mod runtime;
mod stream;
mod strided;

pub use construct::{Construct, ItemKind, MapFlags, MapItem};
pub use devices::PluginSlot;
pub use directives::Ran;
pub use error::{Cause, Error, Operation, Result};
pub use listener::{Detail, Listener, Milestone};
pub use rect::{Rect, RectSide};
pub use registry::{Library, Symbol, SymbolKind};
pub use routines::{Location, RoutineError, RoutineResult};
pub use runtime::{Policy, Runtime, Settings, WithLock};
pub use simrun_events::{
    DeviceEvent, Directive, Event, Mapping as MappingView, Site, VariableName, Work,
};
pub use strided::{Section, Selection};
