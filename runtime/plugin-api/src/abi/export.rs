//! The plugin's side of the C table: from C calls to the traits.
//!
//! Every function here relies on the table's contract: a handle came from `start` and has not been
//! stopped, and slices and sinks are valid during the call.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;
use crate::{Device, Error, ErrorKind, Image, Plugin, Result};

/// Exports the [`Plugin`] that an expression creates as this shared library's table.
///
/// The expression is evaluated once, at the first call through the table. A library with a second
/// plugin gives that one's entry point a name, as in `export_plugin!(fn other_table = Other::new())`.
#[macro_export]
macro_rules! export_plugin {
    (fn $entry_point:ident = $create:expr) => {
        /// The table through which the runtime drives this plugin.
        #[unsafe(no_mangle)]
        pub extern "C" fn $entry_point() -> *const $crate::abi::Table {
            struct ThisLibrary;
            impl $crate::abi::export::Exported for ThisLibrary {
                fn plugin() -> &'static dyn $crate::Plugin {
                    static PLUGIN: ::std::sync::OnceLock<Box<dyn $crate::Plugin>> =
                        ::std::sync::OnceLock::new();
                    PLUGIN.get_or_init(|| Box::new($create)).as_ref()
                }
            }
            static TABLE: $crate::abi::Table = $crate::abi::export::table::<ThisLibrary>();
            &TABLE
        }
    };
    ($create:expr) => {
        $crate::export_plugin!(fn simrun_plugin_table = $create);
    };
}

/// Names the one plugin of a shared library. [`export_plugin!`] implements it.
pub trait Exported {
    /// The plugin.
    fn plugin() -> &'static dyn Plugin;
}

/// Defines the C function for a method of [`Device`], and gives it as an entry of the table.
macro_rules! entry {
    (|$device:ident $(, $name:ident: $type:ty)*| $body:expr) => {{
        unsafe extern "C" fn call(handle: Handle, $($name: $type,)* cause: TextSink) -> Status {
            // SAFETY: the table's contract, which passes on that of the trait's unsafe methods.
            unsafe {
                let $device = &**handle.cast::<Box<dyn Device>>();
                guarded(cause, || $body)
            }
        }
        Some(call)
    }};
}

/// The same for a method of [`Plugin`] that answers with an `Option`.
macro_rules! plugin_entry {
    (|$plugin:ident $(, $name:ident: $type:ty)*| $body:expr) => {{
        unsafe extern "C" fn call<E: Exported>($($name: $type,)* cause: TextSink) -> Status {
            let answer = || {
                let $plugin = E::plugin();
                $body.ok_or(Error::unsupported())
            };
            // SAFETY: the table's contract.
            unsafe { guarded(cause, answer) }
        }
        Some(call::<E>)
    }};
}

