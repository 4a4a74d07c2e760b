//! Scenario files: a program, the virtual devices that it meets, and what should come of it.
//!
//! `docs/scenarios.md` describes the format. [`Scenario::load`] reads a file and checks all of it.

mod check;
mod draft;
mod error;
mod expect;
mod file;
mod profile;
mod schema;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::draft::{Draft, describe_fault};
pub use self::error::Error;
use self::error::Mistake;
pub use self::expect::{EventKind, Exit, Expect, Finding, Output, Pattern};
pub use self::schema::schema;
pub use self::values::parse_duration;
use crate::config::{Config, Fault, MAX_DEVICES};

/// The most libraries that a program may have.
pub const MAX_LIBRARIES: usize = 64;

/// The most bytes that a scenario file may have: 1 MiB.
pub const MAX_FILE_SIZE: u64 = 1 << 20;

/// A checked scenario.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scenario {
    /// What it shows, in a line.
    pub description: Option<String>,
    /// The folder of its file, where relative paths start.
    pub folder: PathBuf,
    /// What it runs. A file that only sets up devices for `simrun exec` has none.
    pub program: Option<Program>,
    /// Variables for the program's environment.
    pub env: BTreeMap<String, String>,
    /// The devices and their faults.
    pub sim: Config,
    /// What should come of the run.
    pub expect: Expect,
}

/// A scenario's program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// Where its code comes from.
    pub code: Code,
    /// Its arguments.
    pub args: Vec<String>,
    /// The folder to run in, if it is not [`Scenario::folder`], to which it is relative.
    pub directory: Option<PathBuf>,
    /// How long it may run, if the file says.
    pub timeout: Option<Duration>,
}

/// Where a program's code comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Code {
    /// Something to compile.
    Source(Source),
    /// An executable: a name to find on `PATH`, or a path relative to [`Scenario::folder`].
    Command(String),
}

/// A program's source, and its libraries.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The source, relative to [`Scenario::folder`]. It exists.
    pub path: PathBuf,
    /// Extra compiler flags, for the libraries too.
    pub flags: Vec<String>,
    /// Each library, after those that it needs.
    pub libraries: Vec<Library>,
}

/// A shared library to build beside a program, as `libNAME.so`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Library {
    /// Its name.
    pub name: String,
    /// Its source, relative to [`Scenario::folder`]. It exists.
    pub path: PathBuf,
    /// Compiler flags for it alone.
    pub flags: Vec<String>,
    /// The names of the libraries that it is linked to.
    pub needs: Vec<String>,
    /// Whether the program is linked to it.
    pub is_linked: bool,
}

impl Scenario {
    /// Reads and checks a scenario file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::of_file(path, cause))?;
        Self::from_bytes(&bytes, path)
    }

    /// Checks the content of the scenario file at `path`.
    pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        if bytes.len() as u64 > MAX_FILE_SIZE {
            return Err(Error::of_file(path, "it is larger than the limit of 1 MiB"));
        }
        let text = str::from_utf8(bytes)
            .map_err(|_| Error::of_file(path, "it is not UTF-8 text; save it as UTF-8"))?;
        Self::parse(text, path)
    }

    /// Checks the text of the scenario file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        // Expected texts that span lines must not depend on the editor's line ends.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        toml::from_str(&text)
            .map_err(|error| Mistake::of_toml(error).noting_lookalikes(&text))
            .and_then(|file| check::scenario(file, folder.unwrap_or(Path::new("."))))
            .map_err(|mistake| Error::in_text(path, text, mistake))
    }
}

/// Reads the keys of a `[[fault]]` table from `key=value,…`. The effect is `fail` unless given.
pub fn parse_fault(text: &str) -> Result<Fault, String> {
    let mut table = toml::Table::new();
    for pair in text.split(',') {
        let (key, value) =
            pair.split_once('=').ok_or("expected KEY=VALUE,…, such as op=alloc,nth=2")?;
        if table.insert(key.trim().into(), value.trim().trim_matches('"').into()).is_some() {
            return Err(format!("`{}` is given twice", key.trim()));
        }
    }
    table.entry("effect").or_insert("fail".into());
    (toml::from_str(&table.to_string()).map_err(Mistake::of_toml))
        .and_then(|fault| check::fault(&fault, MAX_DEVICES))
        .map_err(Mistake::in_one_line)
}
