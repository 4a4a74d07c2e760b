//! A warp, and which of its lanes run next.
//!
//! Lanes that are at the same place form a group, and run together. A branch on which they disagree
//! splits the group. The group that is deepest in calls and earliest in its function always runs
//! first, and `code::flow` has ordered the code so that this makes lanes meet again as soon as they
//! can. Code from GCC relies on that.
//!
//! A group that spins on a lock would starve the lane that holds it. So a group that keeps reading
//! the same values from the same addresses yields to the others, as it does on GPUs from Volta on.

use std::cmp::Reverse;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use smallvec::SmallVec;

use crate::access::{Access, Stacks};
use crate::block::{BARRIERS, Context, place_of};
use crate::check::WarpOrder;
use crate::code::{Barrier, Call, Code, End};
use crate::fault::{
    AccessKind, Cause, Deadlock, Fault, SourceFrame, StepResult, Stop, ThreadId, stop,
};
use crate::grid::Grid;
use crate::lanes::{Class, lanes_of};
use crate::lanes::{
    LANES, Mask, PerClass, Registers, Row, Selection, Value, first_lane, lanes_where,
};

/// After this many polls that bring no news, a group is taken to be spinning.
const IDLE_POLLS: u32 = 4;
/// After this many turns, a group yields even if it does not seem to be spinning.
const TURNS_BEFORE_YIELDING: u32 = 1024;
/// How many calls and returns a warp may make in one turn.
const CALLS_IN_A_TURN: usize = 4096;
/// The least stack that a call takes on a GPU, for its return address and saved registers.
const CALL_BYTES: i64 = 16;

/// What steps work on.
pub(crate) struct WarpState {
    pub(crate) registers: Registers,
    /// The lanes that are running.
    pub(crate) active: Mask,
    pub(crate) selection: Selection,
    /// Its number in its block.
    pub(crate) index: usize,
    /// The place of each lane in the block.
    pub(crate) threads: [Row<u32>; 3],
    pub(crate) stacks: Stacks,
    /// How far the stacks of the active lanes may grow.
    pub(crate) stack_limit: i64,
    /// The height of those stacks when the lanes entered their parallel region. Where all threads run
    /// the code before a region, clang gives each its own copy of the variables that it shares.
    pub(crate) shared_stack: u64,
    /// Whether it should let another warp run at the end of this iteration.
    gives_way: bool,
    /// How many turns it is to leave to the other warps.
    pub(crate) naps: u32,
    /// How many threads voted true and false at the last barrier that took a vote.
    pub(crate) votes: [u32; 2],
    /// How often it has read the time, and its count of cycles.
    pub(crate) time_reads: u64,
    pub(crate) cycles: u32,
    /// How many times it has gone round a loop.
    pub(crate) iterations: u32,
    /// What it has seen of other threads' accesses, if the program is checked.
    pub(crate) order: Option<Box<WarpOrder>>,
    /// Digests of the latest polls, and how many polls in a row have repeated one of them.
    polls: [u64; 8],
    idle_polls: u32,
}

impl WarpState {
    #[inline(always)]
    fn activate(&mut self, lanes: Mask) {
        self.active = lanes;
        self.selection.set(lanes);
    }

    /// Notes a load or an atomic operation by which a lane may be waiting for another.
    #[inline]
    pub(crate) fn note_poll(&mut self, address: u64, value: u64) {
        let digest = address ^ value.rotate_left(48);
        if self.polls.contains(&digest) {
            self.idle_polls += 1;
        } else {
            self.polls.rotate_right(1);
            (self.polls[0], self.idle_polls) = (digest, 0);
        }
    }

    /// Notes that an atomic operation has changed memory, so that its lanes are not merely waiting.
    /// If they may have taken a piece of work by it, the other warps should get their share.
    pub(crate) fn note_progress(&mut self, may_take_work: bool) {
        self.gives_way |= may_take_work;
        self.idle_polls = 0;
    }