/// The table for an exported plugin.
pub const fn table<E: Exported>() -> Table {
    Table {
        version: VERSION,
        size: size_of::<Table>() as u32,
        recognises: Some(recognises::<E>),
        devices: Some(devices::<E>),
        rank_image: Some(rank_image::<E>),
        start: Some(start::<E>),
        stop: Some(stop),
        load: entry!(|device, raw: &RawImage, out: &mut ModuleId| {
            let image = Image {
                bytes: raw.bytes.items(),
                origin: &raw.origin.text(),
                device_number: raw.device_number,
                device_count: raw.device_count,
            };
            device.load(&image).map(|module| *out = module)
        }),
        kernel: entry!(|device, module: ModuleId, name: Slice<u8>, out: &mut KernelId| {
            device.kernel(module, &name.text()).map(|kernel| *out = kernel)
        }),
        global: entry!(|device, module: ModuleId, name: Slice<u8>, out: &mut Global| {
            device.global(module, &name.text()).map(|global| *out = global)
        }),
        construct: entry!(|device, module: ModuleId| device.construct(module)),
        unload: entry!(|device, module: ModuleId| device.unload(module)),
        allocate: entry!(|device, request: &Allocation, out: &mut DeviceAddr| {
            device.allocate(*request).map(|address| *out = address)
        }),
        free: entry!(|device, kind: MemoryKind, address: DeviceAddr| device.free(kind, address)),
        copy: entry!(|device, queue: &mut Queue, route: &Route, len: usize| {
            device.copy(queue, *route, len)
        }),
        launch: entry!(
            |device, queue: &mut Queue, raw: &RawLaunch| device.launch(queue, &raw.get())
        ),
        launch_size: entry!(|device, raw: &RawLaunch, out: &mut LaunchSize| {
            device.launch_size(&raw.get()).map(|size| *out = size)
        }),
        shared_memory_limit: entry!(|device, out: &mut usize| {
            device.shared_memory_limit().map(|bytes| *out = bytes)
        }),
        sync: entry!(|device, queue: &mut Queue| device.sync(queue)),
        set_indirect_calls: entry!(|device, table: Slice<IndirectCall>| {
            device.set_indirect_calls(table.items())
        }),
        copy_rows: entry!(|device, queue: &mut Queue, route: &Route, rows: &Rows| {
            device.copy_rows(queue, *route, *rows)
        }),
        fill: entry!(|device, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize| {
            device.fill(queue, at, byte, len)
        }),
        record_event: entry!(|device, queue: &mut Queue, out: &mut Event| {
            device.record_event(queue).map(|event| *out = event)
        }),
        wait_event: entry!(|device, event: Event| device.wait_event(event)),
        release_event: entry!(|device, event: Event| device.release_event(event)),
        open_interop: entry!(|device, out: &mut Interop| {
            device.open_interop().map(|interop| *out = interop)
        }),
        wait_interop: entry!(|device, interop: &Interop| device.wait_interop(interop)),
        close_interop: entry!(|device, interop: &Interop| device.close_interop(interop)),
        allocate_many: entry!(|device, orders: *mut Order, count: usize, out: &mut usize| {
            let orders = std::slice::from_raw_parts_mut(orders, count);
            device.allocate_many(orders).map(|done| *out = done)
        }),
        free_many: entry!(|device, addresses: Slice<DeviceAddr>, out: &mut usize| {
            device.free_many(addresses.items()).map(|done| *out = done)
        }),
        copy_many: entry!(|device, queue: &mut Queue, batch: Slice<Transfer>, out: &mut usize| {
            device.copy_many(queue, batch.items()).map(|done| *out = done)
        }),
        pin: entry!(|device, at: HostAddr, len: usize, out: &mut DeviceAddr| {
            device.pin(at, len).map(|address| *out = address)
        }),
        unpin: entry!(|device, at: HostAddr| device.unpin(at)),
        note: entry!(|device, note: Note, text: Slice<u8>| {
            device.note(note, &text.text());
            Ok(())
        }),
        connect: plugin_entry!(|plugin, reporter: Reporter| {
            plugin.connect(reporter);
            Some(())
        }),
        image_at: plugin_entry!(|plugin, at: usize, base: &mut usize, origin: &mut Slice<u8>| {
            plugin.image_at(at).map(|it| (*base, *origin) = (it.0, Slice::of(it.1.as_bytes())))
        }),
        view: plugin_entry!(|plugin,
                             index: u32,
                             at: DeviceAddr,
                             len: usize,
                             out: &mut HostAddr| {
            plugin.view(index, at, len).map(|view| *out = view)
        }),
    }
}

/// Runs an operation, and turns its error or panic into a status and a cause.
///
/// # Safety
/// `cause` must be valid.
#[inline]
unsafe fn guarded(cause: TextSink, operation: impl FnOnce() -> Result<()>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(operation)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => error,
        // Nothing is known of the device's state, nor of a kernel's, so nothing may be retried.
        Err(_) => Error::new(ErrorKind::KernelFault, "the plugin panicked, which is a bug in it"),
    };
    if !error.message.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { (cause.append)(cause.context, Slice::of(error.message.as_bytes())) };
    }
    error.kind as Status | if error.is_injected { INJECTED } else { 0 }
}

unsafe extern "C" fn recognises<E: Exported>(image: Slice<u8>) -> bool {
    // SAFETY: the table's contract.
    let image = unsafe { image.items() };
    catch_unwind(|| E::plugin().recognises(image)).unwrap_or(false)
}

unsafe extern "C" fn rank_image<E: Exported>(index: u32, image: Slice<u8>) -> u32 {
    // SAFETY: the table's contract.
    let image = unsafe { image.items() };
    catch_unwind(|| E::plugin().rank_image(index, image)).unwrap_or(0)
}

unsafe extern "C" fn devices<E: Exported>(
    visit: DeviceVisitor,
    context: *mut c_void,
    cause: TextSink,
) -> Status {
    let visit_all = || {
        for info in E::plugin().devices()? {
            let raw = RawDeviceInfo {
                name: Slice::of(info.name.as_bytes()),
                architecture: Slice::of(info.architecture.as_bytes()),
                uid: Slice::of(info.uid.as_bytes()),
                details: Slice::of(info.details.as_bytes()),
                memory: info.memory,
                capabilities: info.capabilities,
            };
            // SAFETY: the visitor and its context belong together, and `info` outlives the call.
            unsafe { visit(context, &raw) };
        }
        Ok(())
    };
    // SAFETY: the table's contract.
    unsafe { guarded(cause, visit_all) }
}

unsafe extern "C" fn start<E: Exported>(
    index: u32,
    requirements: Requirements,
    out: &mut Handle,
    cause: TextSink,
) -> Status {
    let start = || {
        *out = Box::into_raw(Box::new(E::plugin().start(index, requirements)?)).cast();
        Ok(())
    };
    // SAFETY: the table's contract.
    unsafe { guarded(cause, start) }
}

unsafe extern "C" fn stop(handle: Handle) {
    // SAFETY: `start` made the handle from this type, and it is not used again.
    let device = unsafe { Box::from_raw(handle.cast::<Box<dyn Device>>()) };
    // The panic hook has printed the cause, and there is nobody to return it to.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(device)));
}
