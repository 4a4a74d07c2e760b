//! Whose offload runtime is calling the driver, and what the verdict on its run needs.
//!
//! Simrun's runtime attaches itself, and then counts kernels, injects faults and reports findings.
//! libgomp and LLVM's libomptarget know nothing of that. For their programs the driver does the
//! counting, loads Simrun's runtime only to report through it, and refuses the settings that need more.

use std::fmt::Display;
use std::path::Path;

use simrun_events::findings::{CHECK_SYMBOL, Kind, RawFinding, Stack, UNTESTED_STATUS};
use simrun_events::tally::{self, Count};
use simrun_plugin_api::{Reporter, Urgency};
use simrun_scenario::config::{Config, DeviceConfig};
use simrun_sys::libgomp;
use simrun_sys::loaded::{self, Handle};

/// The caller of the driver.
#[derive(Clone, Copy, Default)]
pub struct Client {
    /// Whether it is Simrun's runtime, through the `sim-gpu` plugin.
    pub is_attached: bool,
    /// Whether it is libgomp.
    pub is_libgomp: bool,
    /// Where findings go. A copy of the driver outside the runtime's folder only prints them.
    pub reporter: Option<Reporter>,
}

impl Client {
    /// Finds a reporter for a runtime that has not attached itself.
    pub fn connect(&mut self) {
        let runtime = loaded::this_object().path().with_file_name("../libomptarget.so");
        // Under `simrun exec` the loader would find the runtime even for a path that does not exist.
        if self.is_attached || !runtime.exists() {
            return;
        }
        // SAFETY: the library is Simrun's runtime, whose function has this type. It is opened locally,
        // so none of its routines takes the place of the program's.
        self.reporter = unsafe {
            let runtime = Handle::open(runtime.as_os_str(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            let get = runtime
                .ok()
                .and_then(|it| it.bind::<extern "C" fn() -> Reporter>(c"simrun_reporter"));
            get.map(|get| get())
        };
    }

    /// Whether the verdict on the run rests on the driver, since no runtime of ours is above it.
    pub fn is_foreign(&self) -> bool {
        !self.is_attached && self.reporter.is_some()
    }

    /// Whether `simrun fc --check` has linked a program from gfortran, whose images have no mark.
    pub fn is_built_for_checks(&self) -> bool {
        self.is_foreign() && loaded::symbol(CHECK_SYMBOL).is_some()
    }

    /// Counts something that Simrun's runtime would have counted.
    pub fn count(&self, count: Count) {
        if self.is_foreign() {
            tally::count(count);
        }
    }

    /// Stops a run whose settings only the fault layer or the runtime's events could honour.
    pub fn refuse_unsupported(&self, config: &Config) {
        let is_timed = std::env::var_os(simrun_events::TIMING_VARIABLE).is_some_and(|it| it == "1");
        let needs = [
            (config.census, "`sweep` is"),
            (!config.faults.is_empty(), "faults are"),
            (is_timed, "profiles and traces are"),
            (
                !config.devices.iter().all(DeviceConfig::is_plain),
                "a device's `profile`, and all its other settings but `memory` and `multiprocessors`, are",
            ),
        ];
        if let Some((_, what)) =
            needs.into_iter().find(|(is_needed, _)| *is_needed && self.is_foreign())
        {
            let runtime =
                if libgomp::has_nvptx_plugin() { "GCC's libgomp" } else { "another runtime" };
            stop_untested(format_args!(
                "{what} not available for a program that offloads through {runtime}, \
                 which bypasses Simrun's: build it with `simrun cc --gpu`"
            ));
        }
    }

    /// Notes that libgomp has come to ask for devices, if that is so.
    pub fn note_gcc_program(&mut self) {
        self.is_libgomp = self.reporter.is_some() && libgomp::has_nvptx_plugin();
        if self.is_libgomp && !libgomp::objects_with_regions().is_empty() {
            tally::count(Count::GccPrograms);
        }
        self.refuse_regions_without_code();
    }

    /// libgomp runs a region on the host without a word if its object has no code for the GPU.
    pub fn refuse_regions_without_code(&self) {
        let objects = self.is_libgomp.then(libgomp::objects_with_regions).unwrap_or_default();
        if let Some((object, _)) = objects.iter().find(|(_, it)| !it.has_device_code) {
            refuse_region_without_code(&object.path());
        }
    }

    /// Stops a supervised program with regions whose libgomp has no device, and so would use the host.
    /// A run that asks for no GPUs is left to the supervisor, since its program may be meant to fail.
    pub fn refuse_libgomp_without_devices(&self, gpus: usize) {
        let policy = std::env::var("OMP_TARGET_OFFLOAD").unwrap_or_default();
        if policy.trim().eq_ignore_ascii_case("disabled")
            || std::env::var_os(tally::VARIABLE).is_none()
            || self.is_libgomp && gpus == 0
        {
            return;
        }
        let advice = match (self.is_libgomp, libgomp::has_nvptx_plugin()) {
            (true, _) => {
                "libgomp has declined it, as it does for a `requires` clause that it lacks"
            }
            (_, true) => "leave `sim-gpu` among the plugins",
            _ => "install libgomp's nvptx plugin, which Debian calls libgomp-plugin-nvptx1",
        };
        stop_untested(format_args!(
            "{} has regions from GCC, and can run none on the virtual GPU: {advice}",
            simrun_sys::process::executable().display()
        ));
    }

    /// Reports the mistake that makes a call fail.
    ///
    /// Simrun's runtime adds the construct and its variables when the call returns to it. That needs
    /// the thread of the construct, which `is_in_call` says that this is. Otherwise the program ends.
    pub fn report(&self, raw: RawFinding, gpu: usize, is_in_call: bool) {
        self.send(RawFinding { fails_operation: true, ..raw }, gpu, is_in_call);
    }

    /// Reports any mistake. The program ends only after one that makes a call fail.
    pub fn send(&self, raw: RawFinding, gpu: usize, is_in_call: bool) {
        if self.is_attached && is_in_call {
            return raw.send_or_print(self.reporter, Urgency::OnReturn);
        }
        let mut raw = crate::memory::with_mapping(raw);
        let is_null = raw.address.is_some_and(|address| address < simrun_sys::PAGE);
        if self.is_libgomp && is_null && raw.kind == Kind::DeviceFault {
            let help = "GCC gives a region null for a pointer to data that is not mapped: \
                        if that is the case, map the data, as in `map(p[0:n])`";
            raw.help.get_or_insert_with(|| help.into());
        }
        if raw.callers.is_empty() {
            raw.callers = Stack::of_caller();
        }
        raw.device = (!self.is_attached).then_some(gpu as u32);
        let urgency = if raw.fails_operation { Urgency::Fatal } else { Urgency::Now };
        raw.send_or_print(self.reporter, urgency);
    }
}

/// Ends the program because libgomp has no kernel for some region of an executable or library.
pub fn refuse_region_without_code(object: &Path) -> ! {
    stop_untested(format_args!(
        "{} has regions from GCC but no code for a GPU, so the host would run them: \
         compile and link all its files with -foffload=nvptx-none",
        object.display()
    ))
}

/// Ends the program because the virtual GPU cannot test it, which is no fault of the program's.
pub fn stop_untested(message: impl Display) -> ! {
    stop(Count::DeviceFailures, UNTESTED_STATUS, message)
}

/// Ends the program with an error. Its exit handlers do not run, since they may call the driver.
pub fn stop(reason: Count, status: i32, message: impl Display) -> ! {
    tally::count(reason);
    simrun_sys::stdio::try_flush_output();
    simrun_sys::print("error", message);
    simrun_sys::libomp::remove_marker_file();
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(status) }
}
