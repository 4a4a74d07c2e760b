//! The process in which a virtual device runs its kernels. The plugin starts it.
//!
//! Its arguments are its parent's process id, and the addresses at which to map the arena and the pool.
//! It finds those, and its channel, as open descriptors.

mod environment;
mod signals;

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use simrun_sim_channel::{Access, Channel, Command, LastWords, Mapping, Text, descriptor};
use simrun_sim_channel::{serve, status_of};
use simrun_sim_executor::{Kernel, Loader, Reply, Request, flush_output};

/// What the lanes' threads and the signal handler share.
struct Device {
    channel: Arc<Channel>,
    loader: Loader,
    _memory: [Mapping; 2],
}

static DEVICE: OnceLock<Device> = OnceLock::new();

fn main() -> ExitCode {
    let numbers = std::env::args_os().skip(1).map(|word| word.to_str()?.parse().ok());
    let Some(&[parent, arena, pool]) = numbers.collect::<Option<Vec<usize>>>().as_deref() else {
        eprintln!("simrun-device is a part of Simrun's virtual device, and only that starts it");
        return ExitCode::from(2);
    };
    // The parent may have ended before the request was made.
    let orphaned = set_parent_process_death_signal(Some(Signal::KILL)).is_err()
        || getppid().is_none_or(|pid| pid.as_raw_pid() as usize != parent);
    if orphaned {
        return ExitCode::FAILURE;
    }
    let channel = match Channel::open(inherited(descriptor::CHANNEL).as_fd()) {
        Ok(channel) => Arc::new(channel),
        Err(error) => {
            eprintln!("simrun: error: the device process cannot open its channel: {error}");
            return ExitCode::FAILURE;
        }
    };
    if let Err(error) = run(&channel, arena, pool) {
        let text = Text::new(format_args!("the device process failed: {error}"));
        channel.leave_last_words(&LastWords { text, address: LastWords::NO_ADDRESS, is_crash: 0 });
        return ExitCode::FAILURE;
    }
    // SAFETY: neither call has preconditions. Exit handlers would pull libomp from under running kernels.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(0)
    }
}

fn run(channel: &Arc<Channel>, arena: usize, pool: usize) -> io::Result<()> {
    let _memory =
        [map(descriptor::ARENA, arena, Access::None)?, map(descriptor::POOL, pool, Access::Full)?];
    let loader = Loader::in_device_process()?;
    let device = DEVICE.get_or_init(|| Device { channel: Arc::clone(channel), loader, _memory });
    environment::buffer_output_by_line();
    environment::spare_address_space();
    signals::catch_crashes();
    serve(channel, |command| device.handle(command))
}

fn inherited(descriptor: i32) -> OwnedFd {
    // SAFETY: the plugin opened it for this process, and each is taken once.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

fn map(descriptor: i32, address: usize, access: Access) -> io::Result<Mapping> {
    let mapping = Mapping::shared(address, inherited(descriptor).as_fd(), access)?;
    if mapping.start() != address {
        return Err(io::Error::other(format!("the addresses from {address:#x} are taken")));
    }
    Ok(mapping)
}

impl Device {
    fn handle(&self, command: Command<'_>) -> u64 {
        // SAFETY: this process exists to do what the plugin says, with memory that the plugin manages.
        status_of(unsafe {
            match command {
                Command::Ping => Ok(()),
                Command::Protect(protection) => protection.apply(),
                Command::Parcel => self.answer_parcel(),
                Command::Launch { kernel, teams, threads, shared_bytes, arguments } => {
                    let outcome = Kernel(kernel).run(teams, threads, shared_bytes, arguments);
                    flush_output();
                    outcome
                }
            }
        })
    }

    /// The parcel is a request as JSON, followed by the image if there is one.
    ///
    /// # Safety
    /// Only for `Command::Parcel`.
    unsafe fn answer_parcel(&self) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let parcel = unsafe { self.channel.parcel() }?;
        let mut values = serde_json::Deserializer::from_slice(&parcel).into_iter::<Request>();
        let request = values.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        if let Request::Load(load) = &request {
            environment::apply_device_settings(load.device_number);
        }
        // SAFETY: the plugin keeps the loader's contract, and the parcel is no longer read.
        unsafe {
            let reply: Reply = self.loader.handle(request, &parcel[values.byte_offset()..]);
            self.channel.write_parcel(&[&serde_json::to_vec(&reply)?])
        }
    }
}
