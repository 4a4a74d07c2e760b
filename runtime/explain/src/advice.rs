//! The likely fix for each kind of mistake. Where the facts do not show one, there is none.

use simrun_events::findings::{Coverage, Finding, Kind, ListItem, MappingHistory, RawFinding};
use simrun_events::{Clause, Directive};

use crate::source::Source;
use crate::spelling::{Language, line_of};
use crate::symbols::Symbols;
use crate::{gpu, pointer};

/// Parts of the names of the routines and directives that wait for a lock.
const LOCKING: [&str; 5] = ["set_lock", "set_nest_lock", "test_lock", "test_nest_lock", "critical"];

pub fn fix(finding: &Finding, raw: &RawFinding, symbols: &mut Symbols) -> Option<String> {
    let name = finding.variable.as_ref().and_then(|variable| variable.name.as_ref());
    let construct = finding.construct.as_ref().map(|place| &place.file);
    let language = Language::of(construct.or(finding.file.as_ref()));
    Some(match (finding.kind, &raw.history) {
        (Kind::HostPointerOnDevice, _) => {
            pointer::advice(raw, symbols, language).unwrap_or_else(|| {
                format!(
                    "map the memory that the pointer leads to, as in `map({})`",
                    language.section("p", "n")
                )
            })
        }
        (Kind::DevicePointerOnHost, _) => {
            "copy the data with `omp_target_memcpy`, or use the pointer in a target region".into()
        }
        (Kind::WrongDevice, _) => {
            "use the device that holds the memory, or copy it over with `omp_target_memcpy`".into()
        }
        (Kind::OutOfBounds, _) if raw.is_item_too_long => match language {
            Language::C => {
                "shorten the section: it is `[first:length]`, counted in elements and not in bytes"
            }
            Language::Fortran => "keep the section within the bounds of its array",
        }
        .into(),
        (Kind::OutOfBounds, _) => match name {
            Some(name) if name.contains(':') => {
                format!("widen `{name}` to all that is used, or correct the index")
            }
            Some(name) => format!("correct the index, or make `{name}` larger"),
            None => "check the index, offset and length against the size that was allocated".into(),
        },
        (Kind::UseAfterFree, _) => "keep the data mapped or allocated until its last use".into(),
        (Kind::InvalidFree, _) => {
            "free each result of `omp_target_alloc` once, on the device that it came from".into()
        }
        (Kind::MisalignedAccess, _) => {
            "align the data for its type, or copy it with `memcpy` instead of casting the pointer"
                .into()
        }
        (Kind::StaleRead, Some(history)) => Read { finding, history, language }.stale()?,
        (Kind::UninitializedRead, Some(history)) => {
            Read { finding, history, language }.undefined()?
        }
        (Kind::UninitializedRead, None) => undefined_without_history(finding),
        // Whoever finds these knows better what to say of them, and a crash may have any cause.
        (Kind::StaleRead | Kind::Race | Kind::Deadlock | Kind::DeviceFault, _) => return None,
    })
}

/// A read of a mapping's stale or undefined bytes.
struct Read<'a> {
    finding: &'a Finding,
    history: &'a MappingHistory,
    language: Language,
}

