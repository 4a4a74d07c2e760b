//! Replaces a checked image's calls of the hooks for loads and stores by jumps to the checker's inline code.
//!
//! A call and its return take longer than the check. The compiler can inline only its own sanitizers'
//! checks, so this is done to the copy of the image that is loaded. Each call gets code of its own, in a
//! further segment. A call that is not found here merely stays slower.
//!
//! Without this, `triad` of `bench/kernels.c` takes over three times as long under `--check`.

use std::collections::HashMap;

use iced_x86::{Decoder, DecoderOptions};
use simrun_events::checker::{Checker, InlineCheck};
use simrun_sys::loaded;

use super::image::{Operand, ParsedImage, Segment};
use super::reach;

/// The opcodes of a call and of a jump, each of which four bytes of distance follow.
const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const CALL_BYTES: usize = 5;

/// The length of an access and whether it is a store, as in [`InlineCheck`].
type Hook = (usize, bool);

/// Changes the [inert copy](ParsedImage::inert_copy) of an image.
pub fn inline_checks(image: &ParsedImage<'_>, copy: &mut Vec<u8>, checker: &Checker) -> Option<()> {
    let segment = image.segments.iter().find(|segment| segment.executable)?;
    let (start, mut added, mut jumps) =
        (image.segments.last()?.pages().end, Vec::new(), Vec::new());
    for (call, (len, is_write)) in calls_of_hooks(image, segment, &copy[segment.file.clone()])? {
        let distance = start + added.len() - (segment.memory.start + call + CALL_BYTES);
        // The ends of the code must be in reach too.
        let distance = i32::try_from(distance).ok().filter(|it| *it < i32::MAX / 2)?;
        let mut check = InlineCheck { len, is_write, back: -distance, code: [0; _] };
        (checker.inline_check)(&mut check).then(|| added.extend(check.code))?;
        jumps.push((segment.file.start + call, distance));
    }
    (!jumps.is_empty()).then(|| image.add_code(copy, start, &added))??;
    for (at, distance) in jumps {
        copy[at..at + CALL_BYTES].copy_from_slice(&[&[JUMP][..], &distance.to_le_bytes()].concat());
    }
    Some(())
}

/// Whether the target of a jump out of a loaded image's code is an inline check. Their segment lies beyond
/// all others, where the linker puts only data.
pub fn is_check(target: usize) -> bool {
    loaded::containing(target)
        .is_some_and(|it| it.loaded_segments().last() == it.segment_at(target))
}

/// The offset in a segment's code of each call of a hook that can be inlined.
fn calls_of_hooks(
    image: &ParsedImage<'_>,
    segment: &Segment,
    code: &[u8],
) -> Option<Vec<(usize, Hook)>> {
    let imports: HashMap<_, _> = image.imports().ok()?.into_iter().collect();
    let mut pointers = HashMap::new();
    for fixup in image.fixups().ok()? {
        if let Operand::Import(index) = fixup.operand
            && let Some(hook) = hook_named(imports.get(&index)?.name)
        {
            pointers.insert(fixup.address.wrapping_sub(segment.memory.start), hook);
        }
    }
    // After bytes that are no instruction, it is not sure where the next one starts.
    let instructions =
        Decoder::new(64, code, DecoderOptions::NONE).into_iter().take_while(|it| !it.is_invalid());
    let calls = instructions.filter(|it| code[it.ip() as usize] == CALL).filter_map(|call| {
        let pointer = reach::import_at(code, call.near_branch_target() as usize)?;
        Some((call.ip() as usize, *pointers.get(&pointer)?))
    });
    Some(calls.collect())
}

fn hook_named(name: &str) -> Option<Hook> {
    let with = |start: &str, is_write| Some((name.strip_prefix(start)?, is_write));
    match with("__simrun_load", false).or_else(|| with("__simrun_store", true))? {
        ("N", is_write) => Some((0, is_write)),
        (len, is_write) => Some((len.parse().ok()?, is_write)),
    }
}
