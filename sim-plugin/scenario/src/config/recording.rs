//! The order of a run's device operations, in a file that users keep.

use std::collections::BTreeMap;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Config, ConfigError, Step};

/// The most bytes that a recording may have: 1 GiB.
pub const MAX_RECORDING_SIZE: u64 = 1 << 30;

const FORMAT: &str = "simrun-recording";
const VERSION: u64 = 1;

/// A run's settings, and the order of its steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    /// Its devices, faults and seed.
    pub config: Config,
    /// The variables that were set for the program.
    pub env: BTreeMap<String, String>,
    /// The steps of each MPI rank. A process without a rank counts as 0.
    pub ranks: BTreeMap<u32, Vec<Step>>,
}

/// Why a recording cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file is over [`MAX_RECORDING_SIZE`].
    #[error("it is larger than the limit of 1 GiB")]
    TooLarge,
    /// It is not JSON of the right shape.
    #[error("it is not a recording, or is damaged: {0}")]
    Json(serde_json::Error),
    /// Its `format` key has this other value.
    #[error("its format is {0:?}, not {FORMAT:?}")]
    Format(String),
    /// Its `version` key has this other value.
    #[error("it is a recording of version {0}, and this simrun reads version {VERSION}")]
    Version(u64),
    /// Its settings are over a limit.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// It sets a variable with this name, which no environment can hold.
    #[error("{0:?} cannot be set in a program's environment")]
    Variable(String),
}

/// The keys that every version has.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "a recording")]
struct Label {
    format: String,
    version: u64,
}

impl Recording {
    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<Self, RecordingError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_RECORDING_SIZE {
            return Err(RecordingError::TooLarge);
        }
        let mut bytes = Vec::new();
        file.take(MAX_RECORDING_SIZE).read_to_end(&mut bytes)?;
        Self::from_bytes(&bytes)
    }

    /// Checks a file's content.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, RecordingError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice(bytes).map_err(RecordingError::Json)? {
            Label { format, .. } if format != FORMAT => return Err(RecordingError::Format(format)),
            Label { version: VERSION, .. } => {}
            Label { version, .. } => return Err(RecordingError::Version(version)),
        }
        let recording: Self = serde_json::from_slice(bytes).map_err(RecordingError::Json)?;
        recording.config.check()?;
        let is_bad = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        match recording.env.iter().find(is_bad) {
            Some((name, _)) => Err(RecordingError::Variable(name.clone())),
            None => Ok(recording),
        }
    }

    /// The content of its file.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Labelled<'a> {
            #[serde(flatten)]
            label: Label,
            #[serde(flatten)]
            recording: &'a Recording,
        }
        let label = Label { format: FORMAT.into(), version: VERSION };
        serde_json::to_string(&Labelled { label, recording: self }).expect("it has a JSON form")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Action, Op, StepKind};

    #[test]
    fn a_recording_is_read_back_unless_its_label_is_foreign() {
        let action = Action {
            construct: Some(0),
            device: 1,
            kind: StepKind::Op(Op::Fill),
            name: "x".into(),
            size: 8,
        };
        let ranks = [(2, vec![Step { action, thread: Some(9), overlaps: true, gap: 3 }])].into();
        let recording = Recording { config: Config::default(), env: BTreeMap::new(), ranks };
        assert_eq!(Recording::from_bytes(recording.to_json().as_bytes()).unwrap(), recording);

        let cause = |json: &str| Recording::from_bytes(json.as_bytes()).unwrap_err().to_string();
        assert_eq!(
            cause(r#"{"format": "simrun-recording", "version": 2, "ranks": 0}"#),
            "it is a recording of version 2, and this simrun reads version 1"
        );
        assert!(cause(r#"{"format": "other", "version": 1}"#).contains("\"other\""));
        assert!(cause(&recording.to_json()[..80]).contains("damaged"));
    }
}
