//! Turns the Rust side of the table into assertions about `simrun_plugin.h`, and compiles them.
//!
//! After a change to the table, the failure shows the declaration that the header needs. A new
//! structure or enumeration also needs a line in [`layouts`] or [`constants`].

use std::mem::offset_of;
use std::process::Command;

use bitflags::Flags;

use super::*;
use crate::{ErrorKind, Fallback};

/// Spells a Rust type as the header does.
fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("&mut ").or(rust.strip_prefix("*mut ")) {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix('&') {
        return format!("const {} *", c_type(target));
    }
    match rust {
        "" | "c_void" => "void".into(),
        "bool" => "bool".into(),
        "usize" => "size_t".into(),
        "u8" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        "Slice<u8>" => "simrun_bytes".into(),
        "Slice<u64>" => "simrun_words".into(),
        "Slice<DeviceAddr>" => "simrun_device_addrs".into(),
        "Slice<Transfer>" => "simrun_transfers".into(),
        "Slice<IndirectCall>" => "simrun_indirect_calls".into(),
        name => format!("simrun{}", snake_case(name.trim_start_matches("Raw"))),
    }
}

/// `OutOfMemory` gives `_out_of_memory`.
fn snake_case(name: &str) -> String {
    let spell = |letter: char| match letter.is_uppercase() {
        true => format!("_{}", letter.to_ascii_lowercase()),
        false => letter.into(),
    };
    name.chars().map(spell).collect()
}

fn field(name: &str, field: &str, offset: usize, size: usize) -> String {
    format!("offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}")
}

fn layouts() -> Vec<String> {
    fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
        size_of::<F>()
    }
    let mut facts = Vec::new();
    macro_rules! check {
        ($($type:ty $({ $($field:ident),* })?,)*) => {$({
            type Checked = $type;
            let name = c_type(stringify!($type));
            facts.push(format!("sizeof({name}) == {}", size_of::<Checked>()));
            facts.push(format!("alignof({name}) == {}", align_of::<Checked>()));
            $(
                // This compiles only if every field is listed.
                let _ = |Checked { $($field: _),* }: Checked| ();
                $(
                    let size = size_of_field(|value: &Checked| &value.$field);
                    facts.push(field(&name, stringify!($field), offset_of!(Checked, $field), size));
                )*
            )?
        })*};
    }
    check! {
        Capabilities, Convention, DeviceAddr, Event, Fallback, Handle, HostAddr, KernelId, MemoryKind,
        ModuleId, Note, Queue, Reporter, Requirements, Route, Status, Table, Urgency,
        Allocation { kind, size, align, offset },
        Global { address, size },
        IndirectCall { host, device },
        Interop { runtime, vendor, device, context, stream },
        LaunchSize { trip_count, teams, threads, shared_bytes, fallback },
        Order { request, is_overwritten, address },
        RawDeviceInfo { name, architecture, uid, details, memory, capabilities },
        RawImage { bytes, origin, device_number, device_count },
        RawLaunch { kernel, arguments, convention, size },
        Rows { width, count, from_pitch, to_pitch },
        Slice<DeviceAddr> { start, len },
        Slice<IndirectCall> { start, len },
        Slice<Transfer> { start, len },
        Slice<u64> { start, len },
        Slice<u8> { start, len },
        TextSink { context, append },
        Transfer { route, len },
    }
    facts
}

