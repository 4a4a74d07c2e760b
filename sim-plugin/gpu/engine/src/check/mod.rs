//! The checks of `--check`: races between the threads of a kernel, and reads of undefined bytes.
//!
//! Each load, store and atomic operation of a checked program is followed by a step that comes here.
//! `sites` has what is known of the instruction, `order` says which earlier accesses happened before
//! it, `shadow` remembers those accesses, `deferred` keeps reads out of it for as long as nothing is
//! written, and `undefined` tells poison from data.

mod clock;
mod deferred;
mod observer;
mod order;
mod shadow;
mod sites;
mod undefined;

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use deferred::CoreLogs;
use deferred::Deferred;
pub use observer::{GlobalAccess, Observer};
pub(crate) use order::{Knowledge, WarpOrder};
use order::{SyncObjects, Times};
use rustc_hash::FxHashMap;
use shadow::{Format, Kind, PAGE, Page, Record, Shadow};
use simrun_sys::lock;
pub(crate) use sites::{Analysis, Site, Sites, is_runtime_variable};
pub(crate) use undefined::Lookalikes;

use crate::access::{GLOBAL, LOCAL_WINDOW, SHARED_WINDOW, uniform, window_at};
use crate::block::{BARRIERS, Context, place_of};
use crate::fault::{AccessKind, SourceFrame, StepResult, Stop, ThreadId};
use crate::grid::Grid;
use crate::lanes::{LANES, Mask, Row, first_lane, lanes_of, lanes_where};
use crate::memory::{Extent, Place, Usage};
use crate::program::{shared_address, shared_slot};
use crate::warp::WarpState;

/// The memory that a launch's shadow may take, however little the device has in use.
const LEAST_BUDGET: usize = 16 << 20;

/// A mistake after which a kernel can go on.
#[derive(Clone, Debug)]
pub enum Violation {
    /// Two threads used the same bytes in no defined order.
    Race(Race),
    /// A thread read bytes that nothing had written.
    UndefinedRead {
        /// The address, in its generic form.
        address: usize,
        /// What the address is.
        place: Place,
        /// The read.
        read: Party,
    },
    /// The record of accesses outgrew its limits and lost a part, so some races may have been missed.
    HistoryLost,
}

/// Two accesses to the same bytes that nothing orders. At least one writes, and not both are atomic.
/// It stands for all such pairs on one variable whose write is on the same line.
#[derive(Clone, Debug)]
pub struct Race {
    /// The address, in its generic form.
    pub address: usize,
    /// What the address is.
    pub place: Place,
    /// The access that came second in this run.
    pub later: Party,
    /// The access that came first. Its stack has only its own function, and what is inlined there.
    pub earlier: Party,
    /// Whether the write stores something where its thread has just loaded from, as `x += y` does.
    pub is_update: bool,
    /// Whether all these races were on one address.
    pub is_one_address: bool,
    /// Whether some were between different blocks, which no barrier can order.
    pub crosses_blocks: bool,
    /// Whether it is an atomic write and a load from GCC, which compiles `atomic read` to a plain
    /// load. Only the source can tell whether it is a race.
    pub may_be_atomic_read: bool,
}

/// One thread's access.
#[derive(Clone, Debug)]
pub struct Party {
    /// Whether it read, wrote or did both.
    pub kind: AccessKind,
    /// Whether it was atomic.
    pub is_atomic: bool,
    /// The thread.
    pub thread: ThreadId,
    /// The instruction and its callers, the innermost first.
    pub stack: Vec<SourceFrame>,
}

/// What the checks keep for one launch.
pub(crate) struct GridChecks {
    format: Format,
    shadow: Shadow,
    deferred: Deferred,
    objects: Mutex<SyncObjects>,
    /// Each violation with its number, by the sites that made it. An undefined read has no second.
    found: Mutex<FxHashMap<[u32; 2], (usize, Violation)>>,
}

/// What they keep for one block.
#[derive(Default)]
pub(crate) struct BlockChecks {
    /// The shadow of its shared memory, by page.
    pages: FxHashMap<u64, Page>,
    /// The last value that a whole warp has stored at each address there.
    stored: FxHashMap<u64, u64>,
    objects: SyncObjects,
    lookalikes: Lookalikes,
    /// What the warps that have arrived at each barrier know, and what those that have ended knew.
    pub(crate) arrived: [Knowledge; BARRIERS],
    pub(crate) ended: Knowledge,
}

