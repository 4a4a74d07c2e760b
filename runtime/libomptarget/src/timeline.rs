//! `SIMRUN_TIMELINE`: the beginnings and ends of constructs and work, for traces and profiles.

use std::sync::LazyLock;

use simrun_core::{Directive, Event, MapFlags, Work};
use simrun_events::Writer;
use simrun_events::timeline::{Activity, DIGESTS_VARIABLE, Kind, Mark, STREAM, VARIABLE};
use simrun_plugin_api::{HostAddr, MemoryKind, Route, Rows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::environment;

struct Timeline {
    writer: Writer,
    wants_digests: bool,
}

static TIMELINE: LazyLock<Option<Timeline>> = LazyLock::new(|| {
    let folder = std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty())?;
    let writer = Writer::new(folder.as_ref(), STREAM);

    Some(Timeline { writer, wants_digests: environment::switch(DIGESTS_VARIABLE, false) })
});

/// Starts this process's timeline, if there is to be one.
pub(crate) fn begin() {
    if let Some(Timeline { writer, .. }) = &*TIMELINE {
        writer.write(&Mark::Program(&simrun_sys::process::executable().to_string_lossy()));
    }
}

pub(crate) fn is_on() -> bool {
    TIMELINE.is_some()
}

pub(crate) fn write(event: &Event<'_>) {
    let Some(Timeline { writer, wants_digests }) = &*TIMELINE else { return };
    match *event {
        Event::Numbered { device, plugin, index, info } => {
            writer.write(&Mark::Device { device, plugin, index, name: &info.name });
        }
        Event::Began { device, directive, site, items } => writer.write(&Mark::Begin(Activity {
            kind: match directive {
                Directive::Target => Kind::Target,
                Directive::EnterData => Kind::EnterData,
                Directive::ExitData => Kind::ExitData,
                Directive::Update => Kind::Update,
            },
            device,
            name: &site.describe().unwrap_or_default(),
            is_lent: items.iter().any(|item| item.flags.contains(MapFlags::RETURN)),
            ..Activity::default()
        })),
        Event::Ended { .. } => writer.write(&Mark::End { succeeded: true, address: None }),
        Event::Working { device, work } => {
            let variable = match work {
                Work::Allocate { name, .. } | Work::Copy { name, .. } => name.expression(),
                _ => None,
            };
            let activity = describe(device, work, variable.as_deref().unwrap_or_default());
            writer.write(&Mark::Begin(activity));
        }
        Event::Worked { work, succeeded, .. } => {
            let address = match work {
                Work::Allocate { address, .. } => Some(address.0 as u64),
                _ => None,
            };
            writer.write(&Mark::End { succeeded, address });
            if let (Work::Copy { route, rows, .. }, true) = (work, succeeded && *wants_digests)
                && let Some(digest) = digest(route, rows)
            {
                writer.write(&Mark::Digest(digest));
            }
        }
        _ => {}
    }
}

fn describe<'a>(device: u32, work: Work<'a>, variable: &'a str) -> Activity<'a> {
    let of = |kind, address: usize, len: usize| Activity {
        kind,
        device,
        name: variable,
        bytes: len as u64,
        address: address as u64,
        extent: len as u64,
        destination: device,
        ..Activity::default()
    };
    match work {
        Work::Start => of(Kind::Start, 0, 0),
        Work::Load { origin, .. } => Activity { name: origin, ..of(Kind::Load, 0, 0) },
        Work::Kernel { name, .. } => Activity { name, ..of(Kind::Kernel, 0, 0) },
        Work::Allocate { kind, len, host, .. } => {
            let is_lent = kind != MemoryKind::Device;
            Activity { host: host.0 as u64, is_lent, ..of(Kind::Allocate, 0, len) }
        }
        Work::Free { address } => of(Kind::Free, address.0, 0),
        Work::Fill { address, len } => of(Kind::Fill, address.0, len),
        Work::Exchange { to, destination, len, .. } => {
            Activity { destination, ..of(Kind::BetweenDevices, to.0, len) }
        }
        Work::Associate { .. } => of(Kind::Associate, 0, 0),
        Work::Disassociate { .. } => of(Kind::Disassociate, 0, 0),
        Work::Copy { route, rows, .. } => {
            let (kind, host, address, pitch) = match route {
                Route::ToDevice { from, to } => (Kind::ToDevice, from, to, rows.to_pitch),
                Route::FromDevice { from, to } => (Kind::FromDevice, to, from, rows.from_pitch),
                Route::OnDevice { to, .. } | Route::ToPeer { to, .. } => {
                    (Kind::BetweenDevices, HostAddr::NULL, to, rows.to_pitch)
                }
            };
            let extent = (rows.count.saturating_sub(1) * pitch + rows.width) as u64;
            Activity { host: host.0 as u64, extent, ..of(kind, address.0, rows.width * rows.count) }
        }
    }
}

/// A hash of the host's side of a copy that has arrived.
fn digest(route: Route, rows: Rows) -> Option<u64> {
    let (host, pitch) = match route {
        Route::ToDevice { from, .. } => (from, rows.from_pitch),
        Route::FromDevice { to, .. } => (to, rows.to_pitch),
        Route::OnDevice { .. } | Route::ToPeer { .. } => return None,
    };
    Some((0..rows.count).fold(0, |seed, row| {
        // SAFETY: `Work::Copy` promises that the rows can be read.
        let bytes =
            unsafe { std::slice::from_raw_parts((host + row * pitch).as_ptr(), rows.width) };
        xxh3_64_with_seed(bytes, seed)
    }))
}
