//! OpenMP offloading over any [`Plugin`](simrun_plugin_api::Plugin).
//!
//! [`Runtime`] is the way in. This crate has no globals, knows neither libomp nor the compiler's C
//! structures, and prints nothing: it returns [`Error`]s and sends [`Event`]s to a [`Listener`].

mod construct;
mod devices;
mod directives;
mod error;
mod event;
mod launch;
mod library;
mod loader;
mod mapping;
mod rect;
mod registry;
mod routines;
mod runtime;
mod source;
mod stream;
mod strided;
mod sync;
mod work;

pub use construct::{Construct, Directive, ItemKind, MapFlags, MapItem};
pub use devices::PluginSlot;
pub use directives::Ran;
pub use error::{Cause, Error, Operation, Result};
pub use event::{Event, Listener, MappingView, Milestone};
pub use library::{Library, Symbol, SymbolKind};
pub use rect::{Rect, RectSide};
pub use routines::{Location, RoutineError, RoutineResult};
pub use runtime::{Policy, Runtime, Settings, WithLock};
pub use source::{Site, VariableName};
pub use strided::{Section, Selection};
pub use work::Work;
