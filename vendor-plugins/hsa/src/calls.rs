//! The driver's functions, each returning a `Result` that names the call and its status.
//!
//! Handles are passed on unchecked: the types in `owned` keep them alive.

use std::error::Error as _;
use std::ffi::{CString, c_void};
use std::fs::OpenOptions;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use simrun_plugin_api::{DeviceAddr, Error, ErrorKind, HostAddr, Result};
use simrun_sys::fork::Generation;
use zerocopy::FromBytes;

use crate::raw::*;

/// Calls a function of the table, and turns its status into a `Result`.
macro_rules! call {
    ($hsa:ident.$function:ident($($argument:expr),* $(,)?)) => {
        $hsa.check_process().and_then(|()| {
            check(stringify!($function), ($hsa.functions.$function)($($argument),*))
        })
    };
}

type Visitor<T> = Option<unsafe extern "C" fn(T, *mut c_void) -> hsa_status_t>;
type QueueErrorHandler = unsafe extern "C" fn(hsa_status_t, *mut hsa_queue_t, *mut c_void);
type EventHandler = unsafe extern "C" fn(*const hsa_amd_event_t, *mut c_void) -> hsa_status_t;

/// The kernel driver's device file, without which the runtime cannot start.
const DEVICE_FILE: &str = "/dev/kfd";

/// A started HSA runtime.
///
/// It is never shut down or unloaded: its threads outlive us, and the program may share it.
pub struct Hsa {
    functions: Functions,
    started_in: Generation,
}

impl Hsa {
    /// Starts the first of these libraries that loads.
    pub fn open(candidates: &[PathBuf]) -> Result<Self> {
        let library = ManuallyDrop::new(load_first(candidates)?);
        // SAFETY: the library goes by the runtime's name, and is never closed.
        let functions = unsafe { Functions::find(&library) }.map_err(|function| {
            failed(format!("the HSA runtime is too old: it lacks {function}"))
        })?;
        let hsa = Self { functions, started_in: Generation::current() };
        // SAFETY: it has no preconditions.
        unsafe { call!(hsa.hsa_init()) }.map_err(|error| {
            // The status is the same whatever went wrong, so look for the most common cause.
            match OpenOptions::new().read(true).write(true).open(DEVICE_FILE) {
                Ok(_) => error,
                Err(cause) => failed(format!("{error}; cannot open {DEVICE_FILE}: {cause}")),
            }
        })?;
        Ok(hsa)
    }

    /// Fails in a forked child, which inherits our handles but not the driver's threads, queues or
    /// memory.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if !self.started_in.has_forked() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Lost, "a forked child cannot use the AMD GPUs of its parent"))
    }
}

fn load_first(candidates: &[PathBuf]) -> Result<Library> {
    let mut causes = Vec::new();
    for path in candidates {
        // SAFETY: the runtime's initialisers have no preconditions.
        match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(library),
            Err(error) => causes.push(error.source().unwrap_or(&error).to_string()),
        }
    }
    Err(failed(format!("cannot load the HSA runtime: {}", causes.join("; "))))
}

/// An error of the kind `Failed`.
pub fn failed(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Failed, message)
}

/// A status as the headers name it.
pub fn status_name(status: hsa_status_t) -> String {
    name_of("HSA_STATUS_", status).map_or_else(|| format!("HSA status {status:#x}"), String::from)
}

#[inline]
fn check(function: &str, status: hsa_status_t) -> Result<()> {
    if status == HSA_STATUS_SUCCESS { Ok(()) } else { Err(error_of(function, status)) }
}

