//! The process in which a virtual device runs its kernels. The plugin starts it.
//!
//! Its arguments are its parent's process id, and the addresses at which to map the arena and the pool.
//! It finds those, and its channel, as open descriptors.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::process::ExitCode;
use std::sync::{Arc, Once, OnceLock};
use std::{env, io};

use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use simrun_plugin_sim::channel::{Channel, Command, descriptor, serve, status_of};
use simrun_plugin_sim::executor::crash::{self, Fault};
use simrun_plugin_sim::executor::{self, Kernel, Loader, Reply, Request};
use simrun_plugin_sim::failure::{Cause, Failure};
use simrun_sys::stdio::{self, flush_output};
use simrun_sys::{Access, Mapping, PAGE, print};

/// What the slots' threads and the signal handler share.
struct Device {
    channel: Arc<Channel>,
    loader: Loader,
    _memory: [Mapping; 2],
}

static DEVICE: OnceLock<Device> = OnceLock::new();

/// AddressSanitizer's runtime asks for this when a sanitized image brings it in. It comes too late to
/// replace `malloc` for the whole process, so it must neither insist on that nor look for leaks.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0:detect_leaks=0:use_sigaltstack=0".as_ptr()
}

fn main() -> ExitCode {
    let numbers = env::args_os().skip(1).map(|word| word.to_str()?.parse().ok());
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
            print("error", format_args!("the device process cannot open its channel: {error}"));
            return ExitCode::FAILURE;
        }
    };
    if let Err(error) = run(&channel, arena, pool) {
        channel.record_failure(&Failure::System(error.to_string()), |_| {});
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
    buffer_output_by_line();
    spare_address_space();
    catch_crashes();
    seal_main_stack()?;
    serve(channel, |command| device.handle(command))
}

/// Stops the main thread's stack from growing. From here on, that thread only starts others.
///
/// Linux puts the main stacks of all processes in the same few GiB, and grows a stack to meet any access
/// below it, as far as `ulimit -s` allows. A kernel that used an address on the program's stack would
/// then not fault: rarely with the usual limit, and half of the time with `ulimit -s unlimited`.
fn seal_main_stack() -> io::Result<()> {
    const KEPT: usize = 64 << 10;
    /// This is more than the stack has grown so far, and less than Linux keeps free below it.
    const CLEARED: usize = 64 << 20;
    let marker = 0u8;
    let end = ((&raw const marker).addr() - KEPT) / PAGE * PAGE;
    // SAFETY: these addresses hold nothing but the part of the stack that is not in use.
    unsafe { rustix::mm::munmap((end - CLEARED) as *mut c_void, CLEARED) }?;
    // The kept part may not exist yet, and can still grow down to this page.
    let (page, flags) = ((end - PAGE) as *mut c_void, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: that page has just been unmapped.
    unsafe { rustix::mm::mmap_anonymous(page, PAGE, ProtFlags::empty(), flags) }?;
    Ok(())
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
                Command::Payload => self.answer_payload(),
                Command::Launch { kernel, teams, threads, shared_bytes, arguments } => {
                    let outcome = Kernel(kernel).run(teams, threads, shared_bytes, arguments);
                    flush_output();
                    outcome
                }
            }
        })
    }

    /// The payload is a request as JSON, followed by the image if there is one.
    ///
    /// # Safety
    /// Only for `Command::Payload`.
    unsafe fn answer_payload(&self) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let payload = unsafe { self.channel.payload() }?;
        let mut values = serde_json::Deserializer::from_slice(&payload).into_iter::<Request>();
        let request = values.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        if let Request::Load(load) = &request {
            apply_device_settings(load.device_number);
        }
        // SAFETY: the plugin keeps the loader's contract, and the payload is no longer read.
        unsafe {
            let handle = || self.loader.handle(request, &payload[values.byte_offset()..]);
            let reply: Reply = simrun_sys::signal::keeping_handlers(handle);
            self.channel.write_payload(&[&serde_json::to_vec(&reply)?])
        }
    }
}

/// Makes the program's environment the device's, before the first image brings in libomp.
fn apply_device_settings(device_number: u32) {
    static APPLIED: Once = Once::new();
    // SAFETY: no kernel has run yet, so no other thread reads the environment.
    APPLIED.call_once(|| unsafe {
        // OpenMP's suffixes for devices, from the most general to the most specific.
        for suffix in ["_ALL".into(), "_DEV".into(), format!("_DEV_{device_number}")] {
            for (name, value) in env::vars_os() {
                let name = name.to_str().and_then(|name| name.strip_suffix::<&str>(&suffix));
                if let Some(name) = name.filter(|name| name.starts_with("OMP_")) {
                    env::set_var(name, value);
                }
            }
        }
        // By default libomp's threads spin for 200 ms after each kernel, on the program's processors.
        if ["KMP_BLOCKTIME", "OMP_WAIT_POLICY"].iter().all(|name| env::var_os(name).is_none()) {
            env::set_var("KMP_BLOCKTIME", "1");
        }
        // These concern the program, which has seen to them already.
        env::set_var("OMP_TOOL", "disabled");
        for name in ["OMP_DISPLAY_ENV", "KMP_SETTINGS", "KMP_VERSION"] {
            env::remove_var(name);
        }
    });
}

/// Keeps kernels' lines whole among the program's, and shows them while the kernel still runs.
fn buffer_output_by_line() {
    // SAFETY: nothing has been written to the stream yet.
    unsafe { libc::setvbuf(stdio::output(), std::ptr::null_mut(), libc::_IOLBF, 0) };
}

/// `malloc` reserves 64 MiB for each thread, which under a limit would leave none for their stacks.
fn spare_address_space() {
    if simrun_sys::limits::address_space().is_some() {
        // SAFETY: the call has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
}

fn catch_crashes() {
    crash::set_reporter(record_crash);
    for signal in simrun_sys::signal::CRASHES {
        // SAFETY: the handler neither allocates nor waits for anything that its thread could hold.
        unsafe { simrun_sys::signal::catch(signal, on_signal) };
    }
}

/// Records a crash for the program, or turns a jump to a host function into a call of the device's.
unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    executor::stop_if_libomp_lacks_threads(signal);
    // SAFETY: these are what the system passes to a handler.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    let fault = Fault::new(info, context);
    // Before 23, clang calls a `declare target indirect` function through its host address.
    match DEVICE.get().and_then(|device| device.loader.indirect_call(fault.instruction)) {
        Some(function) => context.uc_mcontext.gregs[libc::REG_RIP as usize] = function as i64,
        None => crash::end(fault.cause, Some(&fault)),
    }
}

fn record_crash(cause: Cause, fault: Option<&Fault>) {
    let Some(Device { channel, .. }) = DEVICE.get() else { return };
    if !channel.record_failure(&Failure::Crash(cause), |stack| crash::record_stack(fault, stack)) {
        // Another thread has crashed first. It ends the process once it has completed its record.
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}