    /// Moves the tops of the active lanes' stacks.
    #[inline(always)]
    pub(crate) fn set_stack_tops(&mut self, tops: &Row<u64>, context: &Context<'_>) -> StepResult {
        let mut own = Row::splat(0);
        own.update(&self.selection, tops);
        let highest = own.0.iter().fold(0, |highest, top| u64::max(highest, *top));
        if highest > Stacks::MAX_BYTES || highest as i64 > self.stack_limit {
            let lane = own.0.iter().position(|top| *top == highest).unwrap_or(0);
            return stop(lane, stack_overflow(context.grid, highest as i64 > self.stack_limit));
        }
        self.stacks.reserve(highest);
        self.stacks.tops.update(&self.selection, tops);
        Ok(())
    }
}

fn stack_overflow(grid: &Grid, can_be_raised: bool) -> Cause {
    let limit = if can_be_raised { grid.settings.stack_bytes } else { Stacks::MAX_BYTES as usize };
    Cause::StackOverflow { limit, can_be_raised }
}

/// A call that some lanes are in.
struct Frame<'g> {
    code: &'g Code,
    /// The frame of the caller, and the index of the basic block that ends in the call.
    caller: Option<(Rc<Frame<'g>>, u32)>,
    /// Where its registers start.
    base: PerClass,
    depth: u32,
    /// A GPU's driver gives a kernel all the stack that it is sure to need, and only a fixed amount
    /// for recursion. So this rises with each function that is entered for the first time.
    stack_limit: i64,
    /// See [`WarpState::shared_stack`].
    shared_stack: Option<u64>,
}

impl<'g> Frame<'g> {
    fn and_callers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| Some(&*frame.caller.as_ref()?.0))
    }

    /// Where its registers end.
    fn end(&self) -> PerClass {
        [0, 1, 2].map(|class| self.base[class] + self.code.rows[class])
    }

    /// Its function, and the place in its caller.
    fn place(&self) -> (*const Code, Option<u32>) {
        (self.code, self.caller.as_ref().map(|(_, site)| *site))
    }

    /// Whether two frames were reached by the same calls, perhaps at different times.
    fn is_like(&self, other: &Self) -> bool {
        let pairs = self.and_callers().zip(other.and_callers());
        pairs.take_while(|(a, b)| !std::ptr::eq(*a, *b)).all(|(a, b)| a.place() == b.place())
    }

    /// The source of one of its instructions, and of the calls that have led here.
    fn stack(&self, grid: &Grid, instruction: u32) -> Vec<SourceFrame> {
        let calls = self.and_callers().filter_map(|frame| frame.caller.as_ref());
        let calls = calls
            .map(|(caller, site)| (caller.code, caller.code.blocks[*site as usize].instruction));
        let places = std::iter::once((self.code, instruction)).chain(calls);
        places.flat_map(|(code, at)| grid.program().source_of(code.function, at)).collect()
    }
}

/// Lanes that are at the same place.
#[derive(Clone)]
struct Group<'g> {
    lanes: Mask,
    frame: Rc<Frame<'g>>,
    /// The index of the basic block that they are to run next.
    next: u32,
    /// The instruction at which they last paused.
    paused_at: u32,
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Status {
    Ready,
    /// It was spinning, and lets all other groups run first.
    Yielded,
    /// It waits until all these lanes wait for the same ones.
    AtWarpBarrier(Mask),
    AtBarrier(Arrival),
}

/// The arrival of a warp at a barrier of its block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Arrival {
    pub(crate) barrier: u8,
    /// Whether the warp stays until the barrier is complete.
    pub(crate) waits: bool,
    /// How many of its threads vote true and false, if the barrier takes a vote.
    pub(crate) votes: [u8; 2],
    /// How many threads the barrier is for, or zero for all.
    pub(crate) threads: u32,
}