impl GridChecks {
    /// `device_bytes` is the size of all allocations, which limits that of the shadow and the logs.
    pub(crate) fn new(blocks: u64, threads: usize, device_bytes: usize) -> Self {
        let (objects, found) = Default::default();
        let budget = device_bytes.saturating_add(device_bytes / 2).max(LEAST_BUDGET);
        let format = Format::new(blocks, threads);
        Self {
            format,
            shadow: Shadow::new(budget),
            deferred: Deferred::new(format, budget / 4),
            objects,
            found,
        }
    }

    /// Adds a new violation, once the warp has given it the stack of the thread that found it.
    pub(crate) fn complete(&self, sites: [u32; 2], stack: Vec<SourceFrame>) {
        if let Some((
            _,
            Violation::Race(Race { later: party, .. })
            | Violation::UndefinedRead { read: party, .. },
        )) = lock(&self.found).get_mut(&sites)
        {
            party.stack = stack;
        }
    }

    /// The violations of the whole launch in the order of their discovery, with one for each cause.
    pub(crate) fn finish(&self, grid: &Grid) -> Vec<Violation> {
        let mut found: Vec<_> = lock(&self.found).drain().collect();
        found.sort_by_key(|(_, (number, _))| *number);
        let (mut violations, mut causes) = (Vec::new(), FxHashMap::default());
        for (sites, (_, mut violation)) in found {
            if let Violation::Race(race) = &mut violation {
                if race.is_on_errno()
                    || grid.launch.kernel.0.is_made_spmd && race.is_guarded_update()
                {
                    continue;
                }
                let sites = sites.map(|site| grid.program().sites.get(site));
                race.is_update = sites.iter().flatten().any(|site| site.is_update.load(Relaxed));
                match causes.entry(race.cause()) {
                    Entry::Vacant(cause) => _ = cause.insert(violations.len()),
                    Entry::Occupied(cause) => {
                        if let Violation::Race(first) = &mut violations[*cause.get()] {
                            first.absorb(race);
                        }
                        continue;
                    }
                }
            }
            violations.push(violation);
        }
        // A read that comes too early is one mistake, and the race says more about it.
        let raced_on: Vec<_> = (violations.iter())
            .filter_map(|violation| match violation {
                Violation::Race(race) if !race.may_be_atomic_read => variable_at(&race.place),
                _ => None,
            })
            .collect();
        violations.retain(|violation| match violation {
            Violation::UndefinedRead { place, .. } => {
                variable_at(place).is_none_or(|it| !raced_on.contains(&it))
            }
            _ => true,
        });
        violations
            .extend(self.shadow.has_lost_history.load(Relaxed).then_some(Violation::HistoryLost));
        violations
    }

    pub(crate) fn forget(&self, addresses: Range<u64>) {
        self.shadow.forget(addresses);
    }
}

/// The address that stands for the variable at some place.
fn variable_at(place: &Place) -> Option<usize> {
    match place {
        Place::Live(extent) | Place::Shared(Some(extent)) => Some(extent.start),
        _ => None,
    }
}

impl Race {
    /// The variable, and the lines that must be the same for two races to count as one.
    fn cause(&self) -> (Option<usize>, Vec<(Option<String>, u32)>) {
        let parties = [&self.later, &self.earlier].into_iter();
        let lines = parties.filter(|it| it.kind != AccessKind::Read || self.may_be_atomic_read);
        let line =
            |party: &Party| party.stack.first().map(|frame| (frame.file.clone(), frame.line));
        let mut lines: Vec<_> = lines.filter_map(line).collect();
        lines.sort();
        lines.truncate(if self.may_be_atomic_read { 2 } else { 1 });
        (variable_at(&self.place), lines)
    }

    /// Whether it is on the state of GCC's C library, which has one `errno` for all threads.
    fn is_on_errno(&self) -> bool {
        matches!(&self.place, Place::Live(Extent { usage: Usage::Variable(name), .. }) if &**name == "impure_data")
    }

