//! The versioned C table that a plugin's shared library exports.
//!
//! Each function mirrors the method of [`Plugin`](crate::Plugin) or [`Device`](crate::Device) with
//! its name. A fallible one takes a [`TextSink`] last and returns a [`Status`]; it writes its result
//! only on success, and its cause only on failure. New optional functions go at the end of
//! [`Table`]; any other change raises [`VERSION`]. `include/simrun_plugin.h` declares the same for
//! C, and a test fails until it follows a change. The header is not generated: cbindgen would make
//! [`Route`] a union, and existing plugins write `route->from`.

pub mod export;
#[cfg(test)]
mod header_test;
pub mod import;
mod reporter;
#[cfg(test)]
mod tests;
mod text;

use std::ffi::c_void;

pub use reporter::{Receiver, Reporter, Urgency};
pub use text::{Slice, TextSink};

use crate::{
    Allocation, Capabilities, Convention, DeviceAddr, Event, Global, HostAddr, IndirectCall,
    Interop, KernelId, Launch, LaunchSize, MemoryKind, ModuleId, Note, Order, Queue, Requirements,
    Route, Rows, Transfer,
};

/// The version of [`Table`] that this crate speaks.
pub const VERSION: u32 = 1;

/// The one symbol of a plugin: `const Table *simrun_plugin_table(void)`.
pub const ENTRY_POINT: &str = "simrun_plugin_table";

/// Zero for success, or the value of an [`ErrorKind`](crate::ErrorKind).
pub type Status = u32;

/// Added to the [`Status`] of a failure that the user asked for.
pub const INJECTED: Status = 0x100;

/// A started device, opaque to the runtime.
pub type Handle = *mut c_void;

/// [`DeviceInfo`](crate::DeviceInfo) for C, valid during the callback that receives it.
#[repr(C)]
pub struct RawDeviceInfo {
    /// The product name.
    pub name: Slice<u8>,
    /// The code that it runs.
    pub architecture: Slice<u8>,
    /// An identifier that is unique on this machine.
    pub uid: Slice<u8>,
    /// Further properties, one on each line.
    pub details: Slice<u8>,
    /// The size of its memory in bytes.
    pub memory: u64,
    /// What it can do.
    pub capabilities: Capabilities,
}

/// Receives each device of a plugin in turn, with the caller's context.
pub type DeviceVisitor = unsafe extern "C" fn(*mut c_void, &RawDeviceInfo);

/// [`Image`](crate::Image) for C.
#[repr(C)]
pub struct RawImage {
    /// The code itself.
    pub bytes: Slice<u8>,
    /// The path of the file that carries it.
    pub origin: Slice<u8>,
    /// What `omp_get_device_num` returns in a kernel.
    pub device_number: u32,
    /// What `omp_get_num_devices` returns in a kernel.
    pub device_count: u32,
}

/// [`Launch`](crate::Launch) for C.
#[repr(C)]
pub struct RawLaunch {
    /// The kernel.
    pub kernel: KernelId,
    /// Its arguments.
    pub arguments: Slice<u64>,
    /// How it takes them.
    pub convention: Convention,
    /// Its teams and threads.
    pub size: LaunchSize,
}

impl RawLaunch {
    fn of(&Launch { kernel, arguments, convention, size }: &Launch<'_>) -> Self {
        Self { kernel, arguments: Slice::of(arguments), convention, size }
    }

    /// # Safety
    /// Its arguments must be valid for as long as it is borrowed.
    unsafe fn get(&self) -> Launch<'_> {
        let Self { kernel, arguments, convention, size } = *self;
        // SAFETY: the caller's promise.
        Launch { kernel, arguments: unsafe { arguments.items() }, convention, size }
    }
}

