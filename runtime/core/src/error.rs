//! Failures, with all that the user needs to find their cause.

use std::fmt;

use simrun_plugin_api::{self as plugin, DeviceAddr, ErrorKind, HostAddr};

use crate::{MapItem, Site, VariableName};

/// The result of anything that the runtime does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A device operation, as a message names it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Operation {
    /// Starting the device.
    #[error("initialisation")]
    Start,
    /// Loading the image of the file with this path.
    #[error("loading the image of {0}")]
    Load(String),
    /// Unloading that image.
    #[error("unloading the image of {0}")]
    Unload(String),
    /// Allocating this many bytes.
    #[error("allocating {0} bytes")]
    Allocate(usize),
    /// Freeing memory.
    #[error("freeing memory")]
    Free,
    /// Copying this many bytes from the host.
    #[error("copying {0} bytes to the device")]
    ToDevice(usize),
    /// Copying this many bytes to the host.
    #[error("copying {0} bytes from the device")]
    FromDevice(usize),
    /// Copying this many bytes within a device or to another.
    #[error("copying {0} bytes between device buffers")]
    DeviceToDevice(usize),
    /// Filling this many bytes.
    #[error("filling {0} bytes")]
    Fill(usize),
    /// Running the kernel with this symbol.
    #[error("kernel {0}")]
    Kernel(String),
    /// Waiting for a queue or an event.
    #[error("waiting for queued work")]
    Sync,
    /// Page-locking host memory, or undoing that.
    #[error("pinning or unpinning host memory")]
    Pin,
    /// Opening, waiting for or closing an interop stream.
    #[error("work on the stream of an interop object")]
    Interop,
}

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// No plugin has a device for any of the images.
    #[error("no device can run this program")]
    NoDevices,
    /// The program has named a device that does not exist.
    #[error("there is no device {number}: the device count is {count}")]
    NoSuchDevice {
        /// The number that it gave.
        number: i64,
        /// The number of devices.
        count: usize,
    },
    /// A plugin has reported a failure.
    #[error("{operation} failed: {}", reason(.error))]
    Device {
        /// What it was asked to do.
        operation: Operation,
        /// Its answer.
        error: plugin::Error,
    },
    /// A device has no room for an allocation.
    #[error("out of memory: asked for {asked} bytes, with {in_use} of {capacity} bytes in use")]
    OutOfMemory {
        /// The bytes that were asked for.
        asked: usize,
        /// The bytes that mappings and buffers take already.
        in_use: usize,
        /// The size of the device's memory.
        capacity: u64,
        /// Whether a scenario chose that size.
        is_injected: bool,
    },
    /// The device failed earlier, and the host runs its regions.
    #[error("it has failed, and the host has taken its place")]
    Retired,
    /// This process was forked while its parent had data on the device.
    #[error("it belongs to the parent of this forked process")]
    Forked,
    /// None of a library's images suits the device.
    #[error("{origin} has no image for this device ({architecture}), only: {images}")]
    NoImage {
        /// The library's path.
        origin: String,
        /// The code that the device runs.
        architecture: String,
        /// The targets of the library's images.
        images: String,
    },
    /// The host address of a region is in no library's table.
    #[error("this target region belongs to no registered image")]
    UnknownRegion,
    /// An item with the `present` modifier is absent.
    #[error("the `present` modifier needs data that is not mapped")]
    NotPresent,
    /// An item is partly inside a mapping.
    #[error("this data overlaps an existing mapping without lying inside it")]
    PartlyMapped,
    /// A section to update starts in an array that is mapped whole, and ends after it.
    #[error("{section} runs past the end of its array, which has {len} bytes")]
    PastArray {
        /// The section, as a message names it.
        section: String,
        /// The array's copy on the device.
        device: DeviceAddr,
        /// The array's size.
        len: usize,
    },
    /// Two libraries, or a library and a started device, disagree in the way described.
    #[error("conflicting `requires` directives: {0}")]
    Requirements(String),
    /// `omp_target_free` was given this address.
    #[error("cannot free {0}: it was not allocated on this device, or has been freed already")]
    InvalidFree(DeviceAddr),
    /// The program has passed something that makes no sense, as described.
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

    /// Marks it as one after which the host must not take a device's place.
    pub(crate) fn without_fallback(mut self) -> Self {
        self.0.has_no_fallback = true;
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
        let is_start = matches!(
            self.cause(),
            Cause::Device { operation: Operation::Start, .. } | Cause::NoDevices
        );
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
