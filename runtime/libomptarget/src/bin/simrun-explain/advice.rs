//! The likely fix for each kind of mistake.

use simrun_events::findings::{Finding, Kind, RawFinding};

use crate::pointer;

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
        Kind::Deadlock => {
            "make every thread of the team reach the same barriers, in the same order".into()
        }
        // The checker knows better what to say of its own, and a crash may have any cause.
        Kind::UninitializedRead | Kind::StaleRead | Kind::Race | Kind::DeviceFault => return None,
    })
}

fn host_pointer(finding: &Finding, raw: &RawFinding) -> Option<String> {
    let source = std::fs::read(finding.file.as_ref()?).ok()?;
    let source = String::from_utf8_lossy(&source);
    pointer::likeliest(source.lines().nth(finding.line? as usize - 1)?, &raw.pointer_holders)
}
