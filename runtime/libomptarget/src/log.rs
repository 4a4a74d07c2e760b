//! `LIBOMPTARGET_INFO` and `LIBOMPTARGET_DEBUG`: the core's events as lines on stderr.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use simrun_core::{
    Error, Event, ItemKind, Listener, MapFlags, MapItem, MappingView, Milestone, Runtime,
};
use simrun_events::tally::{self, Count};
use simrun_plugin_api::Route;

use crate::{journal, ompt, report, timeline};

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
    shows(u32::MAX) || journal::is_on()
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
    report::print(
        "info",
        format_args!(
            "device {device}: mapping table:{}",
            if lines.is_empty() { " empty" } else { &lines }
        ),
    );
}

pub(crate) struct Log;

impl Listener for Log {
    fn event(&self, event: &Event<'_>) {
        crate::findings::checker::event(event);
        ompt::event(event);
        timeline::write(event);
        journal::write(event);
        let bits = bits_of(event);
        if shows(bits)
            && let Some(text) = describe(event)
        {
            report::print(if bits == DEBUG_ONLY { "debug" } else { "info" }, text);
        }
    }

    fn warning(&self, warning: &Error) {
        if warning.is_virtual_device_failure() && !crate::findings::has_crashed() {
            report::stop_untested(warning);
        }
        report::warn(warning);
    }

    fn milestone(&self, milestone: Milestone) {
        match milestone {
            Milestone::DeviceUsed => tally::count(Count::DeviceUsers),
            Milestone::FellBack => tally::count(Count::Fallbacks),
            Milestone::Launching => crate::findings::count_kernel(),
            Milestone::LaunchRefused => crate::findings::uncount_kernel(),
        }
    }
}

fn bits_of(event: &Event<'_>) -> u32 {
    match event {
        Event::Began { .. } => ARGUMENTS,
        Event::Counted { .. } => MAPPING_EXISTS,
        Event::Mapped { .. } | Event::Unmapped { .. } => MAPPING_CHANGED,
        Event::Launched { .. } | Event::Started { .. } | Event::Loaded { .. } => LAUNCHES,
        Event::Copied { .. } | Event::Filled { .. } | Event::Attached { .. } => COPIES,
        Event::Absent { .. } => ABSENT,
        _ => DEBUG_ONLY,
    }
}

fn describe(event: &Event<'_>) -> Option<String> {
    let (device, what) = match *event {
        Event::Registered { origin, .. } => return Some(format!("registered {origin}")),
        Event::Unregistered { origin } => return Some(format!("unregistered {origin}")),
        // Other events say the same.
        Event::Working { .. } | Event::Worked { .. } => return None,
        Event::Started { plugin, index, info } => {
            return Some(format!("started {plugin} device {index} ({})", info.name));
        }
        Event::Numbered { device, plugin, info, .. } => {
            (device, format!("{} ({}), of the {plugin} plugin", info.name, info.architecture))
        }
        Event::Loaded { device, origin } => (device, format!("loaded the image of {origin}")),
        Event::Unloaded { device, origin } => (device, format!("unloaded the image of {origin}")),
        Event::Began { device, directive, site, items } => {
            let site = site.describe().unwrap_or_else(|| "an unknown line".into());
            let items: String =
                items.iter().map(|item| format!("\n  {}", describe_item(item))).collect();
            (device, format!("{directive} at {site}{items}"))
        }
        Event::Ended { device, directive } => (device, format!("end of {directive}")),
        Event::Mapped { device, mapping } => {
            (device, format!("mapped {}", describe_mapping(&mapping)))
        }
        Event::Counted { device, mapping } => {
            (device, format!("found {}", describe_mapping(&mapping)))
        }
        Event::Unmapped { device, mapping } => {
            (device, format!("unmapped {}", describe_mapping(&mapping)))
        }
        Event::Absent { device, item } => {
            (device, format!("no mapping for {}", describe_item(item)))
        }
        Event::Attached { device, pointer, value } => {
            (device, format!("attached the pointer at {pointer} to {value}"))
        }
        Event::Allocated { device, kind, address, len } => {
            (device, format!("allocated {len} bytes at {address} ({kind:?})"))
        }
        Event::Freed { device, address } => (device, format!("freed {address}")),
        Event::Copied { device, route, len, name } => {
            let name = name.expression().map(|name| format!(" of `{name}`")).unwrap_or_default();
            (device, format!("copying {len} bytes{name} {}", describe_route(route)))
        }
        Event::Filled { device, address, byte, len } => {
            (device, format!("filling {len} bytes at {address} with {byte:#04x}"))
        }
        Event::Launched { device, kernel, size } => {
            let count = |asked: u32| if asked == 0 { "default".into() } else { asked.to_string() };
            (
                device,
                format!(
                    "launching {kernel} (teams: {}, threads: {})",
                    count(size.teams[0]),
                    count(size.threads[0])
                ),
            )
        }
    };
    Some(format!("device {device}: {what}"))
}

fn describe_route(route: Route) -> String {
    match route {
        Route::ToDevice { from, to } => format!("from host to device, {from} -> {to}"),
        Route::FromDevice { from, to } => format!("from device to host, {from} -> {to}"),
        Route::OnDevice { from, to } => format!("within the device, {from} -> {to}"),
        Route::ToPeer { from, to, .. } => format!("to another device, {from} -> {to}"),
    }
}

fn describe_mapping(mapping: &MappingView<'_>) -> String {
    let MappingView { name, len, host, device, count, holds, .. } = mapping;
    let count = count.map_or("infinite".into(), |count| count.to_string());
    let holds = if *holds > 0 { format!(", held {holds}") } else { String::new() };
    format!("{name}, {len} bytes, host {host}, device {device}, count {count}{holds}")
}

fn describe_item(item: &MapItem<'_>) -> String {
    let clause =
        match (item.kind, item.flags.contains(MapFlags::TO), item.flags.contains(MapFlags::FROM)) {
            (ItemKind::Literal, ..) => return format!("firstprivate {}, by value", item.name),
            (ItemKind::Strided(_), ..) => {
                return format!("strided {}, at {}", item.name, item.base);
            }
            (ItemKind::Private, ..) => "firstprivate",
            (ItemKind::Attach | ItemKind::Capture, ..) => "attach",
            (ItemKind::Expanded, ..) => "mapper for",
            (_, true, true) => "tofrom",
            (_, true, false) => "to",
            (_, false, true) => "from",
            _ if item.flags.contains(MapFlags::DELETE) => "delete",
            _ if item.len == 0 => "pointer",
            _ => "alloc or release",
        };
    format!("{clause} {}, {} bytes at {}", item.name, item.len, item.begin)
}