#[cold]
fn error_of(function: &str, status: hsa_status_t) -> Error {
    let kind = match (function, status) {
        (
            _,
            HSA_STATUS_ERROR_FATAL
            | HSA_STATUS_ERROR_EXCEPTION
            | HSA_STATUS_ERROR_MEMORY_FAULT
            | HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION
            | HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION
            | HSA_STATUS_ERROR_NOT_INITIALIZED,
        ) => ErrorKind::Lost,
        (
            "hsa_amd_memory_pool_allocate",
            HSA_STATUS_ERROR_OUT_OF_RESOURCES | HSA_STATUS_ERROR_INVALID_ALLOCATION,
        ) => ErrorKind::OutOfMemory,
        ("hsa_amd_memory_fill", HSA_STATUS_ERROR_INVALID_ALLOCATION) => ErrorKind::InvalidArgument,
        (_, HSA_STATUS_ERROR_INVALID_CODE_OBJECT | HSA_STATUS_ERROR_VARIABLE_UNDEFINED)
        | ("hsa_executable_load_agent_code_object", HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS)
        | (_, HSA_STATUS_ERROR_INVALID_ISA | HSA_STATUS_ERROR_INVALID_ISA_NAME) => {
            ErrorKind::BadImage
        }
        _ => ErrorKind::Failed,
    };
    Error::new(kind, format!("{function} failed with {}", status_name(status)))
}

/// The value that a call writes through a pointer.
fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// The attribute that a query writes into a buffer, which has room for any fixed-size attribute.
fn attribute<T: FromBytes>(query: impl FnOnce(*mut c_void) -> Result<()>) -> Result<T> {
    #[repr(align(8))]
    struct Buffer([u8; 64]);
    const { assert!(size_of::<T>() <= size_of::<Buffer>()) };
    let mut buffer = Buffer([0; 64]);
    query(buffer.0.as_mut_ptr().cast())?;
    Ok(T::read_from_prefix(&buffer.0).map_or_else(|_| T::new_zeroed(), |(value, _)| value))
}

/// The items that an iteration hands to its visitor.
fn collect<T>(iterate: impl FnOnce(Visitor<T>, *mut c_void) -> Result<()>) -> Result<Vec<T>> {
    unsafe extern "C" fn push<T>(item: T, list: *mut c_void) -> hsa_status_t {
        // SAFETY: the context is the list below.
        unsafe { (*list.cast::<Vec<T>>()).push(item) };
        HSA_STATUS_SUCCESS
    }
    let mut list = Vec::new();
    iterate(Some(push::<T>), (&raw mut list).cast()).map(|()| list)
}

/// The machine and its agents.
impl Hsa {
    /// The rate of the clock in which timeouts are given.
    pub fn ticks_per_second(&self) -> Result<u64> {
        // SAFETY: the buffer has room for the attribute.
        attribute(|out| unsafe {
            call!(self.hsa_system_get_info(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, out))
        })
    }

    /// Has the driver's own thread call `handler` for faults and resets.
    ///
    /// # Safety
    /// The handler must be able to use the context for the rest of the process.
    pub unsafe fn on_events(&self, handler: EventHandler, context: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa_amd_register_system_event_handler(Some(handler), context)) }
    }

    pub fn agents(&self) -> Result<Vec<hsa_agent_t>> {
        // SAFETY: the visitor and its context belong together.
        collect(|visit, list| unsafe { call!(self.hsa_iterate_agents(visit, list)) })
    }

    pub fn agent_info<T: FromBytes>(&self, agent: hsa_agent_t, which: u32) -> Result<T> {
        // SAFETY: the buffer has room for each attribute that is declared.
        attribute(|out| unsafe { call!(self.hsa_agent_get_info(agent, which, out)) })
    }

    pub fn agent_text(&self, agent: hsa_agent_t, which: u32) -> Result<String> {
        self.agent_info::<[u8; 64]>(agent, which).map(|bytes| text(&bytes))
    }

    /// The names of the instruction sets that an agent runs, its own first.
    pub fn isa_names(&self, agent: hsa_agent_t) -> Result<Vec<String>> {
        // SAFETY: the visitor and its context belong together.
        let isas = collect(|visit, list| unsafe {
            call!(self.hsa_agent_iterate_isas(agent, visit, list))
        });
        isas?.into_iter().map(|isa| self.isa_name(isa)).collect()
    }

    fn isa_name(&self, isa: hsa_isa_t) -> Result<String> {
        // SAFETY: the buffer has room for the attribute.
        let len: u32 = attribute(|out| unsafe {
            call!(self.hsa_isa_get_info_alt(isa, HSA_ISA_INFO_NAME_LENGTH, out))
        })?;
        // The length may or may not count the terminator.
        let mut name = vec![0u8; len as usize + 1];
        // SAFETY: the buffer has room for the name.
        unsafe {
            call!(self.hsa_isa_get_info_alt(isa, HSA_ISA_INFO_NAME, name.as_mut_ptr().cast()))
        }?;
        Ok(text(&name))
    }
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded).trim_end_matches('\0').trim().into()
}

