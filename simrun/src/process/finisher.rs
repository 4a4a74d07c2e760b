//! A process that finishes our work if we are killed, as `mpiexec` kills all ranks when one fails.

use std::io::{self, PipeWriter, Read};

use rustix::process::{Pid, Signal, WaitOptions};

/// Dropping it dismisses the finisher, whose work is then not done.
pub struct Finisher {
    process: Pid,
    /// Only this process has it, so the finisher reads the pipe's end when we die.
    _lifeline: PipeWriter,
}

impl Finisher {
    /// Gives `state` back, and leaves a copy with a finisher that calls `finish` if we are killed.
    ///
    /// # Safety
    /// This process must have no other thread.
    pub unsafe fn start<T>(
        state: T,
        keeps_stdout: bool,
        finish: impl FnOnce(T),
    ) -> io::Result<(T, Self)> {
        let (mut watched, lifeline) = io::pipe()?;
        // SAFETY: with one thread, the child inherits no lock that is held.
        let forked = unsafe { libc::fork() };
        if forked < 0 {
            return Err(io::Error::last_os_error());
        }
        if let Some(process) = Pid::from_raw(forked) {
            return Ok((state, Self { process, _lifeline: lifeline }));
        }
        drop(lifeline);
        super::supervise::release_streams(keeps_stdout);
        // Launchers kill whole process groups.
        _ = rustix::process::setsid();
        _ = watched.read_to_end(&mut Vec::new());
        finish(state);
        std::process::exit(0)
    }
}

impl Drop for Finisher {
    fn drop(&mut self) {
        _ = rustix::process::kill_process(self.process, Signal::KILL);
        _ = rustix::process::waitpid(Some(self.process), WaitOptions::empty());
    }
}
