//! A file that is written after a run, and that no other rank or run writes at the same time.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::outputs::{for_this_rank, is_special, tagged};

pub struct Output {
    path: PathBuf,
    file: File,
}

impl Output {
    /// Opens the file before the run, so that a bad path costs no run. It keeps its content until
    /// `write`.
    pub fn claim(asked: &Path) -> Result<Self> {
        let own = for_this_rank(asked);
        let (mut path, mut number) = (own.clone(), 1);
        loop {
            let file = File::options().write(true).create(true).truncate(false).open(&path);
            let file = file.with_context(|| format!("cannot write {}", path.display()))?;
            // A file system that has no locks leaves it to the rank to keep files apart.
            if is_special(&path) || !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                if number > 1 {
                    let (taken, path) = (own.display(), path.display());
                    eprintln!(
                        "simrun: warning: another run is writing {taken}, so this one writes {path}"
                    );
                }
                return Ok(Self { path, file });
            }
            number += 1;
            path = tagged(&own, &number.to_string());
        }
    }

    /// Replaces the file's content. `write` must flush.
    pub fn write(&self, write: impl FnOnce(BufWriter<&File>) -> io::Result<()>) -> Result<()> {
        let replace = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            write(BufWriter::with_capacity(1 << 16, &self.file))
        };
        replace().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
