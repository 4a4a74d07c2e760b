//! The environment variables that a GPU obeys.

use std::str::FromStr;

use simrun_plugin_api::{Error, ErrorKind, Result};

/// The user's settings. `None` and zero leave the choice to the plugin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// `OMP_NUM_TEAMS`: the most teams of a construct with no `num_teams` clause.
    pub num_teams: Option<u32>,
    /// `OMP_TEAMS_THREAD_LIMIT`: the most threads in a team with no `thread_limit` clause.
    pub teams_thread_limit: Option<u32>,
    /// `LIBOMPTARGET_STACK_SIZE`: the bytes of each thread's stack.
    pub stack_bytes: Option<usize>,
    /// `LIBOMPTARGET_HEAP_SIZE`: the bytes behind `malloc` in kernels.
    pub heap_bytes: Option<usize>,
    /// `LIBOMPTARGET_SHARED_MEMORY_SIZE`: the least dynamic shared memory of each team.
    pub shared_bytes: u32,
    /// `LIBOMPTARGET_DEVICE_RTL_DEBUG`: which of the device runtime's own checks are on.
    pub debug_bits: u32,
    /// `LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD`: the largest allocation that is pooled, which may be zero.
    pub pool_threshold: Option<usize>,
    /// `LIBOMPTARGET_AMDGPU_STREAM_BUSYWAIT`: how long a wait for an AMD GPU spins before it sleeps.
    pub spin_microseconds: Option<u64>,
}

impl Settings {
    /// Reads the process's environment.
    pub fn from_env() -> Result<Self> {
        Self::read(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // libomp reads these two as well, and warns of a bad value that it ignores.
        let limit = |name| number(&variable, name).ok().flatten().filter(|&limit| limit > 0);
        Ok(Self {
            num_teams: limit("OMP_NUM_TEAMS"),
            teams_thread_limit: limit("OMP_TEAMS_THREAD_LIMIT"),
            stack_bytes: number(&variable, "LIBOMPTARGET_STACK_SIZE")?,
            heap_bytes: number(&variable, "LIBOMPTARGET_HEAP_SIZE")?,
            shared_bytes: number(&variable, "LIBOMPTARGET_SHARED_MEMORY_SIZE")?.unwrap_or(0),
            debug_bits: number(&variable, "LIBOMPTARGET_DEVICE_RTL_DEBUG")?.unwrap_or(0),
            pool_threshold: number(&variable, "LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD")?,
            spin_microseconds: number(&variable, "LIBOMPTARGET_AMDGPU_STREAM_BUSYWAIT")?,
        })
    }
}

fn number<T: FromStr>(variable: impl Fn(&str) -> Option<String>, name: &str) -> Result<Option<T>> {
    let Some(text) = variable(name).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    text.trim().parse().map(Some).map_err(|_| {
        let message = format!("{name} is {text:?}, which is not a whole number in its range");
        Error::new(ErrorKind::InvalidArgument, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::read(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn values_are_trimmed_and_empty_means_unset() {
        assert_eq!(with("OMP_NUM_TEAMS", " 12 ").unwrap().num_teams, Some(12));
        assert_eq!(with("OMP_NUM_TEAMS", "0"), Ok(Settings::default()));
        assert_eq!(with("LIBOMPTARGET_HEAP_SIZE", ""), Ok(Settings::default()));
    }

    #[test]
    fn a_bad_size_is_named() {
        let error = with("LIBOMPTARGET_STACK_SIZE", "lots").unwrap_err();
        assert!(error.message.starts_with("LIBOMPTARGET_STACK_SIZE is \"lots\""), "{error}");
    }
}
