//! Running other programs: in our place, or under watch with a time-out.

mod capture;
mod finisher;
pub mod interrupt;
mod supervise;

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::RwLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use simrun_sys::limits;
use tempfile::TempDir;

pub use self::capture::Capture;
pub use self::finisher::Finisher;
pub use self::supervise::{end_like, is_debugged, supervise};
use crate::text;

/// How long a test or a scenario's program may run when the user names no limit.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// How long to sleep between looks at the clock, the child and Ctrl-C while the child is quiet.
const TICK: Duration = Duration::from_millis(20);

/// How long to go on reading after the end. A process that left the group could write for ever.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// How a watched program ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It exited with this status.
    Exited(i32),
    /// This signal killed it.
    Killed(i32),
    /// It was killed by a signal that was sent to us as well, such as that of Ctrl-C.
    Interrupted(i32),
    /// It was still running after this long, and has been killed.
    TimedOut(Duration),
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.code().map_or(Self::Killed(status.signal().unwrap_or_default()), Self::Exited)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(status) => write!(f, "exit status {status}"),
            Self::Killed(signal) | Self::Interrupted(signal) => {
                match signal_hook::low_level::signal_name(signal) {
                    Some(name) => write!(f, "killed by {name}"),
                    None => write!(f, "killed by signal {signal}"),
                }
            }
            Self::TimedOut(limit) => {
                write!(f, "still running after {}", humantime::format_duration(limit))
            }
        }
    }
}

/// A watched program's ending and output.
pub struct Finished {
    /// How it ended.
    pub ending: Ending,
    /// Its standard output.
    pub stdout: Capture,
    /// Its standard error.
    pub stderr: Capture,
}

impl Finished {
    /// That of a program whose output was not captured.
    pub fn silent(ending: Ending) -> Self {
        Self { ending, stdout: Capture::default(), stderr: Capture::default() }
    }

    /// Whether it exited with status 0.
    pub fn succeeded(&self) -> bool {
        self.ending == Ending::Exited(0)
    }

    /// Both streams, indented for a report.
    pub fn quoted(&self) -> String {
        text::quoted("stdout", &self.stdout.text()) + &text::quoted("stderr", &self.stderr.text())
    }
}

/// Becomes `command`, or returns the status for not starting it.
pub fn replace_with(command: &mut Command) -> ExitCode {
    interrupt::die_if_interrupted();
    let cause = command.exec();
    NotStarted::new(command, cause).report()
}

/// Runs `command` to its end, with our own input and output.
pub fn run(command: &mut Command) -> Result<ExitStatus> {
    interrupt::check()?;
    command.status().map_err(limits::explain).with_context(|| cannot_run(command))
}

/// Why a program that was to run in our place did not start.
pub struct NotStarted {
    error: anyhow::Error,
    status: u8,
}

impl NotStarted {
    pub fn new(command: &Command, cause: io::Error) -> Self {
        let status = match cause.kind() {
            io::ErrorKind::NotFound => 127,
            // The machine is at fault, not the program.
            io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory => crate::BAD_INPUT,
            _ => 126,
        };
        Self {
            error: anyhow::Error::new(limits::explain(cause)).context(cannot_run(command)),
            status,
        }
    }

    /// Says why, and gives the status that a shell would.
    pub fn report(self) -> ExitCode {
        text::report_error(&self.error);
        ExitCode::from(self.status)
    }
}

/// Runs `command` with no input until it ends or `limit` passes, then kills its process group.
pub fn watch(command: &mut Command, limit: Duration) -> Result<Finished> {
    watch_into(command, limit, Default::default(), |_| false)
}

