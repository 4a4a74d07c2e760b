//! Failures, with all that the user needs to find their cause.

use std::fmt;

use simrun_plugin_api::{self as plugin, DeviceAddr, ErrorKind, HostAddr};

use crate::{MapItem, Site, VariableName};

/// The result of anything that the runtime does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A device operation, as a message names it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Operation {
    #[error("initialisation")]
    Start,
    #[error("loading the image of {0}")]
    Load(String),
    #[error("unloading the image of {0}")]
    Unload(String),
    #[error("allocating {0} bytes")]
    Allocate(usize),
    #[error("freeing memory")]
    Free,
    #[error("copying {0} bytes to the device")]
    ToDevice(usize),
    #[error("copying {0} bytes from the device")]
    FromDevice(usize),
    #[error("copying {0} bytes between device buffers")]
    DeviceToDevice(usize),
    #[error("filling {0} bytes")]
    Fill(usize),
    #[error("kernel {0}")]
    Kernel(String),
    #[error("waiting for queued work")]
    Sync,
    #[error("pinning or unpinning host memory")]
    Pin,
    #[error("work on the stream of an interop object")]
    Interop,
}

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Cause {
    #[error("no device can run this program")]
    NoDevices,
    #[error("there is no device {number}: the device count is {count}")]
    NoSuchDevice { number: i64, count: usize },
    #[error("{operation} failed: {}", reason(.error))]
    Device { operation: Operation, error: plugin::Error },
    #[error("out of memory: asked for {asked} bytes, with {in_use} of {capacity} bytes in use")]
    OutOfMemory { asked: usize, in_use: usize, capacity: u64, is_injected: bool },
    #[error("it has failed, and the host has taken its place")]
    Retired,
    #[error("it belongs to the parent of this forked process")]
    Forked,
    #[error("{origin} has no image for this device ({architecture}), only: {images}")]
    NoImage { origin: String, architecture: String, images: String },
    #[error("this target region belongs to no registered image")]
    UnknownRegion,
    #[error("the `present` modifier needs data that is not mapped")]
    NotPresent,
    #[error("this data overlaps an existing mapping without lying inside it")]
    PartlyMapped,
    #[error("conflicting `requires` directives: {0}")]
    Requirements(String),
    #[error("cannot free {0}: it was not allocated on this device, or has been freed already")]
    InvalidFree(DeviceAddr),
    #[error("{0}")]
    Invalid(String),
}

fn reason(error: &plugin::Error) -> &str {
    match error.kind {
        _ if !error.message.is_empty() => &error.message,
        ErrorKind::Unsupported => "the device does not support it",
        _ => "the plugin gave no reason",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    cause: Cause,
    device: Option<String>,
    has_no_fallback: bool,
    site: Option<String>,
    variable: Option<String>,
    notes: Vec<String>,
}

/// A cause, with the device, source line and variable that it concerns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

impl Error {
    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }

    /// A mistake in what the program asked for.
    pub fn invalid(message: impl Into<String>) -> Self {
        Cause::Invalid(message.into()).into()
    }

    /// Adds the construct at which it happened.
    #[must_use]
    pub fn at(mut self, site: Site<'_>) -> Self {
        self.0.site = site.describe();
        match self.0.site {
            Some(_) => self,
            None => self.note("compile with -g to see source lines and variable names"),
        }
    }

    /// Adds a line of explanation.
    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.0.notes.push(note.into());
        self
    }

    pub(crate) fn on_device(
        mut self,
        has_no_fallback: bool,
        label: impl FnOnce() -> String,
    ) -> Self {
        if self.0.device.is_none() {
            (self.0.device, self.0.has_no_fallback) = (Some(label()), has_no_fallback);
        }
        self
    }

    pub(crate) fn with_variable(
        mut self,
        name: VariableName<'_>,
        at: HostAddr,
        len: usize,
    ) -> Self {
        self.0.variable = Some(format!("{name}, {len} bytes at {at}"));
        self
    }

    pub(crate) fn with_item(self, item: &MapItem<'_>) -> Self {
        self.with_variable(item.name, item.begin, item.len)
    }

    /// Whether the device is to blame, so that the host could do the work instead. The program's
    /// own mistakes must stop it: running on the host would hide them.
    pub(crate) fn blames_device(&self) -> bool {
        use ErrorKind::*;
        match self.cause() {
            Cause::Device { error, .. } => {
                matches!(error.kind, Failed | Unsupported | OutOfMemory | Lost)
            }
            Cause::OutOfMemory { .. } | Cause::Retired | Cause::NoImage { .. } => true,
            _ => false,
        }
    }

    /// Whether a virtual device has failed although no fault was injected. The host never takes over
    /// then: the run is a test, and it would pass without having tested anything.
    pub fn is_virtual_device_failure(&self) -> bool {
        let is_injected = match self.cause() {
            Cause::Device { error, .. } => error.is_injected,
            Cause::OutOfMemory { is_injected, .. } => *is_injected,
            cause => *cause == Cause::Retired,
        };
        let is_start = matches!(self.cause(), Cause::Device { operation: Operation::Start, .. });
        let is_failure =
            self.blames_device() || is_start || self.kind() == Some(ErrorKind::KernelFault);
        self.0.has_no_fallback && is_failure && !is_injected
    }

    /// The class of the plugin's failure, if it is one.
    pub fn kind(&self) -> Option<ErrorKind> {
        match self.cause() {
            Cause::Device { error, .. } => Some(error.kind),
            Cause::OutOfMemory { .. } => Some(ErrorKind::OutOfMemory),
            _ => None,
        }
    }

    pub(crate) fn is_bad_image(&self) -> bool {
        self.kind() == Some(ErrorKind::BadImage)
    }
}

impl Operation {
    pub(crate) fn failed(self, error: plugin::Error) -> Error {
        Cause::Device { operation: self, error }.into()
    }
}

impl From<Cause> for Error {
    #[cold]
    fn from(cause: Cause) -> Self {
        let (device, has_no_fallback, site, variable, notes) = Default::default();
        Self(Box::new(Details { cause, device, has_no_fallback, site, variable, notes }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, device, site, variable, notes, .. } = &*self.0;
        if let Some(device) = device {
            write!(f, "{device}: ")?;
        }
        write!(f, "{cause}")?;
        if let Some(site) = site {
            write!(f, "\n  --> {site}")?;
        }
        if let Some(variable) = variable {
            write!(f, "\n  data: {variable}")?;
        }
        notes.iter().try_for_each(|note| write!(f, "\n  note: {note}"))
    }
}

impl std::error::Error for Error {}