impl Barrier {
    #[inline(always)]
    fn arrival(&self, warp: &WarpState) -> Arrival {
        let get = |value| warp.registers.get(value, first_lane(warp.active)) as u32;
        let count = |lanes: Mask| (lanes & warp.active).count_ones() as u8;
        let votes = self.vote.map(|predicate| warp.registers.row::<u8>(predicate).mask());
        Arrival {
            barrier: (get(self.number) % BARRIERS as u32) as u8,
            waits: self.waits,
            votes: votes.map_or([0; 2], |yes| [count(yes), count(!yes)]),
            threads: get(self.threads),
        }
    }
}

/// Why a warp's turn has ended.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    Preempted,
    /// It has done nothing but wait for memory to change.
    Spinning,
    AtBarrier(Arrival),
    Ended,
}

pub(crate) struct Warp<'g> {
    pub(crate) state: WarpState,
    /// The lanes that the block has threads for, and those of them that have not ended.
    started: Mask,
    live: Mask,
    /// All groups but the one that is running.
    groups: Vec<Group<'g>>,
    /// How many more times it may go round a loop in this turn.
    pub(crate) loops: usize,
    /// The same for calls and returns.
    calls: usize,
    preemptions: u32,
}

/// Why a group has stopped running.
enum Halt {
    /// It has joined the other groups, or ended.
    Parked,
    Spinning,
    Paused(Pause),
}

impl<'g> Warp<'g> {
    pub(crate) fn new(grid: &Grid, index: usize) -> Self {
        let places: [_; LANES] =
            std::array::from_fn(|lane| place_of((index * LANES + lane) as u64, grid.launch.block));
        let state = WarpState {
            registers: Registers::default(),
            active: 0,
            selection: Selection::ALL,
            index,
            threads: [0, 1, 2].map(|dimension| Row::from_fn(|lane| places[lane][dimension])),
            stacks: Stacks::new(),
            stack_limit: 0,
            shared_stack: 0,
            gives_way: false,
            naps: 0,
            votes: [0; 2],
            time_reads: 0,
            cycles: 0,
            iterations: 0,
            order: None,
            polls: [0; _],
            idle_polls: 0,
        };
        Self { state, started: 0, live: 0, groups: Vec::new(), loops: 0, calls: 0, preemptions: 0 }
    }

    /// Puts its lanes at the start of the kernel, with the arguments in their registers.
    pub(crate) fn start(&mut self, grid: &'g Grid, block: [u32; 3]) -> Result<(), Box<Fault>> {
        let crate::Launch { kernel, parameters, .. } = &grid.launch;
        let code = match grid.program().code_at(kernel.0.address).expect("a kernel has code") {
            Ok(code) => code,
            Err(error) => {
                let (cause, thread) = (Cause::Unsupported(error.clone()), self.thread(block, 0));
                return Err(Fault::new(cause, thread, Vec::new()));
            }
        };
        self.state.registers.reserve(code.rows);
        for (bytes, rows) in kernel.parameters().iter().zip(&code.parameters) {
            for (bytes, row) in parameters[bytes.clone()].chunks(8).zip(rows.clone()) {
                let word = bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
                self.state.registers.wide[row] = Row::splat(word);
            }
        }
        self.state.stacks.tops = Row::splat(0);
        self.state.order = grid.checks.as_ref().map(|_| Box::new(WarpOrder::new(self.state.index)));
        self.started = Mask::MAX >> LANES.saturating_sub(grid.threads - self.state.index * LANES);
        self.live = self.started;
        let stack_limit = (grid.settings.stack_bytes as u64 + code.stack_bytes) as i64;
        let frame = Rc::new(Frame {
            code,
            caller: None,
            base: [0; 3],
            depth: 0,
            stack_limit,
            shared_stack: None,
        });
        self.groups.push(Group {
            lanes: self.live,
            frame,
            next: 0,
            paused_at: 0,
            status: Status::Ready,
        });
        Ok(())
    }

