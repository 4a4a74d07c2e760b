//! The options of `simrun test`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::builder::Flags;
use crate::commands::options::{Shard, parse_timeout};
use crate::environment::DeviceOptions;
use crate::findings::{ExportOptions, SuppressOption};

#[derive(clap::Args)]
pub struct Options {
    /// C, C++ and Fortran files, or folders to search; a folder with a build.sh is one test
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    /// Extra compiler flags
    #[arg(value_name = "FLAG", last = true)]
    flags: Vec<OsString>,
    /// Extra compiler flags for C only, in one argument
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    cflags: Vec<Words>,
    /// Extra compiler flags for C++ only, in one argument
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    cxxflags: Vec<Words>,
    /// Extra compiler flags for Fortran only, in one argument
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    fflags: Vec<Words>,
    /// How many tests to work on at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    pub jobs: Option<NonZeroUsize>,
    /// Run only the Ith of N equal parts, counting from 1
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    pub shard: Shard,
    /// How long a test may run [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// How long a test may take to compile [default: 2min]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub compile_timeout: Option<Duration>,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Keep each test's executable, as DIR/TEST/main
    #[arg(long, value_name = "DIR")]
    pub keep: Option<PathBuf>,
    #[command(flatten)]
    pub exports: ExportOptions,
    #[command(flatten)]
    pub suppress: SuppressOption,
    #[command(flatten)]
    pub devices: DeviceOptions,
}

impl Options {
    /// The user's compiler flags, after `first`, which they can so override.
    pub fn flags_after(&self, first: &[OsString]) -> Flags {
        let with = |own: &[Words]| {
            let own = own.iter().flat_map(|words| &words.0).map(Into::into);
            first.iter().chain(&self.flags).cloned().chain(own).collect()
        };
        Flags { c: with(&self.cflags), cxx: with(&self.cxxflags), fortran: with(&self.fflags) }
    }
}

/// One argument, split as a shell would.
#[derive(Clone)]
struct Words(Vec<String>);

impl FromStr for Words {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        shlex::split(text).map(Self).ok_or("a quote is not closed")
    }
}
