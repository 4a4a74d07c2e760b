//! Called for `target`, `target data`, `target enter data`, `target exit data` and `target update`.
//!
//! With `nowait` the compiler makes the same calls from inside a libomp task, which holds the
//! dependences and runs on a helper thread. So every call here simply blocks.

use std::ffi::c_char;

use simrun_core::{Construct, Directive, Ran, Result, Runtime};
use simrun_plugin_api::HostAddr;
use simrun_sys::libomp::Ident;

use crate::instance::runtime;
use crate::report::{guarded, stop, stop_for};
use crate::{environment, findings, log, ompt, pace};
use simrun_decode::{Components, Items, KernelArguments, MapArrays, Mapper, RawItem, Selections};

/// Decodes a construct and has `perform` run it. A failure stops the program.
///
/// # Safety
/// The arguments must be those that the compiler passed.
#[inline]
unsafe fn run(
    (directive, nowait): (Directive, bool),
    (at, device): (*const Ident, i64),
    (count, arrays): (usize, &MapArrays),
    region: Option<HostAddr>,
    perform: impl FnOnce(&Runtime, &Construct<'_>) -> Result<Ran>,
) -> Ran {
    let (runtime, device) = (runtime(), environment::device_or_default(device));
    if nowait {
        pace::note_nowait();
    }
    let mut selections = Selections::default();
    let mut items = Items::new();
    // SAFETY: the caller's promise.
    let site = unsafe { simrun_decode::site(at) };
    // SAFETY: the caller's promise; the program answers for the memory that its clauses name.
    let outcome = unsafe {
        (arrays.decode(
            count,
            directive,
            || simrun_decode::clang_versions(runtime),
            &mut selections,
            &mut items,
        ))
        .map_err(|error| error.at(site))
        .and_then(|()| {
            ompt::observed(nowait, || perform(runtime, &Construct::new(device, site, &items)))
        })
    };
    if outcome.as_ref().map_or(true, |ran| *ran == Ran::OnDevice && directive == Directive::Target)
    {
        log::table_if_wanted(runtime, device);
    }
    let construct = findings::RunningConstruct { device, site, items: &items, region };
    let cause = findings::report_pending(Some(&construct), outcome.as_ref().err());
    if matches!(outcome, Ok(Ran::OnDevice)) {
        findings::check_scalars(&construct);
        if directive == Directive::Target {
            pace::note_kernel(runtime);
        }
    }
    outcome.unwrap_or_else(|error| stop_for(&error, cause, &error))
}

/// Returns nonzero to have the compiled code run the host's version.
#[unsafe(no_mangle)]
unsafe extern "C" fn __tgt_target_kernel(
    at: *const Ident,
    device: i64,
    _teams: i32,
    _threads: i32,
    region: HostAddr,
    arguments: *const KernelArguments,
) -> i32 {
    // SAFETY: the compiler's arguments.
    guarded(|| unsafe {
        let arguments = KernelArguments::checked(arguments)
            .unwrap_or_else(|error| stop(error.at(simrun_decode::site(at))));
        let launch = |runtime: &Runtime, construct: &Construct<'_>| {
            let construct = construct.with_convention(arguments.convention());
            runtime.target(&construct, region, arguments.size())
        };
        i32::from(
            run(
                (Directive::Target, arguments.is_nowait()),
                (at, device),
                (arguments.count(), &arguments.arrays),
                Some(region),
                launch,
            ) == Ran::OnHost,
        )
    })
}

/// # Safety
/// The arguments must be those that the compiler passed.
unsafe fn run_data(
    (directive, nowait): (Directive, bool),
    place: (*const Ident, i64),
    count: i32,
    arrays: MapArrays,
) {
    let perform = |runtime: &Runtime, construct: &Construct<'_>| match directive {
        // SAFETY: only the construct's own items ask for an address.
        Directive::EnterData => runtime
            .enter_data(construct, |index, address| unsafe { arrays.give_back(index, address) }),
        Directive::ExitData => runtime.exit_data(construct),
        _ => runtime.update(construct),
    };
    // SAFETY: the caller's promise.
    guarded(|| unsafe {
        run((directive, nowait), place, (count.max(0) as usize, &arrays), None, perform)
    });
}

/// The `nowait` forms have four more arguments, which are always zero.
macro_rules! data_entry_points {
    ($($directive:ident: $($name:ident = $nowait:literal),*;)*) => {$($(
        versioned!($name);

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            at: *const Ident,
            device: i64,
            count: i32,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const u64,
            names: *const *const c_char,
            mappers: *const Option<Mapper>,
        ) {
            let arrays = MapArrays { bases, begins, sizes, types, names, mappers };
            // SAFETY: the compiler's arguments.
            unsafe { run_data((Directive::$directive, $nowait), (at, device), count, arrays) }
        }
    )*)*};
}

data_entry_points! {
    EnterData: __tgt_target_data_begin_mapper = false, __tgt_target_data_begin_nowait_mapper = true;
    ExitData: __tgt_target_data_end_mapper = false, __tgt_target_data_end_nowait_mapper = true;
    Update: __tgt_target_data_update_mapper = false, __tgt_target_data_update_nowait_mapper = true;
}

#[unsafe(no_mangle)]
extern "C" fn __tgt_push_mapper_component(
    components: &mut Components,
    base: HostAddr,
    begin: HostAddr,
    size: i64,
    bits: u64,
    name: *const c_char,
) {
    guarded(|| components.push(RawItem { base, begin, size, bits, name }));
}

/// A mapper adds this to the 16 bits of MEMBER_OF. They may overflow, since nothing reads them.
#[unsafe(no_mangle)]
extern "C" fn __tgt_mapper_num_components(components: &Components) -> i64 {
    components.len() as i64
}

versioned!(__tgt_target_kernel, __tgt_push_mapper_component, __tgt_mapper_num_components);