/// One end of a copy. The two agents decide which engine carries it out.
#[derive(Clone, Copy)]
pub struct End {
    pub agent: hsa_agent_t,
    pub address: DeviceAddr,
}

/// Memory pools, access, page-locking, copies and fills.
impl Hsa {
    pub fn pools(&self, agent: hsa_agent_t) -> Result<Vec<hsa_amd_memory_pool_t>> {
        // SAFETY: the visitor and its context belong together.
        collect(|visit, list| unsafe {
            call!(self.hsa_amd_agent_iterate_memory_pools(agent, visit, list))
        })
    }

    pub fn pool_info<T: FromBytes>(&self, pool: hsa_amd_memory_pool_t, which: u32) -> Result<T> {
        // SAFETY: the buffer has room for each attribute that is declared.
        attribute(|out| unsafe { call!(self.hsa_amd_memory_pool_get_info(pool, which, out)) })
    }

    /// Whether an agent has, or can be given, access to a pool's memory.
    pub fn can_reach(&self, agent: hsa_agent_t, pool: hsa_amd_memory_pool_t) -> Result<bool> {
        let which = HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS;
        // SAFETY: the buffer has room for the attribute.
        let access: u32 = attribute(|out| unsafe {
            call!(self.hsa_amd_agent_memory_pool_get_info(agent, pool, which, out))
        })?;
        Ok(access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED)
    }

    /// Allocates whole pages, which only the pool's own agent can reach.
    pub fn allocate(&self, pool: hsa_amd_memory_pool_t, size: usize) -> Result<DeviceAddr> {
        // SAFETY: the output is valid.
        output(|out| unsafe { call!(self.hsa_amd_memory_pool_allocate(pool, size, 0, out)) })
            .map(|pointer| DeviceAddr::from_ptr(pointer))
    }

