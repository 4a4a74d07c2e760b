//! What the calling thread is doing, from the runtime's events.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use simrun_events::VariableName;
use simrun_plugin_api::{Allocation, DeviceAddr, Error, Result, Transfer};
use simrun_sys::{loaded, stack};

struct Context {
    /// The construct's site, which is empty until it is known; none outside constructs.
    site: Option<String>,
    /// The position of the step that began the construct.
    construct: Option<usize>,
    /// The list item of each allocation or copy that has been announced and has not finished.
    variables: VecDeque<String>,
    /// The failure that ended a batch. The runtime asks for that operation again, to learn its cause.
    failure: Option<(Request, Error)>,
}

/// An operation that can come in a batch.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Allocate(Allocation),
    Free(DeviceAddr),
    Copy(Transfer),
}

thread_local! {
    /// With no destructor, it works while the program exits. Between calls it owns no memory.
    static CONTEXT: RefCell<ManuallyDrop<Context>> = const {
        let context = Context { site: None, construct: None, variables: VecDeque::new(), failure: None };
        RefCell::new(ManuallyDrop::new(context))
    };
}

/// Tells this thread from every other that is alive.
pub fn thread() -> usize {
    CONTEXT.with(|context| context.as_ptr().addr())
}

pub fn begin(site: String) {
    CONTEXT.with_borrow_mut(|context| context.site = Some(site));
}

pub fn end() {
    CONTEXT.with_borrow_mut(|context| (context.site, context.construct) = (None, None));
}

pub fn set_construct(step: Option<usize>) {
    CONTEXT.with_borrow_mut(|context| context.construct = step);
}

pub fn construct() -> Option<usize> {
    CONTEXT.with_borrow(|context| context.construct)
}

pub fn announce(name: VariableName<'_>) {
    let name = name.expression().unwrap_or_default().into_owned();
    CONTEXT.with_borrow_mut(|context| context.variables.push_back(name));
}

/// Forgets the oldest announced operation.
pub fn finish_first() {
    CONTEXT.with_borrow_mut(|context| {
        context.variables.pop_front();
        if context.variables.is_empty() {
            context.variables = VecDeque::new();
        }
    });
}

/// The list item of the operation at this position among those that have not finished.
pub fn variable(position: usize) -> String {
    CONTEXT.with_borrow(|context| context.variables.get(position).cloned().unwrap_or_default())
}

/// Does the operation at each position of a batch, and returns how many came before the first failure.
/// That failure waits for [`check_repeat`], so that no operation is counted or tried twice.
pub fn batch(
    requests: impl Iterator<Item = Request>,
    mut operation: impl FnMut(usize) -> Result<()>,
) -> usize {
    let mut done = 0;
    let mut failure = None;
    for request in requests {
        if let Err(error) = operation(done) {
            failure = Some((request, error));
            break;
        }
        done += 1;
    }
    CONTEXT.with_borrow_mut(|context| context.failure = failure);
    done
}

/// Fails if `request` is the operation that has just ended a batch.
pub fn check_repeat(request: Request) -> Result<()> {
    match CONTEXT.with_borrow_mut(|context| context.failure.take()) {
        Some((failed, error)) if failed == request => Err(error),
        _ => Ok(()),
    }
}

/// The construct's source line. For a routine, or without `-g`, the program's calling code.
pub fn site() -> String {
    CONTEXT.with_borrow_mut(|context| match &mut context.site {
        None => caller(),
        Some(site) => {
            if site.is_empty() {
                *site = caller();
            }
            site.clone()
        }
    })
}

/// `file+offset` of the code that called the runtime, which is the same in every run.
fn caller() -> String {
    let Some((address, object)) = stack::first_outside(loaded::this_object()) else {
        return String::new();
    };
    let path = object.name.to_string_lossy();
    let name = if path.is_empty() { "program" } else { simrun_events::file_name(&path) };
    format!("{name}+{:#x}", address - object.base)
}