    /// Whether it has the shape that LLVM gives to `x += y` when it lets all threads run the code that
    /// one thread should: all of them load, and only the first stores.
    fn is_guarded_update(&self) -> bool {
        let mut parties = [&self.later, &self.earlier];
        parties.sort_by_key(|party| party.kind != AccessKind::Read);
        let [read, write] = parties;
        let line = |party: &Party| party.stack.first().map(|frame| frame.line);
        (read.kind, write.kind, write.thread.thread)
            == (AccessKind::Read, AccessKind::Write, [0; 3])
            && line(read) == line(write)
            && !self.crosses_blocks
    }

    fn absorb(&mut self, other: &Self) {
        self.is_update |= other.is_update;
        self.is_one_address &= other.is_one_address && other.address == self.address;
        self.crosses_blocks |= other.crosses_blocks;
    }
}

/// A race as one step finds it.
struct Conflict {
    lane: usize,
    earlier: Record,
    /// Whether it is the only address that raced, and whether any race was with another block.
    is_one_address: bool,
    crosses_blocks: bool,
}

/// One instruction's access, as the checks see it.
pub(crate) struct Observed<'a> {
    pub(crate) site: &'a Site,
    pub(crate) size: u64,
    pub(crate) addresses: &'a Row<u64>,
    /// What each lane has loaded or stored.
    pub(crate) values: &'a Row<u64>,
    /// Whether all lanes are active and use consecutive elements of global memory, as they mostly do.
    pub(crate) is_whole_row: bool,
}

impl Observed<'_> {
    /// The lanes whose addresses lie in a range, whether they are active or not.
    #[inline(always)]
    fn lanes_in(&self, Range { start, end }: Range<u64>) -> Mask {
        let is_inside = |lane: usize| self.addresses.0[lane].wrapping_sub(start) < end - start;
        match self.is_whole_row {
            true if is_inside(0) && is_inside(LANES - 1) => Mask::MAX,
            _ => lanes_where(is_inside),
        }
    }
}

