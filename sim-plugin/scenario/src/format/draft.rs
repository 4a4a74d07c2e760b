//! Writing scenario files, for the failures that `sweep` and `explore` find.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::{
    Config, DeviceConfig, Effect, Fault, Feature, Isolation, Link, Schedule, When,
};
use toml::{Table, Value};

/// A scenario that runs a command.
pub struct Draft<'a> {
    /// What it shows.
    pub description: &'a str,
    /// The program and its arguments.
    pub command: &'a [String],
    /// The folder to run in.
    pub directory: &'a str,
    /// Its variables.
    pub env: &'a BTreeMap<String, String>,
    /// How long it may run.
    pub timeout: Duration,
    /// The devices and their faults.
    pub sim: &'a Config,
    /// The status that it should exit with.
    pub status: u8,
    /// Texts that its standard output should have.
    pub stdout: &'a [String],
}

/// A table of the keys that have a value, in this order.
fn table<'a>(keys: impl IntoIterator<Item = (&'a str, Option<Value>)>) -> Table {
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// TOML's integers are signed.
fn number(number: u64) -> Value {
    i64::try_from(number).map_or_else(|_| number.to_string().into(), Value::from)
}

fn time(time: Duration) -> Value {
    humantime::format_duration(time).to_string().into()
}

impl Draft<'_> {
    /// The text of its file.
    pub fn to_toml(&self) -> String {
        let Config { isolation, devices, faults, seed, sleepless, schedule, gpu_aware_mpi, .. } =
            self.sim;
        let program = table([
            ("command", Some(self.command.to_vec().into())),
            ("directory", Some(self.directory.into())),
            ("timeout", Some(time(self.timeout))),
            ("env", (!self.env.is_empty()).then(|| self.env.clone().into())),
        ]);
        let expect = table([
            ("exit", Some(self.status.into())),
            ("stdout_contains", (!self.stdout.is_empty()).then(|| self.stdout.to_vec().into())),
        ]);
        let replay = if let Schedule::Replay(path) = schedule { Some(&**path) } else { None };
        let devices: Vec<_> =
            devices.chunk_by(PartialEq::eq).map(|same| device(&same[0], same.len())).collect();
        let faults: Vec<_> = faults.iter().map(fault).collect();
        let file = table([
            ("description", Some(self.description.into())),
            ("seed", (*seed != 0).then(|| number(*seed))),
            ("isolation", (*isolation == Isolation::None).then(|| "none".into())),
            ("gpu_aware_mpi", gpu_aware_mpi.then_some(true.into())),
            ("sleep", sleepless.then_some(false.into())),
            ("jitter", (*schedule == Schedule::Varied).then_some(true.into())),
            ("replay", replay.map(Value::from)),
            ("program", Some(program.into())),
            ("device", Some(devices.into())),
            ("fault", (!faults.is_empty()).then(|| faults.into())),
            ("expect", Some(expect.into())),
        ]);
        file.to_string()
    }
}

fn device(device: &DeviceConfig, count: usize) -> Table {
    let some_time = |duration: Duration| (!duration.is_zero()).then(|| time(duration));
    let link = |link: Link| {
        let bandwidth = link.bandwidth.map(|rate| number(rate.get()));
        let keys = table([("bandwidth", bandwidth), ("latency", some_time(link.latency))]);
        (!keys.is_empty()).then(|| keys.into())
    };
    let switch = |feature| (!device.has(feature)).then_some(false.into());
    table([
        ("count", Some(number(count as u64))),
        ("memory", device.memory.map(number)),
        ("multiprocessors", device.multiprocessors.map(|count| number(count.into()))),
        ("startup", some_time(device.startup)),
        ("peer_access", switch(Feature::PeerAccess)),
        ("unified_memory", switch(Feature::UnifiedMemory)),
        ("empty_images", switch(Feature::EmptyImages)),
        ("fill", switch(Feature::Fill)),
        ("to_device", link(device.to_device)),
        ("from_device", link(device.from_device)),
        ("to_peer", link(device.to_peer)),
    ])
}

/// A fault as `key=value,…`, which [`parse_fault`](crate::format::parse_fault) reads.
pub fn describe_fault(settings: &Fault) -> String {
    let pair = |(key, value): (String, Value)| match value {
        Value::String(text) => format!("{key}={text}"),
        value => format!("{key}={value}"),
    };
    fault(settings).into_iter().map(pair).collect::<Vec<_>>().join(",")
}

fn fault(Fault { device, rank, op, filter, when, effect, optional }: &Fault) -> Table {
    let when = match *when {
        When::Always => ("", None),
        When::Nth(nth) => ("nth", Some(number(nth))),
        When::FromNth(nth) => ("from_nth", Some(number(nth))),
        When::Probability(chance) => ("probability", Some(chance.into())),
    };
    let (effect, length) = match *effect {
        Effect::Fail => ("fail", ("", None)),
        Effect::Delay(delay) => ("delay", ("delay", Some(time(delay)))),
        Effect::Hang(limit) => ("hang", ("timeout", Some(time(limit)))),
        Effect::Corrupt => ("corrupt", ("", None)),
        Effect::LoseDevice => ("lose_device", ("", None)),
    };
    table([
        ("rank", rank.map(Value::from)),
        ("device", device.map(Value::from)),
        ("op", Some(op.to_string().into())),
        ("kernel", filter.kernel.clone().map(Value::from)),
        ("variable", filter.variable.clone().map(Value::from)),
        ("image", filter.image.clone().map(Value::from)),
        ("min_size", filter.min_size.map(number)),
        ("max_size", filter.max_size.map(number)),
        when,
        ("effect", Some(effect.into())),
        length,
        ("optional", optional.then_some(true.into())),
    ])
}
