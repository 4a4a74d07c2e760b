//! The stacks of GCC's OpenMP kernels.
//!
//! GCC keeps one stack for each warp in global memory, side by side in one allocation, and the top of
//! each in a shared variable. A kernel's second and third arguments are the start of the first stack
//! and the size of each. A function that calls others stores its new top, and that store is watched.

use simrun_events::findings::POISON;

use super::Translator;
use crate::access::{Address, SHARED_WINDOW};
use crate::block::Context;
use crate::fault::{Cause, StepResult, stop};
use crate::lanes::{Value, first_lane};
use crate::program::shared_address;
use crate::warp::WarpState;

impl Translator<'_> {
    /// Adds a step before a store, if that may move the top of a stack.
    pub(super) fn watch_soft_stack(&mut self, address: Address, value: Value) {
        let opcode = self.module.opcode(&self.function.instructions[self.instruction as usize]);
        if let Some(slot) = self.program.soft_stacks.filter(|_| opcode == "st.shared.u64") {
            let tops = SHARED_WINDOW + shared_address(slot);
            self.push(move |warp: &mut WarpState, context: &mut Context<'_>| {
                let lane = first_lane(warp.active);
                let own = tops + 8 * u64::from(warp.threads[1].0[lane]);
                if address.read(warp).0[lane] != own {
                    return Ok(());
                }
                let old_top = context.read::<u64>(warp, lane, own)?;
                context.move_soft_top(warp, old_top, warp.registers.get(value, lane))
            });
        }
    }
}

impl Context<'_> {
    /// Stops a stack from growing into its neighbour, and poisons a new frame for the checks.
    fn move_soft_top(&mut self, warp: &WarpState, old_top: u64, new_top: u64) -> StepResult {
        let &[_, first, size] = self.grid.launch.parameters.as_chunks().0 else { return Ok(()) };
        let [first, size] = [first, size].map(u64::from_le_bytes);
        let number = self.block_number * u64::from(self.grid.launch.block[1]) + warp.index as u64;
        let bottom = first.wrapping_add(number.wrapping_mul(size));
        // In a `simd` loop, the top is an address in each lane's own stack instead.
        if old_top.wrapping_sub(bottom) > size || new_top >= old_top {
            return Ok(());
        }
        if new_top < bottom {
            let cause = Cause::StackOverflow { limit: size as usize, can_be_raised: false };
            return stop(first_lane(warp.active), cause);
        }
        let len = (old_top - new_top) as usize;
        let frame =
            self.checks.as_ref().and_then(|_| self.grid.gpu.memory.view(new_top as usize, len));
        if let Some(frame) = frame.filter(|frame| frame.extent().gpu.is_some()) {
            // SAFETY: the view has these bytes.
            unsafe { frame.as_ptr().write_bytes(POISON, len) };
        }
        Ok(())
    }
}
