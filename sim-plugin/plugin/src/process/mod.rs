//! A device's own process, as the program sees it.

mod ending;
mod exit;
mod monitor;
mod output;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use simrun_events::findings::RawFinding;
use simrun_plugin_api::{Error, ErrorKind, Result};
use simrun_sim_channel::{Channel, Client, Command, LastWords, outcome_of};
use simrun_sim_executor::crash::Cause;
use simrun_sim_executor::{Reply, Request};

use crate::memory::Memory;
use crate::{cannot, findings, lock};
use ending::{Ending, Life};
use monitor::Plan;
use output::Output;

pub struct DeviceProcess {
    client: Client,
    life: Arc<Life>,
    /// Held by the thread that has the channel's parcel.
    parcel: Mutex<()>,
    /// Why it ended, once that has been put in words.
    explanation: OnceLock<String>,
    /// Whether any image has code that could print. Looking for output after a launch takes system calls.
    may_print: AtomicBool,
}

/// A file of memory, and the address at which the device maps it.
type Region<'a> = (BorrowedFd<'a>, usize);

impl DeviceProcess {
    /// Starts the process, and waits until it answers.
    pub fn start(executable: &Path, arena: Region<'_>, pool: Region<'_>) -> Result<Arc<Self>> {
        let (channel, file) = Channel::create().map_err(cannot("make the device's channel"))?;
        let channel = Arc::new(channel);
        let (output, [stdout, stderr]) =
            Output::new().map_err(cannot("make the device's pipes"))?;
        let files = [stdout.as_fd(), stderr.as_fd(), file.as_fd(), arena.0, pool.0];
        let plan = Plan::new(executable, files, [arena.1, pool.1]);
        let life =
            Life::begin(plan, Arc::clone(&channel), output).map_err(cannot("start a thread"))?;
        exit::end_with_program(&life);
        let (parcel, explanation, may_print) = Default::default();
        let process = Self { client: Client::new(channel), life, parcel, explanation, may_print };
        match process.call(Command::Ping) {
            Ok(_) => {
                process.life.follow_output().map_err(cannot("start a thread"))?;
                Ok(Arc::new(process))
            }
            Err(Error { message, .. }) => {
                let cause = format!("cannot start {}: {message}", executable.display());
                Err(Error::new(ErrorKind::Failed, cause))
            }
        }
    }

    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        if self.life.is_over() { Err(self.loss()) } else { Ok(()) }
    }

    /// Sends a command. The outer error says that the process has ended, perhaps in the middle of it.
    #[inline]
    pub fn call(&self, command: Command<'_>) -> Result<io::Result<()>> {
        self.client.call(command).map(outcome_of).map_err(|_| self.loss())
    }

    /// Notes that an image is about to be loaded whose code could print.
    pub fn expect_output(&self) {
        self.may_print.store(true, Ordering::Relaxed);
    }

    /// Writes out what the code that has just run has printed.
    #[inline]
    pub fn flush_output(&self) {
        if self.may_print.load(Ordering::Relaxed) {
            self.life.output.flush();
        }
    }

    /// Sends a request to the device's loader.
    pub fn request(&self, request: &Request, image: &[u8]) -> Result<Reply> {
        let _parcel = lock(&self.parcel);
        let channel = self.client.channel();
        let send = || {
            // SAFETY: this thread has the parcel.
            unsafe { channel.write_parcel(&[&serde_json::to_vec(request)?, image]) }
        };
        if let Err(cause) = send() {
            return Ok(Err(cause.to_string()));
        }
        let answered = self.call(Command::Parcel)?;
        self.flush_output();
        // SAFETY: this thread has the parcel again.
        let reply =
            answered.and_then(|()| Ok(serde_json::from_slice(&unsafe { channel.parcel() }?)?));
        reply.map_err(cannot("talk to the device process"))
    }

    /// Turns the loss of the process, while it may have been running the program's code, into a fault
    /// of that code, and says what the address was that it crashed on.
    #[cold]
    pub fn explain(&self, error: Error, memory: &Memory) -> Error {
        if error.kind != ErrorKind::Lost {
            return error;
        }
        let explanation = self.explanation.get_or_init(|| {
            let (channel, cause) = (self.client.channel(), error.message);
            let words = channel.last_words();
            let address = words.map(|it| it.address).filter(|it| *it != LastWords::NO_ADDRESS);
            let verb = Cause::VERBS.into_iter().find(|verb| cause.contains(verb));
            let access = verb.zip(address).map(|(verb, at)| (verb, at, memory.place(at)));
            // Being killed from outside, or running out of threads, is no mistake of the program's.
            let is_crash = words
                .map_or(matches!(self.life.wait(), Ending::Killed(libc::SIGSEGV)), |it| {
                    it.is_crash != 0
                });
            if is_crash {
                let stack = channel.last_stack().frames();
                findings::note_cause(|| RawFinding { stack, ..findings::crash(&cause, access) });
            }
            access.map(|(.., place)| format!("{cause}, which is {place}")).unwrap_or(cause)
        });
        Error::new(ErrorKind::KernelFault, explanation)
    }

    #[cold]
    fn loss(&self) -> Error {
        exit::wait_if_program_is_ending();
        let ending = self.life.wait();
        self.life.output.flush();
        let cause = match (self.explanation.get(), self.client.channel().last_words()) {
            (Some(explanation), _) => format!("the device was lost earlier: {explanation}"),
            (None, Some(words)) => String::from_utf8_lossy(words.text.as_bytes()).into_owned(),
            (None, None) => ending.to_string(),
        };
        Error::new(ErrorKind::Lost, cause)
    }
}

impl Drop for DeviceProcess {
    fn drop(&mut self) {
        self.life.ask_to_end();
        self.life.ensure_end();
    }
}
