//! What leaves the runtime: its [`Event`]s, the file that keeps them, [`findings`] and their report,
//! and the [`tally`] on which the verdict of a run rests.

pub mod checker;
mod event;
mod file;
pub mod findings;
pub mod mpi;
mod operation;
mod source;
pub mod tally;

pub use event::{
    Clause, DeviceEvent, DeviceName, Directive, Event, Item, Mapping, UNNUMBERED, Work,
};
pub use file::{EventFile, Header, ReadError, Record, VERSION, Writer, now};
pub use operation::{Action, Call, Op, Step, StepKind, Subject};
pub use source::{Site, VariableName, file_name};

/// The environment variable that names the folder for the files of events. Unset, none is written.
pub const VARIABLE: &str = "SIMRUN_EVENTS";

/// With this variable at 1, the runtime waits for each copy and fill, so that their times are true.
pub const TIMING_VARIABLE: &str = "SIMRUN_TIMING";

/// With this variable at 1 too, it writes an [`Event::Digest`] after each copy.
pub const DIGESTS_VARIABLE: &str = "SIMRUN_DIGESTS";

/// This process's rank, if an MPI launcher or Slurm started it.
pub fn rank() -> Option<u32> {
    use simrun_sys::environment::at_start;
    // A batch script has Slurm's variable too, although it is no task of a job step.
    let is_batch_script = at_start("SLURM_JOB_ID").is_some() && at_start("SLURM_STEP_ID").is_none();
    // Slurm's comes last, since another launcher's ranks may all inherit one value of it.
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"]
        .into_iter()
        .filter(|name| !is_batch_script || *name != "SLURM_PROCID")
        .find_map(|name| at_start(name)?.to_str()?.trim().parse().ok())
}