fn routes() -> Vec<String> {
    fn place<T>(route: &Route, name: &str, member: &T) -> String {
        let offset = std::ptr::from_ref(member).addr() - std::ptr::from_ref(route).addr();
        field("simrun_route", name, offset, size_of::<T>())
    }
    let (host, device) = (HostAddr::NULL, DeviceAddr::NULL);
    let mut facts = Vec::new();
    for route in &[
        Route::ToDevice { from: host, to: device },
        Route::FromDevice { from: device, to: host },
        Route::OnDevice { from: device, to: device },
        Route::ToPeer { from: device, to: device, peer: 0 },
    ] {
        let (name, from, to) = match route {
            Route::ToDevice { from, to } => ("TO_DEVICE", &from.0, &to.0),
            Route::FromDevice { from, to } => ("FROM_DEVICE", &from.0, &to.0),
            Route::OnDevice { from, to } => ("ON_DEVICE", &from.0, &to.0),
            Route::ToPeer { from, to, peer } => {
                facts.push(place(route, "peer", peer));
                ("TO_PEER", &from.0, &to.0)
            }
        };
        // SAFETY: a `repr(C, u32)` enumeration starts with its tag.
        let kind = unsafe { &*std::ptr::from_ref(route).cast::<u32>() };
        facts.push(format!("SIMRUN_ROUTE_{name} == {kind}"));
        facts.extend([place(route, "kind", kind), place(route, "from", from)]);
        facts.push(place(route, "to", to));
    }
    facts
}

fn constants() -> Vec<String> {
    fn flags<F: Flags<Bits = u32>>(prefix: &str) -> impl Iterator<Item = String> {
        F::FLAGS
            .iter()
            .map(move |flag| format!("SIMRUN_{prefix}_{} == {}", flag.name(), flag.value().bits()))
    }
    let mut facts = vec![format!("SIMRUN_VERSION == {VERSION}"), "SIMRUN_OK == 0".into()];
    facts.extend(flags::<Requirements>("REQUIRES").chain(flags::<Capabilities>("CAPABILITY")));
    for (name, id) in [
        ("CUDA", Interop::CUDA),
        ("HSA", Interop::HSA),
        ("AMD", Interop::AMD),
        ("NVIDIA", Interop::NVIDIA),
    ] {
        facts.push(format!("SIMRUN_INTEROP_{name} == {id}"));
    }
    macro_rules! check {
        ($prefix:literal, $type:ident: $($variant:ident),*) => {
            // This compiles only if every variant is listed.
            let _ = |value| match value { $($type::$variant)|* => () };
            $(
                let name = snake_case(stringify!($variant)).to_uppercase();
                facts.push(format!("SIMRUN_{}{name} == {}", $prefix, $type::$variant as u32));
            )*
        };
    }
    check!("MEMORY", MemoryKind: Device, Host, Shared);
    check!("CONVENTION", Convention: EnvironmentFirst, EnvironmentLast);
    check!("FALLBACK", Fallback: Abort, Null, DefaultMemory);
    check!("URGENCY", Urgency: OnReturn, Now, Fatal);
    check!("NOTE", Note: Begin, End, Variable);
    check!("ERROR", ErrorKind: Failed, Unsupported, OutOfMemory, BadImage, InvalidArgument,
        KernelFault, Lost);
    facts.push(format!("SIMRUN_STATUS_INJECTED == {}", super::INJECTED));
    facts
}

fn functions() -> Vec<String> {
    let check = |(name, offset, parameters, result): &(&str, usize, &[&str], &str)| {
        let parameters: Vec<_> = parameters.iter().map(|rust| c_type(rust)).collect();
        let declaration = format!("{} (*)({})", c_type(result), parameters.join(", "));
        format!(
            "offsetof(simrun_table, {name}) == {offset} && \
             std::is_same<decltype(simrun_table::{name}), {declaration}>::value"
        )
    };
    FUNCTIONS.iter().map(check).collect()
}

#[test]
fn the_c_header_matches_the_rust_table() {
    let facts = [layouts(), routes(), constants(), functions()].concat();
    let assertions: String =
        facts.iter().map(|fact| format!("static_assert({fact}, \"\");\n")).collect();
    // From a file, the compiler quotes each line that fails.
    let source = std::env::current_exe().unwrap().with_extension("cpp");
    std::fs::write(&source, assertions).unwrap();
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/include/simrun_plugin.h");
    let status = Command::new("c++")
        .args(["-std=c++11", "-pedantic", "-Wall", "-Werror", "-fsyntax-only"])
        .args(["-include", header, "-include", "type_traits"])
        .arg(source)
        .status()
        .expect("there is a C++ compiler");
    assert!(status.success(), "change {header} so that the lines above hold");
}
