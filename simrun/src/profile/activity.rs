//! A construct or a piece of work, in the one flat shape that traces and profiles need.

use simrun_events::{Directive, Item, Work};
use simrun_plugin_api::{HostAddr, MemoryKind, Route};

/// A construct, or a piece of a device's work. What does not apply is zero or empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity<'a> {
    /// What it is.
    pub kind: Kind,
    /// Its device.
    pub device: u32,
    /// A construct's `file:line in function`, or else its variable, kernel or image.
    pub name: &'a str,
    /// The bytes that it allocates, copies or fills.
    pub bytes: u64,
    /// The first of them on the device; between devices, at the destination.
    pub address: u64,
    /// The distance from there to the end of the last, which is longer for a strided copy.
    pub extent: u64,
    /// The first of them on the host.
    pub host: u64,
    /// The device that a copy between devices goes to.
    pub destination: u32,
    /// Whether code that the runtime cannot see may use the memory: that of a construct with
    /// `use_device_ptr`, or an allocation that the host reaches too.
    pub is_exposed: bool,
}

/// The kinds of [`Activity`]. The first four are constructs.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[default]
    Target,
    #[strum(to_string = "enter data")]
    EnterData,
    #[strum(to_string = "exit data")]
    ExitData,
    Update,
    Start,
    Load,
    Allocate,
    Free,
    #[strum(to_string = "to device")]
    ToDevice,
    #[strum(to_string = "from device")]
    FromDevice,
    #[strum(to_string = "device to device")]
    BetweenDevices,
    Fill,
    Kernel,
    Associate,
    Disassociate,
}

impl Kind {
    /// Whether it is a construct rather than a device's work.
    pub fn is_construct(self) -> bool {
        self <= Self::Update
    }

    /// Its name for people.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl<'a> Activity<'a> {
    pub fn of_construct(
        device: u32,
        directive: Directive,
        site: &'a str,
        items: &[Item<'_>],
    ) -> Self {
        let kind = match directive {
            Directive::Target => Kind::Target,
            Directive::EnterData => Kind::EnterData,
            Directive::ExitData => Kind::ExitData,
            Directive::Update => Kind::Update,
        };
        let is_exposed = items.iter().any(|item| item.returns_address);
        Self { kind, device, name: site, is_exposed, ..Self::default() }
    }

    pub fn of_work(device: u32, work: Work<'a>, variable: &'a str) -> Self {
        let of = |kind, address: usize, len: usize| Self {
            kind,
            device,
            name: variable,
            bytes: len as u64,
            address: address as u64,
            extent: len as u64,
            destination: device,
            ..Self::default()
        };
        match work {
            Work::Start(_) => of(Kind::Start, 0, 0),
            Work::Load { origin, .. } => Self { name: origin, ..of(Kind::Load, 0, 0) },
            Work::Kernel(name, _) => Self { name, ..of(Kind::Kernel, 0, 0) },
            Work::Allocate { kind, len, host, .. } => {
                let is_exposed = kind != MemoryKind::Device;
                Self { host: host.0 as u64, is_exposed, ..of(Kind::Allocate, 0, len) }
            }
            Work::Free(address) => of(Kind::Free, address.0, 0),
            Work::Fill { address, len, .. } => of(Kind::Fill, address.0, len),
            Work::Exchange { to, destination, len, .. } => {
                Self { destination, ..of(Kind::BetweenDevices, to.0, len) }
            }
            Work::Associate { .. } => of(Kind::Associate, 0, 0),
            Work::Disassociate(_) => of(Kind::Disassociate, 0, 0),
            Work::Copy(route, rows, _) => {
                let (kind, host, address, pitch) = match route {
                    Route::ToDevice { from, to } => (Kind::ToDevice, from, to, rows.to_pitch),
                    Route::FromDevice { from, to } => (Kind::FromDevice, to, from, rows.from_pitch),
                    Route::OnDevice { to, .. } | Route::ToPeer { to, .. } => {
                        (Kind::BetweenDevices, HostAddr::NULL, to, rows.to_pitch)
                    }
                };
                let extent = (rows.count.saturating_sub(1) * pitch + rows.width) as u64;
                Self { host: host.0 as u64, extent, ..of(kind, address.0, rows.bytes()) }
            }
        }
    }
}
