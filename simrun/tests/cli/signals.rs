//! A program under `simrun exec` gets signals, job control and its streams as if it were alone.

use std::io::{BufRead, BufReader, Lines, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

use crate::sandbox::{Sandbox, WHERE};

/// Prints its id, and then the number of each signal that it gets. Real-time signals are queued, so
/// none that comes twice is missed.
const LISTENER: &str = r#"#include <signal.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
  sigset_t heard;
  sigemptyset(&heard);
  for (int signal = 40; signal < 43; signal++) sigaddset(&heard, signal);
  sigaddset(&heard, SIGWINCH), sigaddset(&heard, SIGINT);
  sigprocmask(SIG_BLOCK, &heard, NULL);
  setlinebuf(stdout);
  printf("%d\n", getpid());
  for (;;) printf("%d\n", sigwaitinfo(&heard, NULL));
}"#;

struct Listener {
    simrun: Child,
    lines: Lines<BufReader<ChildStdout>>,
    program: Pid,
}

impl Listener {
    fn start(sandbox: &Sandbox) -> Self {
        sandbox.write("app.c", LISTENER).run("cc app.c -o app").success();
        let mut command = sandbox.command("simrun exec ./app");
        let mut simrun = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(simrun.stdout.take().unwrap()).lines();
        let mut listener = Self { program: Pid::from_child(&simrun), simrun, lines };
        listener.program = Pid::from_raw(listener.next()).unwrap();
        // Once a signal has been passed on, simrun is ready.
        listener.assert_hears_nothing_more();
        listener
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.simrun)
    }

    /// The next number, except the -1 of a wait that a stop has interrupted.
    fn next(&mut self) -> i32 {
        self.lines.by_ref().map(|line| line.unwrap().parse().unwrap()).find(|it| *it > 0).unwrap()
    }

    fn assert_hears_nothing_more(&mut self) {
        kill_process(self.id(), real_time(42)).unwrap();
        assert_eq!(self.next(), 42);
    }

    fn await_stop(&self) -> Option<i32> {
        waitpid(Some(self.id()), WaitOptions::UNTRACED).unwrap().unwrap().1.stopping_signal()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = self.simrun.kill().and_then(|()| self.simrun.wait());
    }
}

fn real_time(number: i32) -> Signal {
    // SAFETY: glibc keeps only 32 and 33 for itself.
    unsafe { Signal::from_raw_unchecked(number) }
}

#[test]
fn a_signal_arrives_once_whether_it_is_sent_to_simrun_or_to_its_group() {
    let sandbox = Sandbox::new();
    let mut listener = Listener::start(&sandbox);
    for signal in [real_time(40), Signal::WINCH, Signal::INT] {
        for send in [kill_process, kill_process_group] {
            send(listener.id(), signal).unwrap();
            assert_eq!(listener.next(), signal.as_raw());
            listener.assert_hears_nothing_more();
        }
    }
    kill_process(listener.id(), Signal::TERM).unwrap();
    assert_eq!(listener.simrun.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn simrun_stops_and_goes_on_with_the_program() {
    let sandbox = Sandbox::new();
    let mut listener = Listener::start(&sandbox);
    kill_process_group(listener.id(), Signal::TSTP).unwrap();
    assert_eq!(listener.await_stop(), Some(libc::SIGTSTP));
    kill_process_group(listener.id(), Signal::CONT).unwrap();
    listener.assert_hears_nothing_more();
    for continued in [listener.program, listener.id()] {
        kill_process(listener.program, Signal::STOP).unwrap();
        assert_eq!(listener.await_stop(), Some(libc::SIGSTOP));
        kill_process(continued, Signal::CONT).unwrap();
        listener.assert_hears_nothing_more();
    }
}

#[test]
fn the_program_dies_with_simrun_and_simrun_of_the_programs_signal() {
    let sandbox = Sandbox::new();
    let mut listener = Listener::start(&sandbox);
    listener.simrun.kill().unwrap();
    assert!(listener.lines.next().is_none());
    let status = sandbox.command("simrun exec -- sh -c 'kill -PIPE $$'").status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGPIPE));
}

#[test]
fn a_stream_that_the_program_closes_has_reached_its_end() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("simrun exec --report r.json sh -c 'exec >&-; read line'");
    let mut run = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(run.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
    assert!(run.try_wait().unwrap().is_none());
    run.wait().unwrap();
}

#[test]
fn a_debugger_that_starts_simrun_gets_the_program() {
    let sandbox = Sandbox::with_app(WHERE, "-g");
    let gdb = "gdb -batch -ex 'set breakpoint pending on' -ex 'break app.c:9' -ex run --args";
    sandbox
        .run(&format!("{gdb} {} exec ./app", crate::sandbox::SIMRUN))
        .assert_prints(0, "main () at app.c:9");
}
