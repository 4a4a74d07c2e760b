//! Called by the constructor and the exit handler of each executable or library with device code.

use simrun_plugin_api::HostAddr;

use crate::instance::{self, runtime};
use crate::report::{guarded, stop};
use crate::{environment, ompt};
use simrun_decode::Descriptor;

#[unsafe(no_mangle)]
unsafe extern "C" fn __tgt_register_lib(descriptor: &Descriptor) {
    guarded(|| {
        crate::findings::checker::connect();
        let key = HostAddr::from_ptr(descriptor);
        let origin = simrun_sys::loaded::containing(key.0).map(|object| object.path());
        let origin =
            origin.map_or_else(|| format!("the code at {key}"), |path| path.display().to_string());
        // SAFETY: the compiler's descriptor lives as long as its library, which unregisters first.
        let library = unsafe { descriptor.decode(origin) };
        let library = library.unwrap_or_else(|error| stop(error));
        if !environment::offload_is_disabled() {
            runtime().open_drivers(&library);
        }
        runtime().register(key, library).unwrap_or_else(|error| stop(error));
        ompt::library_registered();
    });
}

#[unsafe(no_mangle)]
extern "C" fn __tgt_unregister_lib(descriptor: *const Descriptor) {
    // A child that simply exits has done nothing wrong.
    if instance::was_forked_mid_call() {
        return;
    }
    guarded(|| {
        runtime().unregister(HostAddr::from_ptr(descriptor));
        crate::findings::report_pending(None, None);
        ompt::library_unregistered();
    });
}

/// A library calls this to have the runtime ready before any image is registered.
#[unsafe(no_mangle)]
extern "C" fn __tgt_rtl_init() {
    guarded(|| _ = runtime());
}

/// The counterpart has nothing to do, since the runtime lasts as long as the process.
#[unsafe(no_mangle)]
extern "C" fn __tgt_rtl_deinit() {}

/// Later compilers put `requires` in the entry table.
#[unsafe(no_mangle)]
extern "C" fn __tgt_register_requires(_flags: i64) {
    stop(
        "this program calls __tgt_register_requires, as those from clang 18 or older do; rebuild it with clang 19 to 23",
    );
}

versioned!(
    __tgt_register_lib,
    __tgt_unregister_lib,
    __tgt_register_requires,
    __tgt_rtl_init,
    __tgt_rtl_deinit
);