/// Declares [`Table`], so that each function is listed once and required ones can be checked.
macro_rules! table {
    (
        required { $($required:ident($($r:ty),*) $(-> $r_result:ty)?;)* }
        optional { $($optional:ident($($o:ty),*) -> Status;)* }
    ) => {
        /// A plugin's functions. An optional one may be null, or lie beyond `size`.
        #[repr(C)]
        #[derive(Clone, Copy, Default)]

        pub struct Table {
            /// The [`VERSION`] that the plugin was built for.
            pub version: u32,
            /// The size of the plugin's table in bytes.
            pub size: u32,
            $(#[doc = concat!("`", stringify!($required), "`, as the traits and the header describe it.")]
            pub $required: Option<unsafe extern "C" fn($($r),*) $(-> $r_result)?>,)*
            $(#[doc = concat!("`", stringify!($optional), "`, which a plugin may leave out.")]
            pub $optional: Option<unsafe extern "C" fn($($o),*) -> Status>,)*
        }

        /// Each function's name, offset, parameters and result.
        #[cfg(test)]
        const FUNCTIONS: &[(&str, usize, &[&str], &str)] = &[
            $((stringify!($required), std::mem::offset_of!(Table, $required),
                &[$(stringify!($r)),*], stringify!($($r_result)?)),)*
            $((stringify!($optional), std::mem::offset_of!(Table, $optional),
                &[$(stringify!($o)),*], "Status"),)*
        ];

        impl Table {
            fn first_missing(&self) -> Option<&'static str> {
                $(if self.$required.is_none() {
                    return Some(stringify!($required));
                })*
                None
            }
        }
    };
}

table! {
    required {
        recognises(Slice<u8>) -> bool;
        devices(DeviceVisitor, *mut c_void, TextSink) -> Status;
        rank_image(u32, Slice<u8>) -> u32;
        start(u32, Requirements, &mut Handle, TextSink) -> Status;
        stop(Handle);
        load(Handle, &RawImage, &mut ModuleId, TextSink) -> Status;
        kernel(Handle, ModuleId, Slice<u8>, &mut KernelId, TextSink) -> Status;
        global(Handle, ModuleId, Slice<u8>, &mut Global, TextSink) -> Status;
        construct(Handle, ModuleId, TextSink) -> Status;
        unload(Handle, ModuleId, TextSink) -> Status;
        allocate(Handle, &Allocation, &mut DeviceAddr, TextSink) -> Status;
        free(Handle, MemoryKind, DeviceAddr, TextSink) -> Status;
        copy(Handle, &mut Queue, &Route, usize, TextSink) -> Status;
        launch(Handle, &mut Queue, &RawLaunch, TextSink) -> Status;
        sync(Handle, &mut Queue, TextSink) -> Status;
    }
    optional {
        set_indirect_calls(Handle, Slice<IndirectCall>, TextSink) -> Status;
        copy_rows(Handle, &mut Queue, &Route, &Rows, TextSink) -> Status;
        fill(Handle, &mut Queue, DeviceAddr, u8, usize, TextSink) -> Status;
        record_event(Handle, &mut Queue, &mut Event, TextSink) -> Status;
        wait_event(Handle, Event, TextSink) -> Status;
        release_event(Handle, Event, TextSink) -> Status;
        pin(Handle, HostAddr, usize, &mut DeviceAddr, TextSink) -> Status;
        unpin(Handle, HostAddr, TextSink) -> Status;
        note(Handle, Note, Slice<u8>, TextSink) -> Status;
        open_interop(Handle, &mut Interop, TextSink) -> Status;
        wait_interop(Handle, &Interop, TextSink) -> Status;
        close_interop(Handle, &Interop, TextSink) -> Status;
        allocate_many(Handle, *mut Order, usize, &mut usize, TextSink) -> Status;
        free_many(Handle, Slice<DeviceAddr>, &mut usize, TextSink) -> Status;
        copy_many(Handle, &mut Queue, Slice<Transfer>, &mut usize, TextSink) -> Status;
        connect(Reporter, TextSink) -> Status;
        image_at(usize, &mut usize, &mut Slice<u8>, TextSink) -> Status;
        view(u32, DeviceAddr, usize, &mut HostAddr, TextSink) -> Status;
        launch_size(Handle, &RawLaunch, &mut LaunchSize, TextSink) -> Status;
        shared_memory_limit(Handle, &mut usize, TextSink) -> Status;
    }
}
