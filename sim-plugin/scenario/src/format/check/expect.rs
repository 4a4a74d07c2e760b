//! `[expect]`.

use std::ops::RangeInclusive;

use crate::config::Filter;
use simrun_events::findings::Kind;

use super::{Result, device_position, name, only_if};
use crate::format::error::Mistake;
use crate::format::values::{At, Word};
use crate::format::{EventKind, Exit, Expect, Finding, Output, Pattern, file};

/// The most events that `events` and `order` may each list. Each is tried on every event of a run.
const MAX_PATTERNS: usize = 256;

pub fn expect(table: file::Expect, devices: usize) -> Result<Expect> {
    if table.events.len().max(table.order.len()) > MAX_PATTERNS {
        return Err(Mistake::whole(format!(
            "the limit is {MAX_PATTERNS} expected events in a list"
        )));
    }
    let counted = |event: &file::Event| Ok((pattern(event, devices)?, times(event)?));
    let in_order = |event: &file::Event| match [&event.count, &event.min, &event.max]
        .into_iter()
        .flatten()
        .next()
    {
        Some(count) => Err(Mistake::at(count, "counts belong in `events`, not in `order`")),
        None => pattern(event, devices),
    };
    let findings = table.findings.map(|list| list.iter().map(finding).collect::<Result<Vec<_>>>());
    let findings = findings.transpose()?;
    let has_findings = findings.as_ref().is_some_and(|list| !list.is_empty());
    let status = if has_findings { simrun_events::findings::EXIT_STATUS as u8 } else { 0 };
    Ok(Expect {
        exit: table.exit.unwrap_or(Exit::Status(status)),
        findings,
        stdout: Output { contains: table.stdout_contains.0, lacks: table.stdout_lacks.0 },
        stderr: Output { contains: table.stderr_contains.0, lacks: table.stderr_lacks.0 },
        events: table.events.iter().map(counted).collect::<Result<_>>()?,
        order: table.order.iter().map(in_order).collect::<Result<_>>()?,
    })
}

fn finding(text: &At<Word>) -> Result<Finding> {
    let (kind, place) = text.0.split_once(" at ").map_or((&*text.0, None), |(a, b)| (a, Some(b)));
    let name = kind.trim().to_lowercase().replace(['_', ' '], "-");
    let unknown =
        |cause: String| Mistake::at(text, cause).suggesting(&name, Kind::NAMES.iter().copied());
    let parse_place = |place: &str| {
        (place.trim().rsplit_once(':'))
            .and_then(|(file, line)| Some((file.into(), line.parse().ok()?)))
            .ok_or_else(|| Mistake::at(text, "write the place as FILE:LINE, such as `app.c:12`"))
    };
    Ok(Finding { kind: name.parse().map_err(unknown)?, place: place.map(parse_place).transpose()? })
}

/// A key that no such event has would make `count = 0` hold whatever happens.
fn pattern(event: &file::Event, devices: usize) -> Result<Pattern> {
    use EventKind::*;
    let kind = event.event.0;
    let has_variable = Copy.includes(kind) || matches!(kind, Map | Unmap);
    let is_registration = matches!(kind, Register | Unregister);
    only_if(!is_registration, &event.device, kind, "device")?;
    only_if(has_variable || matches!(kind, Alloc | Fill), &event.size, kind, "size")?;
    only_if(has_variable, &event.variable, kind, "variable: only copies, `map` and `unmap` have")?;
    only_if(kind == Launch, &event.kernel, kind, "kernel: only `launch` has")?;
    only_if(is_registration || matches!(kind, Load | Unload), &event.image, kind, "image")?;
    let size = event.size.as_ref().map(|size| size.0);
    let filter = Filter {
        min_size: size,
        max_size: size,
        kernel: name(&event.kernel)?,
        variable: name(&event.variable)?,
        image: name(&event.image)?,
    };
    Ok(Pattern { kind, device: device_position(&event.device, devices)?, filter })
}

fn times(event: &file::Event) -> Result<RangeInclusive<u64>> {
    match (&event.count, &event.min, &event.max) {
        (Some(count), None, None) => Ok(count.0..=count.0),
        (Some(count), ..) => Err(Mistake::at(count, "give `count` or its bounds, not both")),
        (_, Some(min), Some(max)) if min.0 > max.0 => {
            Err(Mistake::at(max, "`max` is less than `min`"))
        }
        (_, min, Some(max)) => Ok(min.as_ref().map_or(0, |min| min.0)..=max.0),
        (_, min, None) => Ok(min.as_ref().map_or(1, |min| min.0)..=u64::MAX),
    }
}
