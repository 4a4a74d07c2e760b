//! Numbers for the instructions of the virtual GPU, which have no addresses.
//!
//! The GPU's driver gives the source lines of each, and gets a number that stands
//! for it wherever the engine expects a hook's caller.

use std::sync::Mutex;

use simrun_events::checker;
use simrun_events::findings::{Frame, RawFinding, SourceFrame};
use simrun_sys::lock;

/// The number of the first instruction, which is above every address of the program.
const FIRST_NUMBER: usize = 1 << 62;

/// The source lines of each instruction. A race may be found after its image has been unloaded.
static INSTRUCTIONS: Mutex<Vec<Vec<SourceFrame>>> = Mutex::new(Vec::new());

pub unsafe extern "C" fn number_instruction(bytes: *const u8, len: usize) -> usize {
    // SAFETY: the driver passes valid bytes.
    let stack = checker::decode(unsafe { std::slice::from_raw_parts(bytes, len) });
    let mut instructions = lock(&INSTRUCTIONS);
    instructions.push(stack.unwrap_or_default());
    // A frame has the address before its caller's, so the first caller is one above the first number.
    FIRST_NUMBER + instructions.len()
}

/// Replaces the numbers of the virtual GPU's instructions in a finding by their source lines.
pub fn add_source_lines(finding: &mut RawFinding) {
    let own = (&mut finding.stack, &mut finding.source_stack);
    let other = finding.other.as_mut().map(|it| (&mut it.stack, &mut it.source_stack));
    for (stack, source_stack) in other.into_iter().chain([own]) {
        let source = |frame: &Frame| {
            let index = frame.offset.checked_sub(FIRST_NUMBER)?;
            lock(&INSTRUCTIONS).get(index).cloned()
        };
        if let Some(source) = stack.first().and_then(source) {
            (*stack, *source_stack) = (Vec::new(), source);
        }
    }
}
