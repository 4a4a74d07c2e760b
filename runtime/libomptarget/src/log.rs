//! `LIBOMPTARGET_INFO` and `LIBOMPTARGET_DEBUG`: the core's events as lines on stderr.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use simrun_core::Runtime;
use simrun_events::{Clause, DeviceEvent, DeviceName, Event, Item, Mapping, Work};
use simrun_plugin_api::Route;
use simrun_sys::print;

// The bits of `LIBOMPTARGET_INFO`, with the meanings that they have in LLVM.
const ARGUMENTS: u32 = 0x01;
const MAPPING_EXISTS: u32 = 0x02;
const TABLE: u32 = 0x04;
const MAPPING_CHANGED: u32 = 0x08;
const LAUNCHES: u32 = 0x10;
const COPIES: u32 = 0x20;
const ABSENT: u32 = 0x40;
/// Shown under `LIBOMPTARGET_DEBUG` alone.
const DEBUG_ONLY: u32 = 0;

static INFO: AtomicU32 = AtomicU32::new(0);
static DEBUG: AtomicBool = AtomicBool::new(false);

pub(crate) fn configure(info: u32, debug: bool) {
    set_info(info);
    DEBUG.store(debug, Ordering::Relaxed);
}

pub(crate) fn set_info(bits: u32) {
    INFO.store(bits, Ordering::Relaxed);
}

fn shows(bits: u32) -> bool {
    INFO.load(Ordering::Relaxed) & bits != 0 || DEBUG.load(Ordering::Relaxed)
}

pub(crate) fn is_on() -> bool {
    shows(u32::MAX)
}

/// Prints a device's mappings after a target region or an error, if that was asked for.
pub(crate) fn table_if_wanted(runtime: &Runtime, device: i64) {
    if INFO.load(Ordering::Relaxed) & TABLE != 0 {
        table(runtime, device);
    }
}

pub(crate) fn table(runtime: &Runtime, device: i64) {
    let mut lines = String::new();
    runtime.visit_mappings(device, |mapping| {
        let place = mapping.site.describe().map(|site| format!(", mapped at {site}"));
        lines += &format!("\n  {}{}", describe_mapping(&mapping), place.unwrap_or_default());
    });
    print(
        "info",
        format_args!(
            "device {device}: mapping table:{}",
            if lines.is_empty() { " empty" } else { &lines }
        ),
    );
}

/// Prints an event, if the user has asked for its kind.
pub(crate) fn event(event: &Event<'_>) {
    if !is_on() {
        return;
    }
    let described = match event {
        Event::Registered { origin, .. } => Some((DEBUG_ONLY, format!("registered {origin}"))),
        Event::Unregistered { origin } => Some((DEBUG_ONLY, format!("unregistered {origin}"))),
        // A device that starts eagerly has no number yet.
        Event::Device(_, DeviceEvent::Finished(Work::Start(name))) => {
            let DeviceName { plugin, index, product, .. } = name;
            Some((LAUNCHES, format!("started {plugin} device {index} ({product})")))
        }
        Event::Device(device, event) => {
            describe(event).map(|(bits, what)| (bits, format!("device {device}: {what}")))
        }
        _ => None,
    };
    if let Some((bits, text)) = described.filter(|(bits, _)| shows(*bits)) {
        print(if bits == DEBUG_ONLY { "debug" } else { "info" }, text);
    }
}

/// The bit of `LIBOMPTARGET_INFO` that shows an event, and its text.
fn describe(event: &DeviceEvent<'_>) -> Option<(u32, String)> {
    use DeviceEvent::*;
    Some(match event {
        Numbered(DeviceName { plugin, product, architecture, .. }) => {
            (DEBUG_ONLY, format!("{product} ({architecture}), of the {plugin} plugin"))
        }
        Finished(Work::Load { origin, .. }) => (LAUNCHES, format!("loaded the image of {origin}")),
        Unloaded(origin) => (DEBUG_ONLY, format!("unloaded the image of {origin}")),
        Began(directive, site, items) => {
            let site = site.describe().unwrap_or_else(|| "an unknown line".into());
            let items: String =
                items.iter().map(|it| format!("\n  {}", describe_item(it))).collect();
            (ARGUMENTS, format!("{directive} at {site}{items}"))
        }
        Ended(directive) => (DEBUG_ONLY, format!("end of {directive}")),
        Mapped(mapping) => (MAPPING_CHANGED, format!("mapped {}", describe_mapping(mapping))),
        Counted(mapping) => (MAPPING_EXISTS, format!("found {}", describe_mapping(mapping))),
        Unmapped(mapping) => (MAPPING_CHANGED, format!("unmapped {}", describe_mapping(mapping))),
        Absent(item) => (ABSENT, format!("no mapping for {}", describe_item(item))),
        Attached(pointer, value) => {
            (COPIES, format!("attached the pointer at {pointer} to {value}"))
        }
        Finished(Work::Allocate { kind, address, len, .. }) => {
            (DEBUG_ONLY, format!("allocated {len} bytes at {address} ({kind:?})"))
        }
        Finished(Work::Free(address)) => (DEBUG_ONLY, format!("freed {address}")),
        Finished(Work::Copy(route, rows, name)) => {
            let name = name.expression().map(|name| format!(" of `{name}`")).unwrap_or_default();
            (COPIES, format!("copying {} bytes{name} {}", rows.bytes(), describe_route(*route)))
        }
        Finished(Work::Fill { address, byte, len }) => {
            (COPIES, format!("filling {len} bytes at {address} with {byte:#04x}"))
        }
        Sized(kernel, size) => {
            let count = |sizes: [u32; 3]| match sizes {
                [0, ..] => "default".into(),
                [x, 0 | 1, 0 | 1] => format!("{x}"),
                [x, y, z] => format!("{x} x {} x {}", u32::max(y, 1), u32::max(z, 1)),
            };
            let (teams, threads) = (count(size.teams), count(size.threads));
            (LAUNCHES, format!("launching {kernel} (teams: {teams}, threads: {threads})"))
        }
        Starting(_) | Finished(_) | Failed(_) | Synced(_) => return None,
    })
}

fn describe_route(route: Route) -> String {
    match route {
        Route::ToDevice { from, to } => format!("from host to device, {from} -> {to}"),
        Route::FromDevice { from, to } => format!("from device to host, {from} -> {to}"),
        Route::OnDevice { from, to } => format!("within the device, {from} -> {to}"),
        Route::ToPeer { from, to, .. } => format!("to another device, {from} -> {to}"),
    }
}

fn describe_mapping(mapping: &Mapping<'_>) -> String {
    let Mapping { name, len, host, device, count, holds, .. } = mapping;
    let count = count.map_or("infinite".into(), |count| count.to_string());
    let holds = if *holds > 0 { format!(", held {holds}") } else { String::new() };
    format!("{name}, {len} bytes, host {host}, device {device}, count {count}{holds}")
}

fn describe_item(&Item { clause, base, begin, len, name, .. }: &Item<'_>) -> String {
    let clause = match clause {
        Clause::ByValue => return format!("firstprivate {name}, by value"),
        Clause::Strided => return format!("strided {name}, at {base}"),
        Clause::Private => "firstprivate",
        Clause::Attach => "attach",
        Clause::Mapper => "mapper for",
        Clause::ToFrom => "tofrom",
        Clause::To => "to",
        Clause::From => "from",
        Clause::Delete => "delete",
        Clause::Alloc if len == 0 => "pointer",
        Clause::Alloc => "alloc or release",
    };
    format!("{clause} {name}, {len} bytes at {begin}")
}
