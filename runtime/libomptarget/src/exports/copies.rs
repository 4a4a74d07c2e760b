//! The routines that copy and fill device memory, at once or as tasks.

use std::ffi::{c_int, c_void};

use simrun_core::{Error, Location, Rect, RectSide, Result, RoutineResult};
use simrun_plugin_api::DeviceAddr;
use simrun_sys::libomp::{self, Dependence};

use super::memory::{FAILURE, SUCCESS};
use crate::environment;
use crate::instance::runtime;
use crate::report::{fallible, infallible};

/// A checked request to copy, which holds nothing of the caller's but the two addresses.
struct Copy {
    from: Location,
    to: Location,
    rect: Rect,
}

/// The depend objects of an asynchronous routine.
type Depends = (c_int, *const *const Dependence);

impl Copy {
    /// # Safety
    /// An end on the host must be valid for the copy until it has run.
    unsafe fn new(
        (to, to_device): (usize, c_int),
        (from, from_device): (usize, c_int),
        rect: Rect,
    ) -> Result<Self> {
        if (to == 0 || from == 0) && !rect.is_empty() {
            return Err(Error::invalid("the source or the destination is null"));
        }
        // SAFETY: the caller's promise.
        let (from, to) = unsafe {
            (Location::new(from_device.into(), from), Location::new(to_device.into(), to))
        };
        Ok(Self { from, to, rect })
    }

    /// Runs the copy now, or as a task if it has depend objects, even none.
    ///
    /// # Safety
    /// The depend objects must be initialised.
    unsafe fn submit(
        self,
        routine: &'static str,
        depends: Option<Depends>,
    ) -> RoutineResult<c_int> {
        let Self { from, to, rect } = self;
        match depends {
            None => runtime().copy(from, to, &rect)?,
            Some(depends) => {
                runtime().check_devices([from, to])?;
                // SAFETY: the caller's promise.
                unsafe { defer(routine, depends, move || runtime().copy(from, to, &rect)) }?;
            }
        }
        Ok(SUCCESS)
    }
}

/// A task has nobody to return its failure to, so that stops the program.
///
/// # Safety
/// The depend objects must be initialised.
unsafe fn defer(
    routine: &'static str,
    (count, objects): Depends,
    work: impl FnOnce() -> RoutineResult<()> + Send + 'static,
) -> Result<()> {
    let count = usize::try_from(count).ok().filter(|count| *count == 0 || !objects.is_null());
    let count = count
        .ok_or_else(|| Error::invalid("the depend objects are null, or their count is negative"))?;
    // SAFETY: the caller's promise.
    let dependences = unsafe { libomp::dependences_of(objects, count) };
    environment::needed(libomp::defer(dependences, move || infallible(routine, work)));
    Ok(())
}

/// Defines a copy routine and its asynchronous twin, which takes depend objects as well.
macro_rules! copy_routines {
    ($now:ident, $later:ident, |$($argument:ident: $type:ty),*| $request:expr) => {
        versioned!($now, $later);

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $now($($argument: $type),*) -> c_int {
            let name = stringify!($now);
            // SAFETY: what the specification asks of the caller.
            fallible(name, FAILURE, || unsafe { Copy::submit($request, name, None) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $later($($argument: $type,)* count: c_int, objects: *const *const Dependence) -> c_int {
            let name = stringify!($later);
            // SAFETY: what the specification asks of the caller.
            fallible(name, FAILURE, || unsafe { Copy::submit($request, name, Some((count, objects))) })
        }
    };
}

copy_routines! {
    omp_target_memcpy, omp_target_memcpy_async,
    |to: usize, from: usize, len: usize, to_offset: usize, from_offset: usize, to_device: c_int, from_device: c_int| {
        Copy::new((to, to_device), (from, from_device), Rect::contiguous(len, from_offset, to_offset))?
    }
}

copy_routines! {
    omp_target_memcpy_rect, omp_target_memcpy_rect_async,
    |to: usize, from: usize, element: usize, rank: c_int, volume: *const usize,
     to_offsets: *const usize, from_offsets: *const usize,
     to_dimensions: *const usize, from_dimensions: *const usize,
     to_device: c_int, from_device: c_int| {
        // Two null pointers ask how many dimensions are supported.
        if to == 0 && from == 0 {
            return Ok(c_int::MAX);
        }
        let destination = RectSide { offsets: sizes(to_offsets, rank)?, dimensions: sizes(to_dimensions, rank)? };
        let source = RectSide { offsets: sizes(from_offsets, rank)?, dimensions: sizes(from_dimensions, rank)? };
        let rect = Rect::new(element, sizes(volume, rank)?, &source, &destination)?;
        Copy::new((to, to_device), (from, from_device), rect)?
    }
}

/// # Safety
/// `start` must be null, or hold `rank` sizes that are valid for `'a`.
unsafe fn sizes<'a>(start: *const usize, rank: c_int) -> Result<&'a [usize]> {
    if rank < 1 || start.is_null() {
        return Err(Error::invalid("there are no dimensions, or an array of sizes is null"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, rank as usize) })
}

/// # Safety
/// If `device` means the host, the memory must be writable.
unsafe fn fill(address: DeviceAddr, value: c_int, len: usize, device: c_int) -> RoutineResult<()> {
    if !address.is_null()
        && len > 0
        && runtime().fill(device.into(), address, value as u8, len)?.is_none()
    {
        // SAFETY: the caller's promise.
        unsafe { address.as_ptr::<u8>().write_bytes(value as u8, len) }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn omp_target_memset(
    memory: *mut c_void,
    value: c_int,
    len: usize,
    device: c_int,
) -> *mut c_void {
    // SAFETY: what the specification asks of the caller.
    infallible("omp_target_memset", || unsafe {
        fill(DeviceAddr::from_ptr(memory), value, len, device)
    });
    memory
}

/// Even a fill of nothing is a task, since other tasks may be ordered through its dependences.
#[unsafe(no_mangle)]
unsafe extern "C" fn omp_target_memset_async(
    memory: *mut c_void,
    value: c_int,
    len: usize,
    device: c_int,
    count: c_int,
    objects: *const *const Dependence,
) -> *mut c_void {
    const NAME: &str = "omp_target_memset_async";
    let address = DeviceAddr::from_ptr(memory);
    // SAFETY: what the specification asks of the caller.
    infallible(NAME, || unsafe {
        Ok(defer(NAME, (count, objects), move || fill(address, value, len, device))?)
    });
    memory
}

versioned!(omp_target_memset, omp_target_memset_async);
