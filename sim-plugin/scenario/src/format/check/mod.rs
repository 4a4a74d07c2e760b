//! The rules that span several keys, on the way from a file's tables to a [`Scenario`].

mod device;
mod expect;
mod fault;
mod program;

use std::path::{Path, PathBuf};

use crate::config::{Config, MAX_FAULTS, Schedule};

use crate::format::error::Mistake;
use crate::format::values::{At, Count, Word};
use crate::format::{Scenario, file};
pub use fault::fault;

type Result<T> = std::result::Result<T, Mistake>;

pub fn scenario(file: file::File, folder: &Path) -> Result<Scenario> {
    let mut sim = Config {
        isolation: file.isolation.as_ref().map(|mode| mode.0).unwrap_or_default(),
        seed: file.seed.as_ref().map_or(0, |seed| seed.0),
        sleepless: file.sleep.as_ref().is_some_and(|sleep| !sleep.0),
        gpu_aware_mpi: file.gpu_aware_mpi.as_ref().is_some_and(|it| it.0),
        schedule: schedule(&file, folder)?,
        ..Config::default()
    };
    if let Some(tables) = &file.device {
        sim.devices = device::devices(tables)?;
    }
    if let Some(extra) = file.fault.get(MAX_FAULTS) {
        return Err(Mistake::at(extra, format!("the limit is {MAX_FAULTS} faults")));
    }
    let count = sim.devices.len();
    sim.faults = file.fault.iter().map(|table| fault(table, count)).collect::<Result<_>>()?;
    Ok(Scenario {
        folder: folder.to_owned(),
        program: program::program(&file, folder)?,
        env: file
            .program
            .iter()
            .flat_map(|table| &table.env)
            .map(program::variable)
            .collect::<Result<_>>()?,
        sim,
        expect: expect::expect(file.expect, count)?,
        description: file.description.filter(|text| !text.trim().is_empty()),
    })
}

fn schedule(file: &file::File, folder: &Path) -> Result<Schedule> {
    match (&file.jitter, &file.replay) {
        (Some(jitter), Some(_)) => Err(Mistake::at(jitter, "give `jitter` or `replay`, not both")),
        (_, Some(path)) => {
            let full_path = std::path::absolute(folder.join(existing(path, folder)?));
            let full_path = full_path.map_err(|cause| Mistake::at(path, cause.to_string()))?;
            Ok(Schedule::Replay(full_path.display().to_string()))
        }
        (Some(jitter), _) if jitter.0 => Ok(Schedule::Varied),
        _ => Ok(Schedule::Free),
    }
}

/// A path as written, once it is known to lead somewhere from the scenario's folder.
fn existing(path: &At<Word>, folder: &Path) -> Result<PathBuf> {
    let full_path = folder.join(&path.0);
    match full_path.metadata() {
        Ok(_) => Ok(path.0.clone().into()),
        Err(cause) => {
            let neighbours = full_path.parent().and_then(|parent| parent.read_dir().ok());
            let names = neighbours.into_iter().flatten().flatten();
            let names: Vec<_> =
                names.filter_map(|entry| entry.file_name().into_string().ok()).collect();
            let name = full_path.file_name().unwrap_or_default().to_string_lossy();
            let mistake =
                Mistake::at(path, format!("cannot read {}: {cause}", full_path.display()));
            Err(mistake.suggesting(&name, names.iter().map(String::as_str)))
        }
    }
}

fn device_position(device: &Option<At<Count>>, count: usize) -> Result<Option<u32>> {
    let Some(device) = device else { return Ok(None) };
    let known = match count {
        _ if device.0 < count as u64 => return Ok(Some(device.0 as u32)),
        0 => "the scenario has no devices".to_owned(),
        1 => "the only device is 0".to_owned(),
        _ => format!("the devices are 0 to {}", count - 1),
    };
    Err(Mistake::at(device, format!("there is no device {}: {known}", device.0)))
}

/// Refuses a key that could never match, since `what` has no such thing.
fn only_if<T>(
    applies: bool,
    key: &Option<At<T>>,
    what: impl std::fmt::Display,
    thing: &str,
) -> Result<()> {
    match key {
        Some(key) if !applies => Err(Mistake::at(key, format!("`{what}` has no {thing}"))),
        _ => Ok(()),
    }
}

fn name(word: &Option<At<Word>>) -> Result<Option<String>> {
    match word {
        Some(word) if word.0.trim().is_empty() => Err(Mistake::at(word, "a name cannot be empty")),
        word => Ok(word.as_ref().map(|word| word.0.trim().to_owned())),
    }
}
