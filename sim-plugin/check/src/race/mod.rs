//! Races: two footprints that touch the same bytes, one by writing, with nothing ordering them.
//!
//! A *footprint* is all that one construct touched, or that a host task did between two points of
//! synchronisation. Each is compared with the earlier ones that its clock does not cover, so the
//! outcome does not depend on which came first in this run.

mod history;
mod recorder;
mod run;
mod turn;
mod wording;

use std::sync::Arc;

pub use history::{Footprint, History, Race};
pub use recorder::Recorder;
pub use run::Run;
use simrun_events::findings::{SourcePlace, Variable};
pub use turn::Turn;
pub use wording::describe;

/// Who left a footprint.
#[derive(Clone)]
pub enum Actor {
    Host,
    /// A construct or a device memory routine.
    Construct {
        device: u32,
        site: Option<SourcePlace>,
        is_nowait: bool,
    },
}

/// What an access was for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Host,
    Kernel,
    /// A copy that comes with making or ending a mapping. The runtime orders those of one device.
    Mapping,
    /// A copy that the program asked for.
    Copy,
    /// The copy back at the end of a data region, which a kernel that started inside must precede.
    Closing,
}

#[derive(Clone)]
pub struct Touch {
    /// The device whose memory it is, or none for the host's.
    pub device: Option<u32>,
    pub run: Run,
    pub role: Role,
    pub variable: Option<Arc<Variable>>,
}
