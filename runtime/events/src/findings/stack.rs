//! Stacks taken without the heap, so that a signal handler can leave one for another process.

use std::ops::ControlFlow;

use super::Frame;

/// The runtime's own frames take up to half of these.
const DEPTH: usize = 64;
const NAME_BYTES: usize = 8192;

#[derive(Clone, Copy)]
#[repr(C)]
struct Entry {
    instruction: usize,
    base: usize,
    /// Where in `names` its object's path lies.
    name: [usize; 2],
}

/// The innermost frames of a stack. Any bytes are a stack, and zeros are an empty one.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stack {
    depth: usize,
    names_len: usize,
    entries: [Entry; DEPTH],
    names: [u8; NAME_BYTES],
}

impl Stack {
    /// A stack of no frames.
    pub const EMPTY: Self = Self {
        depth: 0,
        names_len: 0,
        entries: [Entry { instruction: 0, base: 0, name: [0; 2] }; DEPTH],
        names: [0; NAME_BYTES],
    };

    /// The frames of the calling thread.
    pub fn of_caller() -> Vec<Frame> {
        let mut stack = Box::new(Self::EMPTY);
        stack.unwind(None);
        stack.frames()
    }

    /// The frame of one instruction in this process.
    pub fn of_instruction(instruction: usize) -> Vec<Frame> {
        let mut stack = Box::new(Self::EMPTY);
        stack.push(instruction);
        stack.frames()
    }

    /// Adds the calling thread's frames: all, or those outside the one that is at `after`.
    pub fn unwind(&mut self, mut after: Option<usize>) {
        simrun_sys::stack::walk(|frame| {
            match after {
                None => self.push(frame.instruction()),
                Some(_) => drop(after.take_if(|after| *after == frame.instruction())),
            }
            if self.depth < DEPTH { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
    }

    /// Adds the frames of the code that a signal has interrupted at an instruction. Its handler calls this.
    pub fn unwind_from(&mut self, instruction: usize) {
        self.push(instruction);
        self.unwind(Some(instruction));
    }

    /// Adds the frame of an instruction, if it lies in a loaded object and there is room.
    pub fn push(&mut self, instruction: usize) {
        let object = simrun_sys::loaded::containing(instruction).filter(|_| self.depth < DEPTH);
        let Some((base, name)) = object.map(|it| (it.base, it.name.to_bytes())) else { return };
        let known = self.entries[..self.depth].iter().find(|it| it.base == base).map(|it| it.name);
        let start = self.names_len;
        if known.is_none() {
            let Some(room) = self.names.get_mut(start..start + name.len()) else { return };
            room.copy_from_slice(name);
            self.names_len += name.len();
        }
        self.entries[self.depth] =
            Entry { instruction, base, name: known.unwrap_or([start, self.names_len]) };
        self.depth += 1;
    }

    /// Drops all frames.
    pub fn clear(&mut self) {
        (self.depth, self.names_len) = (0, 0);
    }

    /// Its frames, the innermost first. That of the process's executable has an empty `object`.
    pub fn frames(&self) -> Vec<Frame> {
        let frame = |&Entry { instruction, base, name: [start, end] }: &Entry| Frame {
            object: String::from_utf8_lossy(self.names.get(start..end).unwrap_or_default()).into(),
            in_image: false,
            base,
            offset: instruction.wrapping_sub(base),
        };
        self.entries.iter().take(self.depth).map(frame).collect()
    }
}
