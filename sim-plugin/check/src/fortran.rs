//! The hooks for what Fortran's runtime library does to a program's arrays: assignment, intrinsic
//! procedures such as `sum`, and input and output.
//!
//! That library is linked into the program and into each image, so nothing can stand in front of it.
//! `simrun fc --check` puts these calls before its routines instead. Like the other hooks, each has a
//! version for devices.

use std::ops::Range;

use simrun_check_engine::Access;
use simrun_events::checker::BufferUse;
use simrun_sys::fortran::Array;

use crate::instrumentation::{device, host};
use crate::library;

/// The start of flang's `NamelistGroup`.
#[repr(C)]
struct Namelist {
    _name: *const u8,
    count: usize,
    /// The name and the descriptor of each variable.
    items: *const [*const u8; 2],
}

/// # Safety
/// It must be null, or a descriptor that the program is about to pass to the library.
unsafe fn array(descriptor: *const u8) -> Option<Array> {
    // SAFETY: the caller's promise.
    unsafe { Array::read(descriptor, Array::MAX_DESCRIPTOR_LEN) }.filter(|it| it.element_len > 0)
}

/// Tells the checker of the side that makes the call.
fn uses<const ON_DEVICE: bool>(bytes: Range<usize>, how: BufferUse, caller: usize) {
    if !ON_DEVICE {
        return library::uses(bytes.start, bytes.len(), how, caller);
    }
    // A load is undefined only if all its bytes are, so each value that counts is a load of its own.
    let (len, is_write) = match how {
        BufferUse::Compute { element } => (element, false),
        _ => (bytes.len(), matches!(how, BufferUse::Write)),
    };
    bytes.step_by(len).for_each(|start| device::access(Access::new(start, len, is_write, caller)));
}

fn uses_all<const ON_DEVICE: bool>(array: &Array, how: BufferUse, caller: usize) {
    array.pieces(array.run_count()).for_each(|run| uses::<ON_DEVICE>(run, how, caller));
}

/// The library uses the value of each element that `mask` selects, or of all if that is null.
unsafe extern "C" fn load<const ON_DEVICE: bool>(
    values: *const u8,
    mask: *const u8,
    caller: usize,
) {
    // SAFETY: the program passes the same pointers to the library.
    let (Some(values), mask) = (unsafe { (array(values), array(mask)) }) else { return };
    let how = BufferUse::Compute { element: values.element_len };
    // An optional argument that is absent has a descriptor with no data.
    let Some(mask) = mask.filter(|mask| mask.data != 0) else {
        return uses_all::<ON_DEVICE>(&values, how, caller);
    };
    uses_all::<ON_DEVICE>(&mask, BufferUse::Compute { element: mask.element_len }, caller);
    for (place, element) in values.pieces(1).enumerate() {
        // SAFETY: the library is about to read this element of the mask. Its low byte has its truth.
        if unsafe { *(mask.element(place) as *const u8) } != 0 {
            uses::<ON_DEVICE>(element, how, caller);
        }
    }
}

unsafe extern "C" fn store<const ON_DEVICE: bool>(values: *const u8, caller: usize) {
    // SAFETY: the program passes the same pointer to the library.
    unsafe { array(values) }
        .inspect(|values| uses_all::<ON_DEVICE>(values, BufferUse::Write, caller));
}

/// The library assigns one array to another, or to new memory if `to` is null.
unsafe extern "C" fn copy<const ON_DEVICE: bool>(to: *const u8, from: *const u8, caller: usize) {
    // SAFETY: the program passes the same pointers to the library.
    let (to, Some(from)) = (unsafe { (array(to), array(from)) }) else { return };
    let extents =
        |array: Array| (0..array.dimensions().len()).map(move |it| array.dimensions()[it].extent);
    // An allocatable of another shape gets new memory.
    let to = to.filter(|to| from.dimensions().is_empty() || extents(*to).eq(extents(from)));
    match to {
        Some(to) if (to.count(), to.element_len) == (from.count(), from.element_len) => {
            // Both are products of the first few extents, so the smaller divides the larger.
            let count = to.run_count().min(from.run_count());
            let copy = if ON_DEVICE { device::copy } else { host::copy };
            for (to, from) in to.pieces(count).zip(from.pieces(count)) {
                copy(to.start, from.start, from.len(), caller);
            }
        }
        // A scalar is given to each element, or strings are cut or padded.
        _ => {
            uses_all::<ON_DEVICE>(&from, BufferUse::Copy, caller);
            to.inspect(|to| uses_all::<ON_DEVICE>(to, BufferUse::Write, caller));
        }
    }
}

/// A procedure was given a contiguous `copy` of an `argument`, which the library now assigns back. The
/// procedure is taken to have written the argument if the copy has changed, and to have read it if not.
unsafe extern "C" fn copy_back<const ON_DEVICE: bool>(
    argument: *const u8,
    copy: *const u8,
    caller: usize,
) {
    // SAFETY: the program passes the same pointers to the library.
    let (Some(argument), Some(copy)) = (unsafe { (array(argument), array(copy)) }) else { return };
    // SAFETY: the library has read the elements of the one, and is about to read those of the other.
    let bytes =
        |it: Range<usize>| unsafe { std::slice::from_raw_parts(it.start as *const u8, it.len()) };
    let count = argument.run_count();
    let is_unchanged = argument.pieces(count).map(bytes).eq(copy.pieces(count).map(bytes));
    let how = if is_unchanged { BufferUse::Copy } else { BufferUse::Write };
    uses_all::<ON_DEVICE>(&argument, how, caller);
}

unsafe extern "C" fn load_namelist<const ON_DEVICE: bool>(group: &Namelist, caller: usize) {
    for index in 0..group.count {
        // SAFETY: the group has that many items, each with a descriptor.
        unsafe { load::<ON_DEVICE>((*group.items.add(index))[1], std::ptr::null(), caller) };
    }
}

macro_rules! hooks {
    ($($on_device:literal $suffix:literal),*) => {$(
        with_caller!(concat!("__simrun_load_array", $suffix), "rdx", load::<$on_device>);
        with_caller!(concat!("__simrun_store_array", $suffix), "rsi", store::<$on_device>);
        with_caller!(concat!("__simrun_copy_array", $suffix), "rdx", copy::<$on_device>);
        with_caller!(concat!("__simrun_copy_back_array", $suffix), "rdx", copy_back::<$on_device>);
        with_caller!(concat!("__simrun_load_namelist", $suffix), "rsi", load_namelist::<$on_device>);
    )*};
}

hooks!(false "", true "_on_device");
