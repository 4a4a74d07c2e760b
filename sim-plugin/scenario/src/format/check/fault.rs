//! `[[fault]]`.

use crate::config::{DEFAULT_HANG, Effect, Fault, Filter, Op, When};

use super::{Result, device_position, name, only_if};
use crate::format::error::Mistake;
use crate::format::file;
use crate::format::values::{At, Count, Size};

pub fn fault(table: &file::Fault, device_count: usize) -> Result<Fault> {
    let rank =
        |rank: &At<Count>| u32::try_from(rank.0).or(Err(Mistake::at(rank, "no rank is so large")));
    Ok(Fault {
        device: device_position(&table.device, device_count)?,
        rank: table.rank.as_ref().map(rank).transpose()?,
        op: table.op.0,
        filter: filter(table)?,
        when: when(table)?,
        effect: effect(table)?,
        optional: table.optional.as_ref().is_some_and(|optional| optional.0),
    })
}

fn effect(table: &file::Fault) -> Result<Effect> {
    let (op, effect) = (table.op.0, table.effect.0);
    if let Some(delay) = table.delay.as_ref().filter(|_| effect != file::Effect::Delay) {
        return Err(Mistake::at(delay, "`delay` needs `effect = \"delay\"`"));
    }
    if let Some(timeout) = table.timeout.as_ref().filter(|_| effect != file::Effect::Hang) {
        return Err(Mistake::at(timeout, "a fault's `timeout` needs `effect = \"hang\"`"));
    }
    let refuse = |cause: &str| Mistake::at(&table.effect, cause);
    match effect {
        file::Effect::Fail => Ok(Effect::Fail),
        file::Effect::LoseDevice => Ok(Effect::LoseDevice),
        file::Effect::Hang => {
            Ok(Effect::Hang(table.timeout.as_ref().map_or(DEFAULT_HANG, |time| time.0)))
        }
        file::Effect::Delay => (table.delay.as_ref().map(|time| Effect::Delay(time.0)))
            .ok_or_else(|| refuse("say how long, such as `delay = \"2s\"`")),
        file::Effect::Corrupt if op.is_copy() || matches!(op, Op::Fill | Op::Load) => {
            Ok(Effect::Corrupt)
        }
        file::Effect::Corrupt => Err(refuse(&format!(
            "`{op}` moves no data: only a copy, a fill or a load can be corrupted"
        ))),
    }
}

fn when(table: &file::Fault) -> Result<When> {
    const ONLY_ONE: &str = "give only one of `nth`, `from_nth` and `probability`";
    match (&table.nth, &table.from_nth, &table.probability) {
        (None, None, None) => Ok(When::Always),
        (None, None, Some(chance)) => Ok(When::Probability(chance.0)),
        (_, _, Some(chance)) => Err(Mistake::at(chance, ONLY_ONE)),
        (Some(_), Some(nth), _) => Err(Mistake::at(nth, ONLY_ONE)),
        (Some(nth), ..) | (_, Some(nth), _) if nth.0 == 0 => {
            Err(Mistake::at(nth, "the first call is 1"))
        }
        (Some(nth), ..) => Ok(When::Nth(nth.0)),
        (_, Some(nth), _) => Ok(When::FromNth(nth.0)),
    }
}

fn filter(table: &file::Fault) -> Result<Filter> {
    let op = table.op.0;
    let has_variable = op.is_copy() || matches!(op, Op::Alloc | Op::Free);
    for size in [&table.size, &table.min_size, &table.max_size] {
        only_if(has_variable || op == Op::Fill, size, op, "size")?;
    }
    only_if(has_variable, &table.variable, op, "variable")?;
    only_if(op == Op::Launch, &table.kernel, op, "kernel: only `launch` has")?;
    only_if(
        matches!(op, Op::Load | Op::Launch),
        &table.image,
        op,
        "image: only `load` and `launch` have",
    )?;
    match (&table.size, &table.min_size, &table.max_size) {
        (Some(_), Some(bound), _) | (Some(_), _, Some(bound)) => {
            return Err(Mistake::at(bound, "give `size` or its bounds, not both"));
        }
        (_, Some(min), Some(max)) if min.0 > max.0 => {
            return Err(Mistake::at(max, "`max_size` is less than `min_size`"));
        }
        _ => {}
    }
    let bound = |own: &Option<At<Size>>| own.as_ref().or(table.size.as_ref()).map(|size| size.0);
    Ok(Filter {
        min_size: bound(&table.min_size),
        max_size: bound(&table.max_size),
        kernel: name(&table.kernel)?,
        variable: name(&table.variable)?,
        image: name(&table.image)?,
    })
}
