//! `#pragma omp interop`. Each construct blocks, also with `nowait`, until its dependences are met
//! and the work that the program has queued on the object's stream has finished.

use simrun_plugin_api::Interop;
use simrun_sys::libomp::{self, Dependence, Ident};

use crate::environment;
use crate::instance::runtime;
use crate::report::{fallible, infallible};

/// What an `omp_interop_t` points to.
pub(super) struct Object {
    pub(super) device: u32,
    /// None on a device that has no foreign runtime.
    pub(super) handles: Option<Interop>,
}

fn finish(object: Option<&Object>, close: bool) {
    if let Some(Object { device, handles: Some(handles) }) = object {
        infallible("interop", || runtime().finish_interop(*device, handles, close));
    }
}

/// Every object gets a stream, since clang passes `target` as the kind for `target, targetsync`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __tgt_interop_init(
    at: *const Ident,
    thread: i32,
    object: *mut Option<Box<Object>>,
    _kind: i32,
    device: i32,
    count: i32,
    dependences: *mut Dependence,
    _nowait: i32,
) {
    let device = environment::device_or_default(device.into());
    let opened = fallible("interop", None, || runtime().open_interop(device));
    // SAFETY: the compiler's arguments. The variable's old value may be anything.
    unsafe {
        environment::needed(libomp::wait_for(at, thread, count, dependences));
        object.write(opened.map(|(device, handles)| Box::new(Object { device, handles })));
    }
}

/// Defines a construct that waits for its dependences, which may write the variable, and then acts.
macro_rules! after_dependences {
    ($name:ident, |$object:ident| $action:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            at: *const Ident,
            thread: i32,
            $object: *mut Option<Box<Object>>,
            _device: i32,
            count: i32,
            dependences: *mut Dependence,
            _nowait: i32,
        ) {
            // SAFETY: the compiler's arguments.
            unsafe {
                environment::needed(libomp::wait_for(at, thread, count, dependences));
                $action
            }
        }
    };
}

after_dependences!(__tgt_interop_use, |object| finish((*object).as_deref(), false));
after_dependences!(__tgt_interop_destroy, |object| finish((*object).take().as_deref(), true));

versioned!(__tgt_interop_init, __tgt_interop_use, __tgt_interop_destroy);
