//! The C side: `omp-tools.h`, and the connection through libomp.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::OnceLock;

use simrun_sys::libomp::{self, ToolResult};
pub(super) use simrun_sys::libomp::{ToolData as Data, ToolLookup as Lookup};

use crate::report::guarded;

/// `ompt_scope_endpoint_t`
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Begin = 1,
    End = 2,
}

/// `ompt_target_data_op_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) enum DataOperation {
    Allocate = 1,
    ToDevice = 2,
    FromDevice = 3,
    Delete = 4,
    Associate = 5,
    Disassociate = 6,
}

type GetCallback = unsafe extern "C" fn(c_int, &mut *mut c_void) -> c_int;
type GetData = unsafe extern "C" fn() -> *mut Data;

struct Inquiries {
    callback: Option<GetCallback>,
    task: Option<GetData>,
    target_task: Option<GetData>,
}

static INQUIRIES: OnceLock<Inquiries> = OnceLock::new();

/// Has libomp say if there is a tool, before this returns, and later when that tool has ended.
pub(super) fn connect() {
    static CONNECTION: ToolResult = ToolResult { initialize, finalize, data: 0 };

    unsafe extern "C" fn initialize(lookup: Lookup, _host: c_int, _data: *mut Data) -> c_int {
        // SAFETY: libomp's lookup gives null, or a function of the type that goes with the name.
        let inquiries = unsafe {
            let find = |name: &CStr| lookup(name.as_ptr());
            let data = |name| transmute::<*mut c_void, Option<GetData>>(find(name));
            Inquiries {
                callback: transmute::<*mut c_void, Option<GetCallback>>(find(c"ompt_get_callback")),
                task: data(c"ompt_get_task_data"),
                target_task: data(c"ompt_get_target_task_data"),
            }
        };
        _ = INQUIRIES.set(inquiries);
        guarded(super::tool_began);
        1
    }

    extern "C" fn finalize(_data: *mut Data) {
        super::tool_ended();
    }

    libomp::connect_tool(&CONNECTION);
}

/// The tool's words for the current task and its target task. libomp must know the thread.
pub(super) fn tasks() -> (*mut Data, *mut Data) {
    // SAFETY: libomp's own functions, which take nothing.
    let ask = |get: Option<GetData>| get.map_or(null_mut(), |get| unsafe { get() });
    INQUIRIES.get().map_or((null_mut(), null_mut()), |all| (ask(all.task), ask(all.target_task)))
}

/// Defines, for each callback, a function that gives it if the tool has it set at this moment.
macro_rules! callbacks {
    ($($name:ident = $number:literal($($type:ty),*);)*) => {$(
        pub(super) fn $name() -> Option<extern "C" fn($($type),*)> {
            let (get, mut found) = (INQUIRIES.get()?.callback?, null_mut());
            // SAFETY: libomp leaves null, or stores the callback of the type that goes with the number.
            unsafe {
                get($number, &mut found);
                transmute::<*mut c_void, Option<extern "C" fn($($type),*)>>(found)
            }
        }
    )*};
}

// Addresses that only the tool follows are plain numbers here.
callbacks! {
    target = 8(c_int, Endpoint, c_int, *mut Data, Data, usize);
    data_operation = 9(Data, Data, DataOperation, usize, c_int, usize, c_int, usize, usize);
    submit = 10(Data, Data, c_uint);
    device_initialize = 12(c_int, *const c_char, usize, Lookup, *const c_char);
    device_finalize = 13(c_int);
    device_load = 14(c_int, *const c_char, i64, usize, usize, usize, usize, u64);
    device_unload = 15(c_int, u64);
    target_emi = 33(c_int, Endpoint, c_int, *mut Data, *mut Data, *mut Data, usize);
    data_operation_emi = 34(
        Endpoint, *mut Data, *mut Data, *mut Data, DataOperation, usize, c_int, usize, c_int, usize, usize
    );
    submit_emi = 35(Endpoint, *mut Data, *mut Data, c_uint);
}
