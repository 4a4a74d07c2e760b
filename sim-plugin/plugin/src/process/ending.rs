//! The life of a device process, and how it ends.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use simrun_sim_channel::{Channel, spawn};

use super::monitor::{Plan, Report};
use super::output::Output;
use crate::lock;
use simrun_sys::fork::Generation;

/// How long a process that was asked to end has for writing out its files.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// It could not be started, for this error number.
    NotStarted(i32),
    Exited(i32),
    Killed(i32),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotStarted(error) => simrun_sys::limits::explain(io::Error::from_raw_os_error(error)).fmt(f),
            Self::Exited(status) => write!(f, "the device process exited with status {status}"),
            // The device's handler reports any other SIGSEGV, but needs some stack to run on.
            Self::Killed(libc::SIGSEGV) => f.write_str(
                "the kernel crashed with SIGSEGV: a team thread overflowed its stack, whose size OMP_STACKSIZE sets",
            ),
            Self::Killed(libc::SIGKILL) => f.write_str(
                "the device process was killed by SIGKILL, by another process or for lack of memory",
            ),
            Self::Killed(signal) => {
                // SAFETY: the C library describes any number.
                let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
                write!(f, "the device process was killed by signal {signal} ({name})")
            }
        }
    }
}

pub struct Life {
    pub generation: Generation,
    channel: Arc<Channel>,
    pub output: Arc<Output>,
    report: Report,
    over: AtomicBool,
    ending: Mutex<Option<Ending>>,
    ended: Condvar,
}

impl Life {
    /// Starts the process from a thread that lives as long as it does, and closes the channel after it.
    pub fn begin(plan: Plan, channel: Arc<Channel>, output: Arc<Output>) -> io::Result<Arc<Self>> {
        let (report, over, ending, ended) = Default::default();
        let life = Arc::new(Self {
            generation: Generation::current(),
            channel,
            output,
            report,
            over,
            ending,
            ended,
        });
        let watched = Arc::clone(&life);
        spawn(c"simrun-watch", move || {
            let ending = plan.run(&watched.report);
            *lock(&watched.ending) = Some(ending);
            watched.over.store(true, Ordering::Release);
            watched.ended.notify_all();
            watched.channel.close();
        })?;
        Ok(life)
    }

    /// Has the output of a process that has answered copied for as long as it lives.
    pub fn follow_output(&self) -> io::Result<()> {
        self.output.follow(self.report.device())
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.over.load(Ordering::Acquire)
    }

    /// Waits until the process is gone.
    pub fn wait(&self) -> Ending {
        let mut ending = lock(&self.ending);
        loop {
            match *ending {
                Some(ending) => return ending,
                None => ending = self.ended.wait(ending).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    pub fn ask_to_end(&self) {
        self.channel.close();
    }

    /// Waits until the process is gone, and kills it if it takes too long.
    pub fn ensure_end(&self) {
        drop(self.ended.wait_timeout_while(lock(&self.ending), GRACE, |ending| ending.is_none()));
        self.report.kill_device();
        self.wait();
        self.output.flush();
    }
}