    /// # Safety
    /// Nothing may use the allocation any more.
    pub unsafe fn free(&self, base: DeviceAddr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa_amd_memory_pool_free(base.as_ptr())) }
    }

    /// Gives these agents access to a whole allocation, and takes it from all others but its owner.
    pub fn allow_access(&self, agents: &[hsa_agent_t], base: DeviceAddr) -> Result<()> {
        let count = agents.len() as u32;
        // SAFETY: the driver reads the list and looks the address up.
        unsafe {
            call!(self.hsa_amd_agents_allow_access(count, agents.as_ptr(), null(), base.as_ptr()))
        }
    }

    /// What the driver knows of the memory around a host or device address, and the agents that reach it.
    pub fn pointer_info(
        &self,
        address: usize,
    ) -> Result<(hsa_amd_pointer_info_t, Vec<hsa_agent_t>)> {
        let mut info = hsa_amd_pointer_info_t {
            size: size_of::<hsa_amd_pointer_info_t>() as u32,
            ..Default::default()
        };
        let (address, mut count, mut list) = (std::ptr::without_provenance(address), 0, null_mut());
        // SAFETY: the driver only looks the address up, and fills no more of the structure than `size`
        // says, even if its own version is longer. If it makes a list, that is ours to free.
        unsafe {
            call!(self.hsa_amd_pointer_info(
                address,
                &mut info,
                Some(libc::malloc),
                &mut count,
                &mut list
            ))?;
            let agents = (0..count as usize).map(|index| list.add(index).read()).collect();
            libc::free(list.cast());
            Ok((info, agents))
        }
    }

    /// Page-locks host memory for all GPUs, and returns its address on them.
    pub fn lock(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        // SAFETY: the output is valid, and the kernel checks the range.
        output(|out| unsafe {
            call!(self.hsa_amd_memory_lock(at.as_ptr(), len, null_mut(), 0, out))
        })
        .map(|pointer| DeviceAddr::from_ptr(pointer))
    }

    pub fn unlock(&self, at: HostAddr) -> Result<()> {
        // SAFETY: the driver only looks the address up.
        unsafe { call!(self.hsa_amd_memory_unlock(at.as_ptr())) }
    }

    /// Sets aligned 32-bit words, and returns when they are set.
    pub fn fill(&self, at: DeviceAddr, word: u32, count: usize) -> Result<()> {
        // SAFETY: the driver refuses a range that is not in one of its allocations.
        unsafe { call!(self.hsa_amd_memory_fill(at.as_ptr(), word, count)) }
    }

    /// Starts a copy once `after` is zero, and decrements `done` at its end.
    ///
    /// # Safety
    /// Both ranges and both signals must stay valid until then.
    pub unsafe fn copy(
        &self,
        [from, to]: [End; 2],
        len: usize,
        after: Option<hsa_signal_t>,
        done: hsa_signal_t,
    ) -> Result<()> {
        // An empty list must be null.
        let (count, list) = after.as_ref().map_or((0, null()), |signal| (1, &raw const *signal));
        let (source, destination) = (from.address.as_ptr(), to.address.as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.hsa_amd_memory_async_copy(
                destination,
                to.agent,
                source,
                from.agent,
                len,
                count,
                list,
                done
            ))
        }
    }
}

/// Signals and AQL queues.
impl Hsa {
    pub fn create_signal(&self) -> Result<hsa_signal_t> {
        // SAFETY: the output is valid. With no list, any agent may wait for the signal.
        output(|out| unsafe { call!(self.hsa_signal_create(0, 0, null(), out)) })
    }

    pub fn destroy_signal(&self, signal: hsa_signal_t) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.hsa_signal_destroy(signal)) }
    }

    /// Sets a signal that nobody waits for to 1, without the system call that wakes waiters.
    pub fn arm(&self, signal: hsa_signal_t) {
        // SAFETY: the handle is live.
        unsafe { (self.functions.hsa_signal_silent_store_relaxed)(signal, 1) }
    }

    /// Waits for a value below 1, for about so many ticks at most, and returns the value.
    pub fn wait(&self, signal: hsa_signal_t, ticks: u64, state: hsa_wait_state_t) -> i64 {
        let below = HSA_SIGNAL_CONDITION_LT;
        // SAFETY: the handle is live.
        unsafe { (self.functions.hsa_signal_wait_scacquire)(signal, below, 1, ticks, state) }
    }

    /// Creates a queue of so many packets, for several producers.
    ///
    /// # Safety
    /// The handler must be able to use the context as long as the queue exists.
    pub unsafe fn create_queue(
        &self,
        agent: hsa_agent_t,
        size: u32,
        handler: QueueErrorHandler,
        context: *mut c_void,
    ) -> Result<*mut hsa_queue_t> {
        let (kind, handler, unknown) = (HSA_QUEUE_TYPE_MULTI, Some(handler), u32::MAX);
        // SAFETY: the caller's promise, and the output is valid.
        output(|out| unsafe {
            call!(self.hsa_queue_create(agent, size, kind, handler, context, unknown, unknown, out))
        })
    }

    /// # Safety
    /// The queue must be live, and is not afterwards.
    pub unsafe fn destroy_queue(&self, queue: *mut hsa_queue_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa_queue_destroy(queue)) }
    }

    /// Ends a queue's kernels, and makes it ignore further packets.
    ///
    /// # Safety
    /// The queue must be live.
    pub unsafe fn inactivate(&self, queue: *mut hsa_queue_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa_queue_inactivate(queue)) }
    }

    /// Reserves the index of the next packet. The GPU may still be using that slot.
    ///
    /// # Safety
    /// The queue must be live.
    pub unsafe fn reserve(&self, queue: *const hsa_queue_t) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { (self.functions.hsa_queue_add_write_index_relaxed)(queue, 1) }
    }

    /// The index of the first packet whose slot the GPU has not given back.
    ///
    /// # Safety
    /// The queue must be live.
    pub unsafe fn read_index(&self, queue: *const hsa_queue_t) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { (self.functions.hsa_queue_load_read_index_scacquire)(queue) }
    }

    /// Tells the GPU that the packets up to this one are written.
    pub fn ring_doorbell(&self, doorbell: hsa_signal_t, index: u64) {
        // SAFETY: the handle is live.
        unsafe { (self.functions.hsa_signal_store_screlease)(doorbell, index as i64) }
    }
}