/// As [`watch`], with the captures for standard output and error given. After the command has ended,
/// its group lives on for as long as `has_stragglers` says, given the time since then.
pub fn watch_into(
    command: &mut Command,
    limit: Duration,
    captures: [Capture; 2],
    has_stragglers: impl Fn(Duration) -> bool,
) -> Result<Finished> {
    interrupt::defer();
    interrupt::check()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut group =
        Group::spawn(command).map_err(limits::explain).with_context(|| cannot_run(command))?;
    let start = Instant::now();
    let pipes: [Option<OwnedFd>; 2] =
        [group.leader.stdout.take().map(Into::into), group.leader.stderr.take().map(Into::into)];
    let mut streams = Streams { pipes: pipes.map(|pipe| pipe.map(File::from)), captures };

    let mut pause = TICK / 512;
    let mut next_pause = || {
        pause = TICK.min(pause * 2);
        pause
    };
    let timed_out = loop {
        interrupt::check()?;
        if group.leader_has_exited()? {
            break false;
        }
        if start.elapsed() >= limit {
            break true;
        }
        // Closed pipes mostly mean that the exit is a moment away.
        let is_open = streams.pipes.iter().any(Option::is_some);
        streams.read(if is_open { TICK } else { next_pause() })?;
    };
    let exit = Instant::now();
    while !timed_out && has_stragglers(exit.elapsed()) {
        interrupt::check()?;
        streams.read(next_pause())?;
    }
    let status = group.end()?;
    let end = Instant::now();
    while streams.read(Duration::ZERO)? && end.elapsed() < DRAIN_TIME {}

    let ending = match status.into() {
        Ending::Killed(_) if timed_out => Ending::TimedOut(limit),
        ending => ending,
    };
    let [stdout, stderr] = streams.captures;
    Ok(Finished { ending, stdout, stderr })
}

/// A temporary folder that goes away even after Ctrl-C.
pub fn scratch_folder() -> Result<TempDir> {
    interrupt::defer();
    let parent = std::path::absolute(std::env::temp_dir())?;
    TempDir::with_prefix_in("simrun-", parent).context("cannot make a temporary folder")
}

pub fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", Path::new(command.get_program()).display())
}

/// A child's standard output and error. A pipe is `None` after its end.
struct Streams {
    pipes: [Option<File>; 2],
    captures: [Capture; 2],
}

impl Streams {
    /// Waits up to `timeout` for either pipe, reads what is there, and says whether anything was.
    fn read(&mut self, timeout: Duration) -> Result<bool> {
        let open = self.pipes.iter().flatten();
        let mut polled: Vec<_> = open.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let timeout = Timespec::try_from(timeout)?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&timeout)))?;
        let ready: Vec<bool> = polled.iter().map(|pipe| !pipe.revents().is_empty()).collect();

        let open = self.pipes.iter_mut().zip(&mut self.captures).filter(|(pipe, _)| pipe.is_some());
        for ((slot, capture), is_ready) in open.zip(&ready) {
            let (Some(pipe), true) = (&mut *slot, is_ready) else { continue };
            let mut buffer = [0; 64 << 10];
            match pipe.read(&mut buffer)? {
                0 => *slot = None,
                length => capture.push(&buffer[..length]).context("cannot keep the output")?,
            }
        }
        Ok(ready.contains(&true))
    }
}

// A child and all that it starts, as one process group that cannot outlive its owner.

/// A child that is forked while a file is open for writing keeps anyone from running that file.
static FORKING: RwLock<()> = RwLock::new(());

/// Writes a new file that can be run at once, whatever other threads are starting.
pub fn write_executable(path: &Path, content: &[u8]) -> io::Result<()> {
    let _no_forks = FORKING.write();
    OpenOptions::new().write(true).create_new(true).mode(0o700).open(path)?.write_all(content)
}

pub struct Group {
    pub leader: Child,
    has_ended: bool,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // If we are killed outright, at least the leader goes with us.
        let die_with_parent = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(die_with_parent) };
        let _forking = FORKING.read();
        Ok(Self { leader: command.process_group(0).spawn()?, has_ended: false })
    }

    /// Whether the leader is done. It stays a zombie, so that the group's number stays ours.
    pub fn leader_has_exited(&self) -> io::Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(process::waitid(WaitId::Pid(Pid::from_child(&self.leader)), options)?.is_some())
    }

    /// Kills whatever is left, and gives the leader's status.
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.has_ended, true) {
            _ = process::kill_process_group(Pid::from_child(&self.leader), Signal::KILL);
            // The leader may have moved to another group.
            _ = self.leader.kill();
        }
        self.leader.wait()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        _ = self.end();
    }
}
