//! Where the core's events go: to the fault layer, the checker, an OMPT tool, the file and the log.

use std::sync::LazyLock;

use simrun_core::{Detail, Error, Listener, Milestone};
use simrun_events::tally::{self, Count};
use simrun_events::{
    DIGESTS_VARIABLE, DeviceEvent, Event, TIMING_VARIABLE, VARIABLE, Work, Writer,
};
use simrun_plugin_api::{Route, Rows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{environment, findings, log, ompt, plugins, report};

/// The file of events that `SIMRUN_EVENTS` asks for.
struct Recorder {
    writer: Writer,
    is_timed: bool,
    wants_digests: bool,
}

static RECORDER: LazyLock<Option<Recorder>> = LazyLock::new(|| {
    let folder = std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty())?;
    let is_timed = environment::switch(TIMING_VARIABLE, false);
    let wants_digests = is_timed && environment::switch(DIGESTS_VARIABLE, false);
    Some(Recorder { writer: Writer::new(folder.as_ref()), is_timed, wants_digests })
});

/// What the listeners that the environment asks for need. A tool or the checker may ask for more later.
pub(crate) fn detail() -> Option<Detail> {
    match &*RECORDER {
        Some(Recorder { is_timed: true, .. }) => Some(Detail::Timing),
        recorder => (recorder.is_some() || log::is_on() || plugins::fault_layer().is_some())
            .then_some(Detail::Events),
    }
}

/// Adds an event to the file, if there is one.
pub(crate) fn record(event: &Event<'_>) {
    let Some(Recorder { writer, wants_digests, .. }) = &*RECORDER else { return };
    writer.write(event);
    if let Event::Device(_, DeviceEvent::Finished(Work::Copy(route, rows, _))) = *event
        && let Some(digest) = wants_digests.then(|| digest(route, rows)).flatten()
    {
        writer.write(&Event::Digest(digest));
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
        // SAFETY: the copy has just read or written these bytes, and its queue has not been let go.
        let bytes =
            unsafe { std::slice::from_raw_parts((host + row * pitch).as_ptr(), rows.width) };
        xxh3_64_with_seed(bytes, seed)
    }))
}

pub(crate) struct Listeners;

impl Listener for Listeners {
    fn event(&self, event: &Event<'_>) {
        // This may hold a construct back until its step comes, and the others must see it begin then.
        plugins::fault_layer().inspect(|layer| layer.event(event));
        findings::checker::event(event);
        ompt::event(event);
        record(event);
        log::event(event);
    }

    fn warning(&self, warning: &Error) {
        if warning.is_virtual_device_failure() && !findings::has_crashed() {
            report::stop_untested(warning);
        }
        report::warn(warning);
    }

    fn milestone(&self, milestone: Milestone) {
        match milestone {
            Milestone::DeviceUsed => tally::count(Count::DeviceUsers),
            Milestone::FellBack => tally::count(Count::Fallbacks),
            Milestone::Launching => findings::count_kernel(),
            Milestone::LaunchRefused => findings::uncount_kernel(),
        }
    }
}
