//! The likely fix for each kind of mistake.

use simrun_events::findings::{Finding, Kind, RawFinding};

use crate::source::Source;
use crate::{gpu, pointer};

/// Parts of the names of the routines and directives that wait for a lock.
const LOCKING: [&str; 5] = ["set_lock", "set_nest_lock", "test_lock", "test_nest_lock", "critical"];

pub fn fix(finding: &Finding, raw: &RawFinding) -> Option<String> {
    let name = finding.variable.as_ref().and_then(|variable| variable.name.as_ref());
    Some(match finding.kind {
        Kind::HostPointerOnDevice => match host_pointer(finding, raw) {
            Some(name) => format!("`{name}` points to host memory: add `map({name}[0:n])`"),
            None => "map the memory that the pointer leads to, as in `map(p[0:n])`".into(),
        },
        Kind::DevicePointerOnHost => {
            "copy the data with `omp_target_memcpy`, or use the pointer in a target region".into()
        }
        Kind::WrongDevice => {
            "use the device that holds the memory, or copy it over with `omp_target_memcpy`".into()
        }
        Kind::OutOfBounds => match name {
            Some(name) => format!("widen `{name}` to all that is used, or correct the index"),
            None => "check the index, offset and length against the size that was allocated".into(),
        },
        Kind::UseAfterFree => "keep the data mapped or allocated until its last use".into(),
        Kind::InvalidFree => {
            "free each result of `omp_target_alloc` once, on the device that it came from".into()
        }
        Kind::MisalignedAccess => {
            "align the data for its type, or copy it with `memcpy` instead of casting the pointer"
                .into()
        }
        Kind::UninitializedRead => undefined_in_kernel(finding),
        // Whoever finds these knows better what to say of them, and a crash may have any cause.
        Kind::StaleRead | Kind::Race | Kind::Deadlock | Kind::DeviceFault => return None,
    })
}

fn host_pointer(finding: &Finding, raw: &RawFinding) -> Option<String> {
    let source = std::fs::read(finding.file.as_ref()?).ok()?;
    let source = String::from_utf8_lossy(&source);
    pointer::likeliest(source.lines().nth(finding.line? as usize - 1)?, &raw.pointer_holders)
}

fn undefined_in_kernel(finding: &Finding) -> String {
    let is_openacc = || {
        let source = Source::read(finding.file.as_ref()?)?;
        Some(source.is_openacc_at(source.on_line(finding.line?).start))
    };
    let Some(variable) = finding.variable.as_ref().filter(|it| it.mapped_at.is_some()) else {
        return "write it or copy it in before it is read: allocated and private data starts undefined".into();
    };
    let item = variable.name.as_deref().unwrap_or("...");
    match is_openacc().unwrap_or(false) {
        true => format!("copy it in with `copyin({item})` or `copy`, or write it first"),
        false => format!("copy it in with `map(to: {item})` or `tofrom`, or write it first"),
    }
}

/// Rewords the finding for an endless loop that is not the program's own. It may wait for a lock, and
/// since an optimiser leaves no trace of that on the stack, the source is asked too.
pub fn explain_loop(finding: &mut Finding, raw: &RawFinding) {
    let source = finding.file.as_deref().and_then(Source::read).zip(finding.line);
    let functions = || raw.source_stack.iter().filter_map(|frame| frame.function.as_ref());
    let is_there = |part: &&str| {
        functions().any(|name| name.contains(part) && gpu::is_in_runtime(name))
            || source.as_ref().is_some_and(|(source, line)| source.has_on_line(*line, part))
    };
    if LOCKING.iter().any(is_there) {
        finding.message = "threads wait for a lock that is never released".into();
        finding.help = Some(
            "release the lock on every path, and do not take it again while it is held".into(),
        );
    } else if raw.source_stack.first().is_some_and(|frame| !gpu::is_users(frame)) {
        finding.message = "threads wait in the device runtime for others that never come".into();
        let causes = "a thread may have called `exit` or passed a barrier by, or the runtime may be at fault";
        finding.notes.push(causes.into());
        finding.help = None;
    }
}