impl Context<'_> {
    /// Checks an access that has just been made without a fault.
    #[inline(always)]
    pub(crate) fn check(&mut self, warp: &mut WarpState, access: &Observed<'_>) -> StepResult {
        let Observed { site, addresses, is_whole_row, .. } = *access;
        let (grid, first) = (self.grid, addresses.0[first_lane(warp.active)]);
        let releasing = warp.order.as_mut().map_or(0, |order| std::mem::take(&mut order.releasing));
        if window_at(first) == SHARED_WINDOW
            && grid.program().is_runtime_slot(shared_slot(first - SHARED_WINDOW))
        {
            return Ok(());
        }
        let undefined = self.check_definedness(warp, access);
        if let Some(observer) = &grid.observer {
            self.observe(&**observer, access, warp.active & access.lanes_in(GLOBAL));
        }
        // Below that height, each thread's stack has its own copy of variables that are meant to be one.
        let private = LOCAL_WINDOW + warp.shared_stack..LOCAL_WINDOW + SHARED_WINDOW;
        let private = if is_whole_row { 0 } else { access.lanes_in(private) };
        // Whoever acquires what an atomic write releases may use its word as any other, and on another
        // core may already have done so.
        let lanes = warp.active & !private & !releasing;
        if lanes != 0 && !site.is_runtime {
            let is_uniform = if is_whole_row {
                lanes.is_power_of_two()
            } else {
                uniform(addresses, lanes).is_some()
            };
            if !self.defer(warp, access, lanes, is_uniform)
                && !self.add_whole_row(warp, access, lanes)
                && let Some(conflict) = self.find_races(warp, access, lanes, is_uniform)
            {
                self.report_race(warp, access, &conflict)?;
            }
        }
        undefined.map_or(Ok(()), |lane| self.report_undefined(warp, access, lane))
    }

    /// Logs a read for later, and says whether it could. If not, the shadow has all earlier reads of the
    /// allocations that the access uses.
    #[inline(always)]
    fn defer(
        &mut self,
        warp: &mut WarpState,
        access: &Observed<'_>,
        lanes: Mask,
        is_uniform: bool,
    ) -> bool {
        let Observed { site, addresses, .. } = *access;
        let Some((checks, order)) = self.grid.checks.as_ref().zip(warp.order.as_deref_mut()) else {
            return false;
        };
        let GridChecks { format, shadow, deferred, .. } = checks;
        // Where kernels reach the host's memory, one core may know an allocation only as a part of that.
        let mut rest =
            if self.grid.settings.reaches_host { 0 } else { lanes & access.lanes_in(GLOBAL) };
        while rest != 0 {
            let (first, address) = (first_lane(rest), addresses.0[first_lane(rest)]);
            let log = deferred.log(self.logs, address, || self.regions.extent_at(address));
            let inside = rest
                & access.lanes_in(log.as_ref().map_or_else(|it| it, |it| &it.addresses).clone());
            rest &= !inside;
            let Ok(log) = log else { continue };
            if inside == lanes
                && site.kind == AccessKind::Read
                && !order.lanes_differ()
                && order.now() < format.last_time()
            {
                order.note_access(site, address, warp.iterations);
                let is_whole = is_uniform && site.is_lockstep;
                // As in the shadow, the first and the last lane stand for those between them.
                let lanes = match is_uniform {
                    true => 1 << first | u32::from(!is_whole) << lanes.ilog2(),
                    false => lanes,
                };
                let record =
                    format.record(self.block_number, warp.index, order.now(), site, is_whole);
                if log.add(deferred, (record, site.is_lockstep, order.common()), access, lanes) {
                    return true;
                }
            }
            log.close(deferred, shadow);
        }
        false
    }

    /// The common case, in which all lanes use consecutive elements of global memory that no other
    /// thread has written. Says whether this was that case.
    #[inline(always)]
    fn add_whole_row(&self, warp: &mut WarpState, access: &Observed<'_>, lanes: Mask) -> bool {
        let Observed { site, size, addresses, .. } = *access;
        let first = addresses.0[0];
        let Some((checks, order)) = self.grid.checks.as_ref().zip(warp.order.as_deref_mut()) else {
            return false;
        };
        if lanes != Mask::MAX
            || !access.is_whole_row
            || site.is_lockstep
            || order.now() >= checks.format.last_time()
        {
            return false;
        }
        let record = checks.format.record(self.block_number, warp.index, order.now(), site, false);
        let mut is_added = false;
        checks.shadow.with_page(
            first / PAGE,
            #[inline(always)]
            |page| {
                let (offset, format, has_clocks) =
                    (first % PAGE, checks.format, order.has_clocks());
                let has_seen = |earlier| order.common().has_seen(format, earlier, record, false);
                is_added = !has_clocks && page.add_as_row(offset, size, record, format, has_seen)
                    || {
                        page.refine(size);
                        page.add_row(offset, size, record, format, has_clocks)
                    };
            },
        );
        if is_added {
            order.note_access(site, first, warp.iterations);
        }
        is_added
    }

    /// Compares the access with the earlier ones to its bytes, and adds it to them.
    #[inline(never)]
    fn find_races(
        &mut self,
        warp: &mut WarpState,
        access: &Observed<'_>,
        mut lanes: Mask,
        is_uniform: bool,
    ) -> Option<Conflict> {
        let Observed { site, size, addresses, values, .. } = *access;
        let (checks, block) = (self.grid.checks.as_ref()?, self.checks.as_deref_mut()?);
        let (order, format) = (warp.order.as_deref_mut()?, checks.format);
        let first = first_lane(lanes);
        order.note_access(site, addresses.0[first], warp.iterations);
        if order.now() >= format.last_time() {
            checks.shadow.has_lost_history.store(true, Relaxed);
        }
        // Lanes that store one value to one address count as one. So do all the lanes of a GCC thread.
        let agrees = site.kind != AccessKind::Write
            || lanes_of(lanes).all(|lane| values.0[lane] == values.0[first]);
        let is_whole = is_uniform
            && agrees
            && (site.is_lockstep || site.kind == AccessKind::Write && !lanes.is_power_of_two());
        if is_whole {
            lanes = 1 << first;
        } else if is_uniform && site.kind != AccessKind::Write && !order.lanes_differ() {
            // The first and the last lane stand for those between them.
            lanes = 1 << first | 1 << lanes.ilog2();
        }
        let own = format.record(self.block_number, warp.index, order.now(), site, is_whole);
        let (active, mut conflict) = (lanes, None::<Conflict>);
        while lanes != 0 {
            let number = addresses.0[first_lane(lanes)] / PAGE;
            let mut visit = |page: &mut Page| {
                page.refine(size);
                while lanes != 0 && addresses.0[first_lane(lanes)] / PAGE == number {
                    let (lane, address) = (first_lane(lanes), addresses.0[first_lane(lanes)]);
                    lanes &= lanes - 1;
                    let mut record = own.in_lane(lane);
                    let is_ordered =
                        |earlier: Record| order.has_seen(format, earlier, record, site.is_lockstep);
                    let Some(earlier) = page.add(address % PAGE, size, record, format, is_ordered)
                    else {
                        continue;
                    };
                    let twin = earlier.lane();
                    if earlier.is_like(own)
                        && active & 1 << twin != 0
                        && twin < lane
                        && (addresses.0[twin], values.0[twin]) == (address, values.0[lane])
                    {
                        record = record.for_whole_warp();
                        page.add(address % PAGE, size, record, format, |_| true);
                        continue;
                    }
                    let found = conflict.get_or_insert(Conflict {
                        lane,
                        earlier,
                        is_one_address: true,
                        crosses_blocks: false,
                    });
                    found.is_one_address &= addresses.0[found.lane] == address;
                    found.crosses_blocks |= format.block(earlier) != format.block(own);
                }
            };
            match window_at(number * PAGE) {
                0 => checks.shadow.with_page(number, visit),
                _ => visit(block.pages.entry(number).or_default()),
            }
        }
        // LLVM lets all threads of a team initialise the team's variables, to spare them a branch.
        if is_whole && !site.is_lockstep && window_at(addresses.0[first]) != 0 {
            let is_repeat =
                block.stored.insert(addresses.0[first], values.0[first]) == Some(values.0[first]);
            return conflict.filter(|it| !(is_repeat && it.earlier.site() == site.number));
        }
        conflict
    }

    fn party(&self, site: &Site, block: u64, thread: usize) -> Party {
        let crate::Launch { grid, block: threads, .. } = self.grid.launch;
        let thread =
            ThreadId { block: place_of(block, grid), thread: place_of(thread as u64, threads) };
        let stack = self.grid.program().source_of(site.function, site.instruction);
        Party { kind: site.kind, is_atomic: site.is_atomic, thread, stack }
    }

    /// Notes a violation. If its sites have had none, the step stops for the warp to add its stack.
    fn note(
        &self,
        sites: [u32; 2],
        again: impl FnOnce(&mut Violation),
        new: impl FnOnce() -> Violation,
    ) -> StepResult {
        let Some(checks) = &self.grid.checks else { return Ok(()) };
        let mut found = lock(&checks.found);
        let number = found.len();
        match found.entry(sites) {
            Entry::Occupied(mut known) => again(&mut known.get_mut().1),
            Entry::Vacant(unknown) => {
                unknown.insert((number, new()));
                return Err(Box::new(Stop::Violation(sites)));
            }
        }
        Ok(())
    }

    #[cold]
    fn report_race(
        &self,
        warp: &WarpState,
        access: &Observed<'_>,
        conflict: &Conflict,
    ) -> StepResult {
        let &Conflict { lane, earlier, is_one_address, crosses_blocks } = conflict;
        let (site, address) = (access.site, access.addresses.0[lane] as usize);
        let Some(GridChecks { format, .. }) = &self.grid.checks else { return Ok(()) };
        if self.is_in_thread_states(address) {
            return Ok(());
        }
        let again = |known: &mut Violation| {
            if let Violation::Race(race) = known {
                race.is_one_address &= is_one_address && race.address == address;
                race.crosses_blocks |= crosses_blocks;
            }
        };
        self.note([site.number, earlier.site()], again, || {
            let other = self.grid.program().sites.get(earlier.site());
            let other = other.as_deref().unwrap_or(site);
            let is_doubtful = |read: &Site, write: &Site| {
                read.is_lockstep && read.kind == AccessKind::Read && write.is_atomic
            };
            Violation::Race(Race {
                address,
                place: self.locate(address as u64),
                later: self.party(site, self.block_number, warp.index * LANES + lane),
                earlier: self.party(
                    other,
                    format.block(earlier),
                    format.warp(earlier) * LANES + earlier.lane(),
                ),
                is_update: false,
                is_one_address,
                crosses_blocks,
                may_be_atomic_read: is_doubtful(site, other) || is_doubtful(other, site),
            })
        })
    }

    /// Whether an address is in the table that LLVM's runtime allocates for a block's threads. They
    /// race to create it, and their code is often inlined, so it is known by the pointer to it.
    fn is_in_thread_states(&self, address: usize) -> bool {
        let Some(slot) = self.grid.program().shared_slot_of("_ZN4ompx5state12ThreadStatesE") else {
            return false;
        };
        let pointer =
            self.shared_region(SHARED_WINDOW + shared_address(slot)).filter(|it| it.len == 8);
        // SAFETY: the region is a variable of eight bytes.
        let table = pointer.map(|pointer| unsafe { (pointer.bytes as *const usize).read() });
        table.is_some_and(|table| address.wrapping_sub(table) < 8 * self.grid.threads)
    }

    #[cold]
    fn report_undefined(&self, warp: &WarpState, access: &Observed<'_>, lane: usize) -> StepResult {
        let address = access.addresses.0[lane];
        self.note(
            [access.site.number, 0],
            |_| (),
            || Violation::UndefinedRead {
                address: address as usize,
                place: self.locate(address),
                read: self.party(access.site, self.block_number, warp.index * LANES + lane),
            },
        )
    }

    /// Some lanes of a warp have met at a barrier of their own, or else all of them.
    pub(crate) fn note_meeting(&self, order: &mut WarpOrder, part: Option<Mask>) {
        match part.zip(self.grid.checks.as_ref()) {
            Some((lanes, checks)) => order.meet_in_part(checks.format, self.block_number, lanes),
            None => _ = order.gather(),
        }
    }

    /// Runs `work` on the objects among which one at some address belongs.
    fn with_objects<T>(
        &mut self,
        address: u64,
        work: impl FnOnce(&mut SyncObjects) -> T,
    ) -> Option<T> {
        match window_at(address) {
            SHARED_WINDOW => Some(work(&mut self.checks.as_deref_mut()?.objects)),
            0 => Some(work(&mut lock(&self.grid.checks.as_ref()?.objects))),
            _ => None,
        }
    }

    /// Before an atomic write: publishes what the lanes that release know. `lanes` release in any
    /// case, and the others if they have passed a fence.
    pub(crate) fn release(
        &mut self,
        warp: &mut WarpState,
        site: &Site,
        addresses: &Row<u64>,
        lanes: Mask,
    ) {
        let (Some(order), Some(checks)) = (warp.order.as_deref_mut(), &self.grid.checks) else {
            return;
        };
        let place = Times::place(checks.format, self.block_number, warp.index);
        for (address, clock) in order.release(place, site, addresses, warp.active, lanes) {
            self.with_objects(address, |objects| objects.release(address, &clock));
        }
    }

    /// After an atomic read: has some lanes learn what was released to their addresses, now or at
    /// their next fence.
    pub(crate) fn acquire(
        &mut self,
        warp: &mut WarpState,
        site: &Site,
        addresses: &Row<u64>,
        mut lanes: Mask,
    ) {
        let Some(order) = warp.order.as_deref_mut() else { return };
        while lanes != 0 {
            let address = addresses.0[first_lane(lanes)];
            // With nothing released at all, as is usual, the other lanes need not be looked at.
            let Some(Some(clock)) = self.with_objects(address, |objects| objects.acquire(address))
            else {
                return;
            };
            let alike = lanes & lanes_where(|lane| addresses.0[lane] == address);
            order.acquire(&clock, if site.is_lockstep { Mask::MAX } else { alike }, site.acquires);
            lanes &= !alike;
        }
    }
}

impl Site {
    /// How the shadow files its accesses.
    fn shadow_kind(&self) -> Kind {
        match (self.kind, self.is_atomic) {
            (AccessKind::Read, true) => Kind::AtomicRead,
            (AccessKind::Read, false) => Kind::Read,
            (_, true) => Kind::AtomicWrite,
            (_, false) => Kind::Write,
        }
    }
}