    /// Takes a turn, in which it may go round loops this many times.
    #[inline]
    pub(crate) fn run(
        &mut self,
        grid: &'g Grid,
        context: &mut Context<'_>,
        loops: usize,
    ) -> Result<Pause, Box<Fault>> {
        (self.loops, self.calls) = (loops, CALLS_IN_A_TURN);
        if self.state.naps > 0 {
            self.state.naps -= 1;
            return Ok(Pause::Preempted);
        }
        let mut pause = Pause::Spinning;
        loop {
            let Some(group) = self.take_next() else {
                if self.wake(|status| status == Status::Yielded) {
                    return Ok(pause);
                }
                match self.leave_barriers(context)? {
                    Some(pause) => return Ok(pause),
                    None => continue,
                }
            };
            match self.run_group(grid, context, group)? {
                Halt::Parked => pause = Pause::Preempted,
                Halt::Spinning => {}
                Halt::Paused(pause) => return Ok(pause),
            }
        }
    }

    #[inline(always)]
    fn take_next(&mut self) -> Option<Group<'g>> {
        if let [Group { status: Status::Ready, .. }] = self.groups[..] {
            return self.groups.pop();
        }
        let ready = self.groups.iter().enumerate().filter(|(_, it)| it.status == Status::Ready);
        let (index, _) = ready.min_by_key(|(_, it)| (Reverse(it.frame.depth), it.next))?;
        Some(self.groups.swap_remove(index))
    }

    /// Adds lanes to the groups, joining any that are at the same place for the same reason.
    #[inline]
    fn park(&mut self, group: Group<'g>) {
        let is_alike = |other: &&mut Group<'g>| {
            (other.next, other.status) == (group.next, group.status)
                && other.frame.is_like(&group.frame)
        };
        match self.groups.iter_mut().find(is_alike) {
            Some(other) => other.lanes |= group.lanes,
            None => self.groups.push(group),
        }
    }

    /// Makes some groups ready. Says whether there were any.
    fn wake(&mut self, is_wanted: impl Fn(Status) -> bool) -> bool {
        let woken: SmallVec<[_; 4]> =
            self.groups.extract_if(.., |it| is_wanted(it.status)).collect();
        let has_any = !woken.is_empty();
        woken.into_iter().for_each(|group| self.park(Group { status: Status::Ready, ..group }));
        has_any
    }

    /// Wakes the lanes at a warp's barrier that is complete. Says whether there was one.
    fn leave_warp_barrier(&mut self, context: &Context<'_>) -> Result<bool, Box<Fault>> {
        let at = |members| {
            self.groups.iter().filter(move |it| it.status == Status::AtWarpBarrier(members))
        };
        let complete = self.groups.iter().find_map(|group| {
            let Status::AtWarpBarrier(members) = group.status else { return None };
            let arrived = at(members).fold(0, |lanes, group| lanes | group.lanes);
            (members & self.live & !arrived == 0).then_some((group, members))
        });
        let Some((group, members)) = complete else { return Ok(false) };
        let code = group.frame.code;
        if at(members).count() > 1 && code.exchanges_values(context.grid.program(), group.paused_at)
        {
            let cause = "the lanes that are to exchange values here are at different instructions";
            let cause =
                Cause::Unsupported(code.error(context.grid.program(), group.paused_at, cause));
            return Err(self.group_fault(context, group, cause));
        }
        let arrived = at(members).fold(0, |lanes, group| lanes | group.lanes);
        self.note_meeting(context, arrived, Value::Constant(members.into()));
        Ok(self.wake(|status| status == Status::AtWarpBarrier(members)))
    }

    /// Tells the checks that some lanes have come to a barrier of the warp. Those that name the same
    /// `members` meet each other, and any of the members that have ended.
    #[inline(always)]
    fn note_meeting(&mut self, context: &Context<'_>, lanes: Mask, members: Value) {
        if self.state.order.is_none() {
            return;
        }
        for (lanes, members) in self.split(lanes, members) {
            let lanes = lanes | members as Mask & self.started & !self.live;
            if let Some(order) = &mut self.state.order {
                context.note_meeting(order, (lanes != self.started).then_some(lanes));
            }
        }
    }

    /// Finds a way on when no group is ready. Returns why the turn ends, unless some lanes can go on.
    fn leave_barriers(&mut self, context: &Context<'_>) -> Result<Option<Pause>, Box<Fault>> {
        if self.live == 0 {
            return Ok(Some(Pause::Ended));
        }
        if self.leave_warp_barrier(context)? {
            return Ok(None);
        }
        // A warp arrives at a barrier when all its lanes have, even by different instructions.
        let mut joint: Option<Arrival> = None;
        for group in &self.groups {
            match (group.status, &mut joint) {
                (Status::AtBarrier(arrival), None) => joint = Some(arrival),
                (Status::AtBarrier(arrival), Some(joint)) if arrival.barrier == joint.barrier => {
                    joint.waits |= arrival.waits;
                    joint.votes = [0, 1].map(|vote| joint.votes[vote] + arrival.votes[vote]);
                }
                (status, _) => {
                    let is_block = matches!(status, Status::AtBarrier(_));
                    let deadlock = if is_block { Deadlock::Barrier } else { Deadlock::Warp };
                    return Err(self.group_fault(context, group, Cause::Deadlock(deadlock)));
                }
            }
        }
        self.wake(|_| true);
        Ok(joint.map(Pause::AtBarrier))
    }

    /// The earliest basic block of a frame at which another group is ready, or zero if a group is
    /// ready in a deeper frame. The running group gives way when it gets that far.
    #[inline(always)]
    fn meeting_point(&self, frame: &Frame<'g>) -> u32 {
        let ready = self.groups.iter().filter(|it| it.status == Status::Ready);
        let ahead = ready.filter(|it| it.frame.depth >= frame.depth);
        ahead
            .map(|it| if it.frame.depth > frame.depth { 0 } else { it.next })
            .min()
            .unwrap_or(u32::MAX)
    }

    /// Runs a group for as long as it is the one that should run.
    #[inline(always)]
    fn run_group(
        &mut self,
        grid: &'g Grid,
        context: &mut Context<'_>,
        Group { mut lanes, mut frame, mut next, .. }: Group<'g>,
    ) -> Result<Halt, Box<Fault>> {
        let mut meeting_point = self.switch_to(lanes, &frame);
        loop {
            let block = &frame.code.blocks[next as usize];
            for step in &block.steps {
                if let Err(stop) = (step.action)(&mut self.state, context) {
                    self.stop(context, &frame, step.instruction, *stop)?;
                }
            }
            let paused_at = block.instruction;
            let ready =
                |lanes, frame, next| Group { lanes, frame, next, paused_at, status: Status::Ready };
            match block.end {
                End::Jump(target) => next = target,
                End::Branch { predicate, targets: [yes, no] } => {
                    let taken = self.state.registers.row::<u8>(predicate).mask() & lanes;
                    if taken == lanes {
                        next = yes;
                    } else if taken == 0 {
                        next = no;
                    } else {
                        // The lanes with the earlier target go on, and the others wait.
                        let waiting = if yes < no { lanes & !taken } else { taken };
                        self.park(ready(waiting, frame.clone(), yes.max(no)));
                        (lanes, next) = (lanes & !waiting, yes.min(no));
                        meeting_point = meeting_point.min(yes.max(no));
                        self.state.activate(lanes);
                    }
                }
                End::Barrier(ref barrier, target) => {
                    let arrival = barrier.arrival(&self.state);
                    if lanes == self.live {
                        self.groups.push(ready(lanes, frame, target));
                        return Ok(Halt::Paused(Pause::AtBarrier(arrival)));
                    }
                    // It is not joined to another group, since the votes of both must be counted.
                    let status = Status::AtBarrier(arrival);
                    self.groups.push(Group { status, ..ready(lanes, frame, target) });
                    return Ok(Halt::Parked);
                }
                End::WarpBarrier(members, target) => {
                    next = target;
                    let get = |lane| self.state.registers.get(members, lane) as Mask;
                    let absent = self.live & !lanes;
                    if absent != 0 && lanes_of(lanes).any(|lane| get(lane) & absent != 0) {
                        return self.wait_for_lanes(context, members, ready(lanes, frame, next));
                    }
                    self.note_meeting(context, lanes, members);
                }
                End::Exit | End::Return
                    if matches!(block.end, End::Exit) || frame.caller.is_none() =>
                {
                    self.live &= !lanes;
                    return Ok(Halt::Parked);
                }
                ref end => {
                    let moved =
                        self.transfer(grid, context, end, ready(lanes, frame.clone(), next));
                    let group = match moved {
                        Ok(group) => group,
                        Err(stop) => {
                            return self
                                .stop(context, &frame, paused_at, *stop)
                                .map(|()| Halt::Parked);
                        }
                    };
                    // Calls are counted too, or a tree of them could keep the turn for ever.
                    self.calls -= 1;
                    meeting_point = self.switch_to(group.lanes, &group.frame);
                    if self.calls == 0 || self.state.naps > 0 {
                        self.calls = CALLS_IN_A_TURN;
                        return Ok(self.interrupt(context, group));
                    } else if group.next >= meeting_point {
                        self.park(group);
                        return Ok(Halt::Parked);
                    }
                    Group { lanes, frame, next, .. } = group;
                    continue;
                }
            }
            if next <= block.index {
                self.state.iterations = self.state.iterations.wrapping_add(1);
                self.loops = self.loops.saturating_sub(1);
                if self.loops == 0 || self.state.idle_polls >= IDLE_POLLS || self.state.gives_way {
                    return Ok(self.interrupt(context, ready(lanes, frame, next)));
                }
            }
            if next >= meeting_point {
                // Most often it has only caught up with the lanes that skipped a branch.
                match self.groups.last() {
                    Some(last)
                        if (last.next, last.status) == (next, Status::Ready)
                            && next == meeting_point
                            && Rc::ptr_eq(&last.frame, &frame) =>
                    {
                        lanes |= self.groups.pop().map_or(0, |last| last.lanes);
                        meeting_point = self.meeting_point(&frame);
                        self.state.activate(lanes);
                    }
                    _ => {
                        self.park(ready(lanes, frame, next));
                        return Ok(Halt::Parked);
                    }
                }
            }
        }
    }

    /// Makes some lanes the running ones, and returns their meeting point.
    #[inline(always)]
    fn switch_to(&mut self, lanes: Mask, frame: &Frame<'g>) -> u32 {
        self.state.activate(lanes);
        self.state.registers.base = frame.base;
        self.state.stack_limit = frame.stack_limit;
        self.state.shared_stack = frame.shared_stack.unwrap_or(0);
        self.meeting_point(frame)
    }

    /// Stops a group that is going round a loop.
    #[cold]
    fn interrupt(&mut self, context: &Context<'_>, group: Group<'g>) -> Halt {
        let is_spinning = std::mem::take(&mut self.state.idle_polls) >= IDLE_POLLS;
        self.preemptions = self.preemptions.wrapping_add(1);
        self.state.gives_way = false;
        // A warp is stuck only if all its groups are, so they all get turns while that is in question.
        let yields = group.frame.code.lanes_are_independent
            && (is_spinning
                || context.journal.is_some()
                || self.preemptions.is_multiple_of(TURNS_BEFORE_YIELDING));
        self.park(Group { status: if yields { Status::Yielded } else { Status::Ready }, ..group });
        match (is_spinning, yields) {
            (true, true) => Halt::Spinning,
            (true, false) => Halt::Paused(Pause::Spinning),
            (false, _) => Halt::Paused(Pause::Preempted),
        }
    }

    /// Has a group wait for the other lanes of the warp that each of its own names.
    #[cold]
    fn wait_for_lanes(
        &mut self,
        context: &Context<'_>,
        members: Value,
        group: Group<'g>,
    ) -> Result<Halt, Box<Fault>> {
        for (lanes, members) in self.split(group.lanes, members) {
            self.park(Group {
                lanes,
                status: Status::AtWarpBarrier(members as Mask),
                ..group.clone()
            });
        }
        while self.leave_warp_barrier(context)? {}
        Ok(Halt::Parked)
    }

    /// Sorts lanes by their values of an operand.
    fn split(&self, mut lanes: Mask, by: Value) -> SmallVec<[(Mask, u64); 2]> {
        let (registers, mut parts) = (&self.state.registers, SmallVec::new());
        while lanes != 0 {
            let value = registers.get(by, first_lane(lanes));
            let part = match by {
                Value::Constant(_) => lanes,
                _ => lanes & lanes_where(|lane| registers.get(by, lane) == value),
            };
            parts.push((part, value));
            lanes &= !part;
        }
        parts
    }

    /// Follows a call, a return or a jump through a table. Returns the lanes that are to go on, and
    /// parks any that have gone elsewhere.
    #[inline(never)]
    fn transfer(
        &mut self,
        grid: &'g Grid,
        context: &Context<'_>,
        end: &'g End,
        group: Group<'g>,
    ) -> StepResult<Group<'g>> {
        let selector = match end {
            End::Call(call) => call.callee,
            End::Table { index, .. } => *index,
            _ => return Ok(self.leave(group)),
        };
        let mut last = None;
        for (lanes, value) in self.split(group.lanes, selector) {
            let part = Group { lanes, ..group.clone() };
            let part = match end {
                End::Call(call) => self.enter(grid, context, call, value, part)?,
                End::Table { targets, .. } if let Some(&next) = targets.get(value as usize) => {
                    Group { next, ..part }
                }
                _ => return stop(first_lane(lanes), Cause::Trap),
            };
            if let Some(earlier) = last.replace(part) {
                self.park(earlier);
            }
        }
        Ok(last.unwrap_or(group))
    }

    fn enter(
        &mut self,
        grid: &'g Grid,
        context: &Context<'_>,
        call: &Call,
        address: u64,
        group: Group<'g>,
    ) -> StepResult<Group<'g>> {
        let (caller, lane) = (&*group.frame, first_lane(group.lanes));
        let code = match grid.program().code_at(address) {
            Some(Ok(code)) if !code.is_kernel => code,
            Some(Err(error)) => return stop(lane, Cause::Unsupported(error.clone())),
            _ => return context.bad_access(lane, address, &Access::generic(AccessKind::Call, 0)),
        };
        let is_recursive = caller.and_callers().any(|frame| std::ptr::eq(frame.code, code));
        let stack_limit =
            caller.stack_limit + if is_recursive { -CALL_BYTES } else { code.stack_bytes as i64 };
        if stack_limit < self.state.stacks.tops.0[lane] as i64 {
            return stop(lane, stack_overflow(grid, true));
        }
        let base = caller.end();
        self.state.registers.reserve([0, 1, 2].map(|class| base[class] + code.rows[class]));
        self.state.activate(group.lanes);
        let [from, to] = [caller.base, base].map(|base| base[Class::Wide as usize]);
        for (words, rows) in call.arguments.iter().zip(&code.parameters) {
            for (word, row) in words.iter().zip(rows.clone()) {
                self.copy_row(from + word, to + row);
            }
        }
        let shared_stack =
            caller.shared_stack.or(code.starts_region.then_some(self.state.stacks.tops.0[lane]));
        let (depth, caller) = (caller.depth + 1, Some((group.frame.clone(), group.next)));
        Ok(Group {
            frame: Rc::new(Frame { code, caller, base, depth, stack_limit, shared_stack }),
            next: 0,
            ..group
        })
    }

    fn leave(&mut self, group: Group<'g>) -> Group<'g> {
        let callee = &*group.frame;
        let Some((caller, site)) = &callee.caller else { return group };
        let End::Call(call) = &caller.code.blocks[*site as usize].end else { return group };
        let [from, to] = [callee.base, caller.base].map(|base| base[Class::Wide as usize]);
        for (words, rows) in call.results.iter().zip(&callee.code.results) {
            for (word, row) in words.iter().zip(rows.clone()) {
                self.copy_row(from + row, to + word);
            }
        }
        Group { frame: caller.clone(), next: call.next, ..group }
    }

    /// Copies the active lanes of a wide register between frames.
    fn copy_row(&mut self, from: usize, to: usize) {
        if let Ok([from, to]) = self.state.registers.wide.get_disjoint_mut([from, to]) {
            to.update(&self.state.selection, from);
        }
    }

    fn thread(&self, block: [u32; 3], lane: usize) -> ThreadId {
        ThreadId { block, thread: [0, 1, 2].map(|dimension| self.state.threads[dimension].0[lane]) }
    }

    /// Feeds a hasher all that decides what the warp does next, apart from the memory that it shares.
    pub(crate) fn hash_state(&self, hasher: &mut impl Hasher) {
        let WarpState { registers, stacks, time_reads, cycles, naps, .. } = &self.state;
        let ends = self.groups.iter().map(|group| group.frame.end());
        let rows = ends
            .fold([0; 3], |most: PerClass, end| [0, 1, 2].map(|class| most[class].max(end[class])));
        (registers.first(rows), stacks.in_use(), stacks.tops, time_reads, cycles, naps)
            .hash(hasher);
        for Group { lanes, frame, next, status, .. } in &self.groups {
            (lanes, next, status).hash(hasher);
            frame.and_callers().for_each(|frame| frame.place().hash(hasher));
        }
    }

    /// A fault at the place where the warp waits, or where it goes round a loop.
    pub(crate) fn waiting_fault(&self, context: &Context<'_>, cause: Cause) -> Box<Fault> {
        let can_run = |group: &Group<'_>| matches!(group.status, Status::Ready | Status::Yielded);
        let order = |it: &&Group<'_>| (!can_run(it), Reverse(it.frame.depth), it.next);
        let group = self.groups.iter().min_by_key(order).expect("a warp that waits has lanes");
        let paused_at = match cause {
            Cause::Deadlock(Deadlock::Loop { .. }) => {
                group.frame.code.blocks[group.next as usize].instruction
            }
            _ => group.paused_at,
        };
        self.group_fault(context, &Group { paused_at, ..group.clone() }, cause)
    }

    fn group_fault(&self, context: &Context<'_>, group: &Group<'g>, cause: Cause) -> Box<Fault> {
        let thread = self.thread(context.block, first_lane(group.lanes));
        Fault::new(cause, thread, group.frame.stack(context.grid, group.paused_at))
    }

    /// Deals with a step that has not simply ended. It is an error unless the kernel can go on.
    #[cold]
    fn stop(
        &self,
        context: &Context<'_>,
        frame: &Frame<'g>,
        instruction: u32,
        stop: Stop,
    ) -> Result<(), Box<Fault>> {
        let stack = frame.stack(context.grid, instruction);
        match (stop, &context.grid.checks) {
            (Stop::Fault { lane, cause }, _) => {
                return Err(Fault::new(cause, self.thread(context.block, lane), stack));
            }
            (Stop::Violation(sites), Some(checks)) => checks.complete(sites, stack),
            (Stop::Violation(_), None) => {}
        }
        Ok(())
    }
}