impl Read<'_> {
    fn stale(&self) -> Option<String> {
        let MappingHistory { is_read_by_host, has_ended, made_by, ended_by, .. } = self.history;
        let (side, other) =
            if *is_read_by_host { ("the host", "a kernel") } else { ("a kernel", "the host") };
        let only = match self.history.has_own_changes {
            true => {
                format!(", for just the elements that {other} changes, since {side} changes it too")
            }
            false => String::new(),
        };
        if !is_read_by_host {
            let reader = if self.finding.construct.is_some() { "the kernel" } else { "this" };
            return Some(format!(
                "add {} before {reader}{only}{}",
                self.update("to"),
                self.why("to")
            ));
        }
        if !has_ended {
            return Some(format!(
                "add {} before this{only}{}",
                self.update("from"),
                self.why("from")
            ));
        }
        let ended_by = ended_by.as_ref()?;
        let is_one_construct = made_by.as_ref().is_some_and(|it| it.place == ended_by.place);
        match (ended_by.clause, ended_by.coverage) {
            (Clause::To, Coverage::Holds) => self.change(ended_by, "tofrom"),
            (Clause::Alloc, Coverage::Holds) if is_one_construct => self.change(ended_by, "from"),
            _ if ended_by.directive == Directive::ExitData && !is_one_construct => {
                let item =
                    ended_by.name.as_deref().filter(|_| ended_by.coverage == Coverage::Holds);
                let (update, line) = (self.update_of("from", item), self.line(ended_by)?);
                Some(format!(
                    "add {update} before {line}, which unmaps these bytes without a copy{only}"
                ))
            }
            _ => None,
        }
    }

    fn undefined(&self) -> Option<String> {
        let MappingHistory { is_read_by_host, is_new, has_own_changes, made_by, .. } = self.history;
        let made_by = made_by.as_ref().filter(|it| it.coverage == Coverage::Holds)?;
        let copying = match made_by.clause {
            Clause::From => "tofrom",
            Clause::Alloc => "to",
            // They were undefined on the host too.
            _ => return None,
        };
        Some(match self.change(made_by, copying) {
            change if *is_read_by_host => {
                format!("{}, or copy back only what the kernels write", change?)
            }
            change if *is_new => format!("{}, or write the data before it is read", change?),
            _ => {
                let only =
                    if *has_own_changes { " for the elements that no kernel writes" } else { "" };
                let (update, why) = (self.update("to"), self.why("to"));
                format!(
                    "write the data before it is read, or add {update} before the kernel{only}{why}"
                )
            }
        })
    }

    fn line(&self, item: &ListItem) -> Option<String> {
        Some(line_of(item.place.as_ref()?, self.finding.file.as_ref()))
    }

    /// The advice to give a list item another map type.
    fn change(&self, item: &ListItem, map_type: &str) -> Option<String> {
        let old = match item.clause {
            Clause::To => "to",
            Clause::From => "from",
            _ => "alloc",
        };
        let (name, at) = (
            item.name.as_deref().unwrap_or("..."),
            self.line(item).map(|line| format!(" at {line}")),
        );
        Some(format!("use `map({map_type}: {name})` in place of `{old}`{}", at.unwrap_or_default()))
    }

    /// The directive that updates the data, under the name that the kernel's construct has for it.
    fn update(&self, direction: &str) -> String {
        let item = self.history.used_by.as_ref().and_then(|item| match item.coverage {
            Coverage::Holds => item.name.clone(),
            // Only a whole array has a length that is known.
            _ if self.finding.mapping_stack.is_empty() => None,
            _ => Some(self.language.section(item.name.as_ref()?.split('[').next()?, "n")),
        });
        self.update_of(direction, item.as_deref())
    }

    fn update_of(&self, direction: &str, item: Option<&str>) -> String {
        let mapped_as = self.history.made_by.as_ref().and_then(|it| it.name.as_deref());
        let mapped_as =
            mapped_as.or(self.finding.variable.as_ref().and_then(|it| it.name.as_deref()));
        let device = self.finding.device.filter(|it| *it != 0).map(|it| format!(" device({it})"));
        let (name, device) = (item.or(mapped_as).unwrap_or("..."), device.unwrap_or_default());
        let directive =
            self.language.directive(&format!("omp target update {direction}({name}){device}"));
        match item.is_none() && !self.finding.mapping_stack.is_empty() {
            true => format!("`{directive}`, with the name that the data has here,"),
            false => format!("`{directive}`"),
        }
    }

    /// Why a `map` clause is not enough.
    fn why(&self, direction: &str) -> String {
        match self.history.made_by {
            Some(_) => format!(": while data stays mapped, `map({direction}: ...)` copies nothing"),
            None => {
                ": a `declare target` variable is always mapped, so `map` never copies it".into()
            }
        }
    }
}

fn undefined_without_history(finding: &Finding) -> String {
    let is_openacc = || {
        let source = Source::read(finding.file.as_ref()?)?;
        Some(source.is_openacc_at(source.on_line(finding.line?).start))
    };
    let Some(variable) = finding.variable.as_ref().filter(|it| it.mapped_at.is_some()) else {
        return "write it or copy it in before it is read: allocated and private data starts undefined".into();
    };
    let item = variable.name.as_deref().unwrap_or("...");
    // The construct that makes a mapping is the only one whose clause copies.
    let line = variable
        .mapped_at
        .as_ref()
        .map(|at| line_of(at, finding.file.as_ref()))
        .unwrap_or_default();
    match is_openacc().unwrap_or(false) {
        true => format!("copy it in with `copyin({item})` or `copy` at {line}, or write it first"),
        false => {
            format!("copy it in with `map(to: {item})` or `tofrom` at {line}, or write it first")
        }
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
