//! Compares the engine with models that are too simple to be wrong, on random programs.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, contextualize_config};
use simrun_events::Clause;
use simrun_events::findings::{Kind, POISON};
use simrun_sys::PAGE;

use super::machine::{Machine, Op, Step, World, findings};
use crate::clock::{SyncObject, VectorClock};
use crate::history::{Accesses, Actor, History, Role, Segment};
use crate::runs::Recorder;
use crate::{Access, Dependence, SyncEvent};

/// The seed is fixed, so that a failure is one of the code and not of luck.
fn config(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(1);
    contextualize_config(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// The length of the one variable, which starts at `PAGE`.
const LEN: usize = 10;

/// A step of a program with one variable. It is skipped if the variable's mapping does not allow it.
#[derive(Clone, Debug)]
enum Action {
    Map(Clause, Range<usize>),
    Unmap(Clause),
    Update(Clause, Range<usize>),
    HostWrite(usize, u8),
    KernelWrite(Range<usize>, u8),
}

fn action() -> impl Strategy<Value = Action> {
    let section = || (0..LEN, 0..LEN).prop_map(|(a, b)| a.min(b)..a.max(b) + 1);
    // With 1 or 2 among them, eight bytes could spell a device address, which is never stale.
    let value = || select(&[0u8, 4, 5]);
    prop_oneof![
        (select(&[Clause::To, Clause::Alloc]), section()).prop_map(|(c, it)| Action::Map(c, it)),
        select(&[Clause::From, Clause::Alloc]).prop_map(Action::Unmap),
        (select(&[Clause::To, Clause::From]), section()).prop_map(|(c, it)| Action::Update(c, it)),
        (0..LEN, value()).prop_map(|(at, value)| Action::HostWrite(at, value)),
        (section(), value()).prop_map(|(it, value)| Action::KernelWrite(it, value)),
    ]
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Side {
    #[default]
    Neither,
    Host,
    Device,
}

/// One byte of the variable. An undefined value is poison, which no program here writes.
#[derive(Clone, Copy, Default)]
struct Byte {
    host: u8,
    device: u8,
    /// The side that has written last, if there has been no copy since.
    writer: Side,
    /// Whether the host's value lacks a change that a removed mapping had.
    is_lost: bool,
    /// Whether a kernel's write has made an undefined host value stale. The checker then calls the
    /// byte stale, and promises nothing about its being undefined.
    is_vague: bool,
}

impl Byte {
    fn copy(&mut self, clause: Clause) {
        match clause {
            Clause::To => self.device = self.host,
            Clause::From => (self.host, self.is_lost) = (self.device, false),
            _ => return,
        }
        self.writer = Side::Neither;
    }

    fn is_changed_by(&self, side: Side) -> bool {
        self.writer == side && self.host != self.device
    }

    /// Checks the findings of a read on one side.
    fn check_read(&self, side: Side, found: &[Kind]) -> Result<(), TestCaseError> {
        let (value, is_stale) = match side {
            Side::Host => (self.host, self.is_lost || self.is_changed_by(Side::Device)),
            _ => (self.device, self.device != POISON && self.is_changed_by(Side::Host)),
        };
        let is_vague = value == POISON && self.is_vague;
        if !is_vague {
            prop_assert_eq!(found.contains(&Kind::UninitializedRead), value == POISON);
        }
        if !is_vague || side == Side::Host {
            prop_assert_eq!(found.contains(&Kind::StaleRead), is_stale);
        }
        prop_assert!(
            found.iter().all(|it| matches!(it, Kind::StaleRead | Kind::UninitializedRead))
        );
        Ok(())
    }
}

/// Applies an action to the model, and returns the step that does the same on the machine.
fn apply(action: Action, bytes: &mut [Byte], mapped: &mut Option<Range<usize>>) -> Option<Step> {
    let at = |offsets: Range<usize>| PAGE + offsets.start..PAGE + offsets.end;
    let within = |it: Range<usize>, all: Range<usize>| {
        Some(it.start.max(all.start)..it.end.min(all.end)).filter(|it| !it.is_empty())
    };
    Some(match (action, mapped.clone()) {
        (Action::Map(clause, section), None) => {
            for byte in &mut bytes[section.clone()] {
                (byte.device, byte.writer) = (POISON, Side::Neither);
                byte.copy(clause);
            }
            Step::Enter(clause, at(mapped.insert(section).clone()))
        }
        (Action::Unmap(clause), Some(section)) => {
            for byte in &mut bytes[section] {
                byte.copy(clause);
                byte.is_lost |= byte.is_changed_by(Side::Device);
                byte.writer = Side::Neither;
            }
            Step::Exit(clause, at(mapped.take()?))
        }
        (Action::Update(clause, section), Some(all)) => {
            let section = within(section, all)?;
            bytes[section.clone()].iter_mut().for_each(|byte| byte.copy(clause));
            Step::Update(clause, at(section))
        }
        (Action::HostWrite(offset, host), _) => {
            bytes[offset] = Byte { host, writer: Side::Host, is_lost: false, ..bytes[offset] };
            Step::Host(Op::Write(PAGE + offset, 1, host))
        }
        (Action::KernelWrite(section, value), Some(all)) => {
            let section = within(section, all)?;
            for byte in &mut bytes[section.clone()] {
                (byte.device, byte.writer) = (value, Side::Device);
                byte.is_vague |= byte.host == POISON;
            }
            Step::Target(vec![], vec![Op::Write(PAGE + section.start, section.len(), value)])
        }
        _ => return None,
    })
}

/// The accesses of one instruction: whether they write, their length and their addresses.
type Instruction = (bool, usize, Vec<usize>);

fn instruction() -> impl Strategy<Value = Instruction> {
    let strided = (2000..2400usize, -40..40isize, 1..24isize).prop_map(|(start, stride, count)| {
        (0..count).map(|index| start.wrapping_add_signed(index * stride)).collect()
    });
    let addresses = prop_oneof![strided, vec(1000..3400usize, 1..5)];
    (any::<bool>(), select(&[1, 2, 4, 8, 24]), addresses)
}

/// For each node of a graph whose edges all lead to later nodes, the nodes that reach it.
fn transitive_closure(predecessors: &[Vec<usize>]) -> Vec<BTreeSet<usize>> {
    let mut closure: Vec<BTreeSet<usize>> = Vec::new();
    for direct in predecessors {
        let indirect = direct.iter().flat_map(|node| &closure[*node]);
        closure.push(direct.iter().chain(indirect).copied().collect());
    }
    closure
}

/// Whether OpenMP makes a task wait for an earlier sibling, given one dependence of each.
fn depends(own: (usize, Dependence), other: (usize, Dependence)) -> bool {
    [own.1, other.1].contains(&Dependence::AllMemory)
        || own.0 == other.0 && (own.1 != other.1 || own.1 == Dependence::Out)
}

proptest! {
    #![proptest_config(config(1000))]

    /// Kernels read only now and then, since each launch brings the states up to date.
    #[test]
    fn each_read_has_the_findings_that_its_bytes_history_implies(
        actions in vec((action(), prop::bool::weighted(0.3)), 1..60)
    ) {
        let world = World::new();
        let (mut machine, mut bytes, mut mapped) = (Machine::new(&world), [Byte::default(); LEN], None);
        let mut run = |step| machine.run(step).iter().map(|it| it.kind).collect::<Vec<_>>();
        for (action, kernels_read) in actions {
            let Some(step) = apply(action, &mut bytes, &mut mapped) else { continue };
            prop_assert_eq!(run(step), []);
            for (offset, byte) in bytes.iter().enumerate() {
                let read = Op::Read(PAGE + offset, 1);
                byte.check_read(Side::Host, &run(Step::Host(read.clone())))?;
                if kernels_read && mapped.as_ref().is_some_and(|it| it.contains(&offset)) {
                    byte.check_read(Side::Device, &run(Step::Target(vec![], vec![read])))?;
                }
            }
        }
    }

    /// Each step is a thread, an object, and whether the thread releases, acquires or takes an epoch.
    #[test]
    fn vector_clocks_agree_with_the_transitive_closure(steps in vec((0..4usize, 0..3usize, 0..3u8), 1..60)) {
        let (mut clocks, mut ends) = (<[VectorClock; 4]>::default(), VectorClock::default());
        let objects = <[SyncObject; 3]>::default();
        let (mut epochs, mut predecessors) = (Vec::new(), Vec::new());
        for (node, &(thread, object, what)) in steps.iter().enumerate() {
            let is_before = |earlier: &usize| steps[*earlier].0 == thread || what == 1 && (steps[*earlier].1, steps[*earlier].2) == (object, 0);
            predecessors.push((0..node).filter(is_before).collect());
            let clock = &mut clocks[thread];
            match what {
                0 => objects[object].release(clock),
                1 => objects[object].acquire(clock),
                _ => epochs.push((node, clock.advance(&mut ends, usize::MAX).unwrap(), clock.clone())),
            }
        }
        let closure = transitive_closure(&predecessors);
        for (node, _, clock) in &epochs {
            for (other, epoch, _) in epochs.iter().filter(|(other, ..)| other != node) {
                prop_assert_eq!(clock.covers(*epoch), closure[*node].contains(other));
            }
        }
    }
}

proptest! {
    #![proptest_config(config(300))]

    /// Each task has some dependences and may be followed by a `taskwait`. All write the same byte.
    #[test]
    fn tasks_race_exactly_if_no_path_of_dependences_and_waits_joins_them(tasks in vec(
        (
            vec((1..4usize, select(&[Dependence::In, Dependence::In, Dependence::Out, Dependence::Set, Dependence::AllMemory])), 0..3),
            prop::bool::weighted(0.15),
        ),
        2..9,
    )) {
        let mut steps = vec![Step::Enter(Clause::To, PAGE..PAGE + 1)];
        let mut predecessors = Vec::new();
        for (index, (dependences, waits)) in tasks.iter().enumerate() {
            let kernel = Step::Target(vec![], vec![Op::Write(PAGE, 1, 1)]);
            steps.push(Step::Nowait(dependences.clone(), kernel.into()));
            steps.extend(waits.then_some(Step::Sync(SyncEvent::TaskwaitEnd)));
            let is_before = |earlier: &usize| {
                tasks[*earlier..index].iter().any(|(_, waits)| *waits)
                    || dependences.iter().any(|own| tasks[*earlier].0.iter().any(|it| depends(*own, *it)))
            };
            predecessors.push((0..index).filter(is_before).collect());
        }
        let closure = transitive_closure(&predecessors);
        let pairs = (0..tasks.len()).flat_map(|late| (0..late).map(move |early| (late, early)));
        let expected: BTreeSet<_> = pairs.filter(|(late, early)| !closure[*late].contains(early)).collect();
        // The first task's construct is on line 2, and a race names the later line first.
        let found = findings(steps).into_iter().map(|race| {
            let places = [race.construct, race.other.unwrap().construct];
            <(_, _)>::from(places.map(|place| place.unwrap().line as usize - 2))
        });
        prop_assert_eq!(found.collect::<BTreeSet<_>>(), expected);
    }

    /// A kernel may have a hundred runs whose extents overlap, as when its threads share out a loop.
    #[test]
    fn two_unordered_kernels_race_exactly_where_a_write_shares_a_byte(
        kernels in (vec(instruction(), 1..200), vec(instruction(), 1..8))
    ) {
        let kernels = [kernels.0, kernels.1];
        let (mut history, mut ends, mut races) = (History::default(), VectorClock::default(), vec![]);
        for (side, instructions) in kernels.iter().enumerate() {
            let (mut recorder, mut runs, mut clock) = (Recorder::boxed(), vec![], VectorClock::default());
            for (index, (is_write, len, addresses)) in instructions.iter().enumerate() {
                for address in addresses {
                    recorder.add(Access::new(*address, *len, *is_write, 1000 * (side + 1) + index));
                }
            }
            recorder.drain(&mut runs);
            let of_kernel = |run| Accesses { device: Some(0), run, role: Role::Kernel, variable: None };
            let segment = Segment {
                actor: Actor::Construct { device: 0, site: None, is_nowait: true },
                accesses: runs.into_iter().map(of_kernel).collect(),
                epoch: clock.advance(&mut ends, 2).unwrap(),
                created: None,
                clock: None,
            };
            races.extend(history.add(segment, &clock));
        }
        let mut found: Vec<_> = races.iter().map(|race| race.0.each_ref().map(|it| it.1.run.caller)).collect();
        found.iter_mut().for_each(|callers| callers.sort_unstable());
        found.sort_unstable();
        let mut expected = Vec::new();
        for (i, (a_writes, a_len, a)) in kernels[0].iter().enumerate() {
            for (j, (b_writes, b_len, b)) in kernels[1].iter().enumerate() {
                let overlap = a.iter().any(|a| b.iter().any(|b| *a < b + b_len && *b < a + a_len));
                expected.extend((overlap && (*a_writes || *b_writes)).then_some([1000 + i, 2000 + j]));
            }
        }
        prop_assert_eq!(found, expected);
    }
}
