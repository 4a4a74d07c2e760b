//! Running a program as if in our place, while we stay to act after its end.
//!
//! The program stays in our process group, so the terminal and job control reach it directly. A signal
//! that is sent to our process alone is passed on. One that is sent to the whole group must not be, or
//! the program would get it twice, and nothing in a signal says which of the two it is. So a second,
//! idle child waits in the group: a signal that has reached that one too was the group's.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::ptr::null_mut;
use std::time::Duration;

use libc::{SIGCHLD, SIGCONT, sigset_t};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use simrun_sys::process::Status;

use super::Ending;

fn set_of(signal: Option<i32>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signal.map(|signal| libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Runs `command` on our streams, and passes our signals on to it. It is killed if we are.
pub fn supervise(command: &mut Command, keeps_stdout: bool) -> io::Result<Ending> {
    let (mut all, mut before) = (set_of(None), set_of(None));
    // SAFETY: the sets are valid, and the child makes only system calls before its `exec`.
    unsafe {
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        // If it were ignored, the child's status would be lost.
        let on_child = libc::signal(SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            libc::signal(SIGCHLD, on_child);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    let program = Pid::from_child(&command.spawn()?);
    release_streams(keeps_stdout);
    // Without it, as under a tight limit on processes, the group's signals merely arrive twice.
    let mut sentinel = Sentinel::start(program).ok();
    let mut received = Vec::new();
    loop {
        let status = process::waitpid(Some(program), WaitOptions::NOHANG | WaitOptions::UNTRACED)?;
        let status = status.map(|(_, status)| status);
        if let Some(signal) = status.and_then(|status| status.stopping_signal()) {
            stop_with(signal, sentinel.as_mut());
        } else if let Some(signal) = status.and_then(|status| status.terminating_signal()) {
            let was_sent = received.contains(&signal) || take_if_pending(signal);
            return Ok(if was_sent { Ending::Interrupted(signal) } else { Ending::Killed(signal) });
        } else if let Some(status) = status.and_then(|status| status.exit_status()) {
            return Ok(Ending::Exited(status));
        }
        let mut info = MaybeUninit::uninit();
        // SAFETY: a signal fills `info`, and the program keeps its id until it has been waited for.
        unsafe {
            let signal @ 1.. = libc::sigwaitinfo(&all, info.as_mut_ptr()) else { continue };
            let (code, sender) =
                (info.assume_init().si_code, Pid::from_raw(info.assume_init().si_pid().max(0)));
            let is_own = sentinel.as_ref().is_some_and(|it| sender == Some(it.process));
            if signal == SIGCHLD && code > 0 || is_own {
                continue;
            }
            let was_to_group = sentinel.as_mut().map_or(code > 0, |it| it.has_got(signal));
            let is_in_group = process::getpgid(Some(program)) == Ok(process::getpgrp());
            if sender == Some(program) {
                // It means its parent, which would have been ours.
                if !was_to_group {
                    libc::kill(libc::getppid(), signal);
                }
                continue;
            }
            if !received.contains(&signal) {
                received.push(signal);
            }
            if !(was_to_group && is_in_group) {
                libc::kill(program.as_raw_pid(), signal);
            }
        }
    }
}

/// Lets go of the files that the program has inherited. Whoever is at the other end of a pipe then sees
/// when the program closes it.
pub(super) fn release_streams(keeps_stdout: bool) {
    if let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
        _ = rustix::stdio::dup2_stdin(&nothing);
        if !keeps_stdout {
            _ = rustix::stdio::dup2_stdout(&nothing);
        }
    }
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let open: Vec<i32> =
        open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|it| *it > libc::STDERR_FILENO) {
        // SAFETY: each file that this process has opened is marked to close on `exec`. The others are
        // inherited, and nothing here owns them.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
}

/// Takes a blocked signal, and says whether it had come.
fn take_if_pending(signal: i32) -> bool {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the set and the time are valid.
    unsafe { libc::sigtimedwait(&set_of(Some(signal)), null_mut(), &at_once) == signal }
}

/// Lets a blocked signal have its default effect on this process.
fn act_on(signal: i32) {
    // SAFETY: the set is valid. A signal that is pending already is not raised a second time.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        take_if_pending(signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(Some(signal)), null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(Some(signal)), null_mut());
    }
}

/// Stops as the program has, so that the shell sees the job stop.
fn stop_with(signal: i32, sentinel: Option<&mut Sentinel>) {
    match sentinel {
        Some(sentinel) => {
            sentinel.ask(Sentinel::WAKE_US);
            act_on(signal);
            sentinel.has_got(signal);
        }
        // Nobody would wake us if only the program were continued.
        None if signal == libc::SIGSTOP => {}
        None => act_on(signal),
    }
}

/// The idle child in our process group. It has every signal blocked.
struct Sentinel {
    process: Pid,
    line: UnixStream,
}

impl Sentinel {
    /// Asks it to continue us as soon as the program goes on. Any other question is a signal's number.
    const WAKE_US: u8 = 0;

    fn start(program: Pid) -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        // SAFETY: a command that supervises a program has no other thread.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                drop(line);
                // `pkill simrun` is not meant for the whole group.
                _ = rustix::thread::set_name(c"group-signals");
                _ = Self::answer(theirs, program);
                // SAFETY: this process has nothing of its own to clean up.
                unsafe { libc::_exit(0) }
            }
            id => Ok(Self { process: Pid::from_raw(id).ok_or(io::ErrorKind::Other)?, line }),
        }
    }

    fn answer(mut line: UnixStream, program: Pid) -> io::Result<()> {
        let is_stopped = |pid: u32| Status::of(pid).is_some_and(|status| status.is_stopped);
        let (supervisor, mut question) = (std::os::unix::process::parent_id(), [0]);
        loop {
            match line.read(&mut question) {
                Ok(0) => return Ok(()),
                Ok(_) => {
                    let is_watching = question[0] == Self::WAKE_US;
                    line.set_read_timeout(is_watching.then_some(Duration::from_millis(50)))?;
                    line.write_all(
                        &[(!is_watching && take_if_pending(question[0].into())).into()],
                    )?;
                }
                Err(_) if is_stopped(supervisor) && !is_stopped(program.as_raw_pid() as u32) => {
                    // SAFETY: the call has no preconditions.
                    unsafe { libc::kill(supervisor as i32, SIGCONT) };
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether this signal has reached it too.
    fn has_got(&mut self, signal: i32) -> bool {
        // It cannot answer while it is stopped, as it is if the whole group was and only we go on.
        if Status::of(self.process.as_raw_pid() as u32).is_some_and(|status| status.is_stopped) {
            _ = process::kill_process(self.process, Signal::CONT);
            self.ask(SIGCONT as u8);
        }
        self.ask(signal as u8)
    }

    fn ask(&mut self, question: u8) -> bool {
        let mut answer = [0];
        _ = self.line.write_all(&[question]).and_then(|()| self.line.read_exact(&mut answer));
        answer[0] != 0
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        _ = process::kill_process(self.process, Signal::KILL);
        _ = process::waitpid(Some(self.process), WaitOptions::empty());
    }
}

/// Ends as a supervised program did: with its status, or by its signal.
pub fn end_like(ending: Ending) -> ExitCode {
    match ending {
        Ending::Exited(status) => ExitCode::from(status as u8),
        Ending::Killed(signal) | Ending::Interrupted(signal) => {
            // Our core file would replace the program's.
            _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            act_on(signal);
            ExitCode::from(128 + signal as u8)
        }
        Ending::TimedOut(_) => ExitCode::FAILURE,
    }
}

/// Whether a debugger has started us. It would lose a program that ran as our child.
pub fn is_debugged() -> bool {
    let tracer = simrun_sys::process::tracer().and_then(Status::of);
    tracer.is_some_and(|tracer| ["gdb", "lldb"].iter().any(|name| tracer.name.contains(name)))
}