/// Executables and their symbols.
impl Hsa {
    /// # Safety
    /// The bytes must outlive the reader, and the reader each executable that it is loaded into.
    pub unsafe fn create_reader(&self, bytes: &[u8]) -> Result<hsa_code_object_reader_t> {
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise, and the output is valid.
        output(|out| unsafe {
            call!(self.hsa_code_object_reader_create_from_memory(start, len, out))
        })
    }

    pub fn destroy_reader(&self, reader: hsa_code_object_reader_t) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.hsa_code_object_reader_destroy(reader)) }
    }

    pub fn create_executable(&self, profile: u32) -> Result<hsa_executable_t> {
        let rounding = HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT;
        // SAFETY: the output is valid.
        output(|out| unsafe {
            call!(self.hsa_executable_create_alt(profile, rounding, null(), out))
        })
    }

    /// Loads an executable's one code object, and makes it ready to run.
    pub fn load_and_freeze(
        &self,
        into: hsa_executable_t,
        agent: hsa_agent_t,
        reader: hsa_code_object_reader_t,
    ) -> Result<()> {
        // SAFETY: the handles are live, and the options and the output are optional.
        unsafe {
            call!(self.hsa_executable_load_agent_code_object(
                into,
                agent,
                reader,
                null(),
                null_mut()
            ))?;
            call!(self.hsa_executable_freeze(into, null()))
        }
    }

    pub fn destroy_executable(&self, executable: hsa_executable_t) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.hsa_executable_destroy(executable)) }
    }

    /// The symbol with this name, if there is one.
    pub fn symbol(
        &self,
        within: hsa_executable_t,
        agent: hsa_agent_t,
        name: &str,
    ) -> Result<Option<hsa_executable_symbol_t>> {
        let Ok(name) = CString::new(name) else { return Ok(None) };
        let mut symbol = hsa_executable_symbol_t::default();
        let find = self.functions.hsa_executable_get_symbol_by_name;
        // SAFETY: the handle is live, and the pointers are valid.
        match unsafe { find(within, name.as_ptr(), &agent, &mut symbol) } {
            HSA_STATUS_ERROR_INVALID_SYMBOL_NAME => Ok(None),
            status => check("hsa_executable_get_symbol_by_name", status).map(|()| Some(symbol)),
        }
    }

    pub fn symbol_info<T: FromBytes>(
        &self,
        symbol: hsa_executable_symbol_t,
        which: u32,
    ) -> Result<T> {
        // SAFETY: the buffer has room for each attribute that is declared.
        attribute(|out| unsafe { call!(self.hsa_executable_symbol_get_info(symbol, which, out)) })
    }
}
