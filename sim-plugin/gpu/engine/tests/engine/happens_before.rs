//! Generated kernels, against a model of happens-before that keeps every access.

use std::collections::BTreeSet;

use proptest::prelude::*;
use simrun_gpu_engine::{Party, Violation};

use crate::bench::{Bench, kernel};

const BLOCKS: usize = 2;
const THREADS: usize = 64;
/// The threads that act on their own: some of one warp, of another warp, and of another block.
const CAST: [usize; 7] = [0, 1, 2, 32, 33, 64, 97];
/// The bytes of data that the threads use, in global and in shared memory. The flags follow them.
const DATA: usize = 16;
const MOST_STEPS: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Read,
    Write,
    AtomicRead,
    AtomicAdd,
}

#[derive(Clone, Debug)]
enum Step {
    Access {
        threads: Vec<usize>,
        kind: Kind,
        is_shared: bool,
        offset: usize,
        size: usize,
    },
    Barrier,
    /// These lanes of each warp meet.
    WarpBarrier(u32),
    /// One thread sets a flag, and another waits for it. Without ordering, that passes nothing on.
    Flag {
        from: usize,
        to: usize,
        ordering: Option<bool>,
    },
}

fn step() -> impl Strategy<Value = Step> {
    use prop::sample::{select, subsequence};
    let kinds = &[Kind::Read, Kind::Read, Kind::Write, Kind::AtomicRead, Kind::AtomicAdd][..];
    let access = (subsequence(&CAST[..], 1..4), select(kinds), any::<bool>(), 0..DATA, 0..4);
    prop_oneof![
        6 => access.prop_map(|(mut threads, kind, is_shared, at, size)| {
            let size = 1usize << if kind == Kind::AtomicAdd { size | 2 } else { size };
            // Several writers are always a race, so that must be rare.
            threads.truncate(if kind == Kind::Write && at > 0 { 1 } else { 3 });
            Step::Access { threads, kind, is_shared, offset: at / size * size, size }
        }),
        1 => Just(Step::Barrier),
        1 => select(&[u32::MAX, 0b011, 0b110][..]).prop_map(Step::WarpBarrier),
        3 => (select(&CAST[..]), select(&CAST[..]), prop::option::weighted(0.8, any::<bool>()))
            .prop_map(|(from, to, ordering)| Step::Flag { from, to, ordering }),
    ]
}

/// The code of a step, whose line is one more than its index.
fn code(index: usize, step: &Step) -> String {
    let only = |threads: &[usize], code: &str| {
        let tests: String =
            threads.iter().map(|id| format!("setp.eq.or.u32 %p1, id, {id}, %p1; ")).collect();
        format!("{{ mov.pred %p1, 0; {tests} @!%p1 bra skip; {code} skip: }}\n")
    };
    let code = match step {
        Step::Access { threads, kind, is_shared, offset, size } => {
            let (address, bits) =
                (format!("[{}+{offset}]", if *is_shared { "tile" } else { "data" }), 8 * size);
            only(
                threads,
                &match kind {
                    Kind::Read => format!("ld.u{bits} %rd1, {address};"),
                    Kind::AtomicRead => format!("ld.relaxed.gpu.u{bits} %rd2, {address};"),
                    Kind::Write => format!("cvt.u64.u32 %rd1, id; st.u{bits} {address}, %rd1;"),
                    Kind::AtomicAdd => format!("red.add.u{bits} {address}, 1;"),
                },
            )
        }
        Step::Barrier => "bar.sync 0;".into(),
        Step::WarpBarrier(lanes) => {
            format!(
                "and.b32 %r1, %lanemask_eq, {lanes}; setp.ne.u32 %p1, %r1, 0; @%p1 bar.warp.sync {lanes};"
            )
        }
        Step::Flag { from, to, ordering } => {
            let flag = format!("[data+{}]", DATA + 8 * index);
            let (store, load, fence) = match ordering {
                Some(true) => ("st.release", "ld.acquire", ""),
                Some(false) => ("membar.gl; st.relaxed", "ld.relaxed", "membar.gl;"),
                None => ("st.relaxed", "ld.relaxed", ""),
            };
            let wait = format!(
                "wait: {load}.gpu.u32 %r1, {flag}; setp.eq.u32 %p2, %r1, 0; @%p2 bra wait; {fence}"
            );
            only(&[*from], &format!("{store}.gpu.u32 {flag}, 1;"))
                + ".loc 1 999 0\n"
                + &only(&[*to], &wait)
        }
    };
    format!(".loc 1 {} 0\n{code}\n", index + 1)
}

/// An access, by its step and its thread.
type Event = (usize, usize);

/// Every pair of accesses that race, the one of the earlier step first. Running the steps in order
/// is one of the schedules, and what each thread has seen is the same in all.
fn races(steps: &[Step]) -> BTreeSet<[Event; 2]> {
    let none = vec![BTreeSet::<Event>::new(); BLOCKS * THREADS];
    // What each thread has seen, what it had at its last fence, and what its next fence will add.
    let (mut seen, mut fenced, mut pending) = (none.clone(), none.clone(), none);
    let (mut accesses, mut races) = (Vec::new(), BTreeSet::new());
    let meet = |seen: &mut Vec<BTreeSet<Event>>, size: usize, lanes: u32| {
        for group in seen.chunks_mut(size) {
            let is_member = |index: &usize| lanes >> (index % 32) & 1 != 0;
            let all: BTreeSet<_> =
                (0..size).filter(is_member).flat_map(|it| group[it].clone()).collect();
            (0..size).filter(is_member).for_each(|it| group[it] = all.clone());
        }
    };
    for (index, step) in steps.iter().enumerate() {
        match *step {
            Step::Access { ref threads, kind, is_shared, offset, size } => {
                for &thread in threads {
                    let start = offset + if is_shared { DATA * (1 + thread / THREADS) } else { 0 };
                    for &(event, other, from, to) in &accesses {
                        let writes = [kind, other]
                            .iter()
                            .any(|it| matches!(it, Kind::Write | Kind::AtomicAdd));
                        let is_plain =
                            [kind, other].iter().any(|it| matches!(it, Kind::Write | Kind::Read));
                        if writes
                            && is_plain
                            && from < start + size
                            && start < to
                            && !seen[thread].contains(&event)
                        {
                            races.insert([event, (index, thread)]);
                        }
                    }
                    accesses.push(((index, thread), kind, start, start + size));
                    seen[thread].insert((index, thread));
                }
            }
            Step::Barrier => meet(&mut seen, THREADS, u32::MAX),
            Step::WarpBarrier(lanes) => meet(&mut seen, 32, lanes),
            Step::Flag { from, to, ordering } => {
                if ordering == Some(false) {
                    seen[from].append(&mut pending[from]);
                    fenced[from] = seen[from].clone();
                }
                let released =
                    if ordering == Some(true) { seen[from].clone() } else { fenced[from].clone() };
                (if ordering == Some(true) { &mut seen } else { &mut pending })[to]
                    .extend(released);
                if ordering == Some(false) {
                    seen[to].append(&mut pending[to]);
                    fenced[to] = seen[to].clone();
                }
            }
        }
    }
    races
}

/// The shadow keeps two reads of a byte, or two atomic operations. That is enough for barriers, but
/// a flag or a few lanes can order just those two before a write that races with a third. And it
/// does not look at an atomic write that releases, as one after a fence does.
fn is_beyond_the_shadow(steps: &[Step]) -> bool {
    let users = |byte: usize, wanted: (Kind, bool)| {
        let users = steps.iter().flat_map(|step| match step {
            &Step::Access { ref threads, kind, is_shared, offset, size }
                if (kind, is_shared) == wanted && (offset..offset + size).contains(&byte) =>
            {
                &threads[..]
            }
            _ => &[],
        });
        users.collect::<BTreeSet<_>>().len()
    };
    let kinds =
        [Kind::Read, Kind::AtomicRead, Kind::AtomicAdd].map(|kind| [(kind, false), (kind, true)]);
    let is_crowded =
        (0..DATA).any(|byte| kinds.as_flattened().iter().any(|kind| users(byte, *kind) > 2));
    let has_fenced = |thread: &usize, before: usize| {
        steps[..before].iter().any(|step| matches!(step, Step::Flag { from, to, ordering: Some(false) } if [from, to].contains(&thread)))
    };
    steps.iter().enumerate().any(|(index, step)| match step {
        Step::Flag { .. } | Step::WarpBarrier(0b011 | 0b110) => is_crowded,
        Step::Access { threads, kind: Kind::AtomicAdd, .. } => {
            threads.iter().any(|it| has_fenced(it, index))
        }
        _ => false,
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: ProptestConfig::default().cases * 16,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_verdict_is_the_models_and_each_race_is_one_of_its(
        steps in prop::collection::vec(step(), 2..MOST_STEPS),
        seed in prop::option::of(any::<u64>()),
        // The reads of a large allocation wait in a log until it is written.
        words in prop::sample::select(&[DATA / 8 + MOST_STEPS, 4096]),
    ) {
        let body: String = steps.iter().enumerate().map(|(index, step)| code(index, step)).collect();
        let mut bench = Bench::checked(&kernel(".shared .align 8 .b8 tile[16];", &body)).sized(BLOCKS as u32, THREADS as u32);
        bench.launch.seed = seed;
        let (violations, expected) = (bench.violations(&vec![0; words]), races(&steps));
        let event = |party: &Party| {
            (party.stack[0].line as usize - 1, party.thread.block[0] as usize * THREADS + party.thread.thread[0] as usize)
        };
        let mut found = BTreeSet::new();
        for violation in &violations {
            if let Violation::Race(race) = violation {
                let mut pair = [event(&race.earlier), event(&race.later)];
                pair.sort_unstable();
                found.insert(pair);
            }
        }
        prop_assert!(found.is_subset(&expected), "{found:?} against {expected:?}");
        prop_assert!(found.is_empty() == expected.is_empty() || is_beyond_the_shadow(&steps), "{expected:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    /// Each step is a warp whose lanes use consecutive elements, and whether a barrier comes first.
    #[test]
    fn whole_warps_race_exactly_where_their_threads_do(
        steps in prop::collection::vec(
            (0..4usize, any::<bool>(), prop::sample::select(&[0, 0, 0, 8, 128, 256]), prop::sample::select(&[4, 8, 8]), any::<bool>()),
            2..6,
        ),
    ) {
        let (mut body, mut model) = (String::new(), Vec::new());
        for (warp, is_write, start, size, has_barrier) in steps {
            let (kind, bits) = (if is_write { Kind::Write } else { Kind::Read }, 8 * size);
            let access = if is_write { format!("st.u{bits} [own], %rd1;") } else { format!("ld.u{bits} %rd1, [own];") };
            body += if has_barrier { "bar.sync 0; " } else { "" };
            body += &format!(
                "cvt.u64.u32 %rd1, id; mad.wide.u32 own, %laneid, {size}, data; add.u64 own, own, {start};
                 shr.u32 %r1, id, 5; setp.eq.u32 %p1, %r1, {warp}; @%p1 {access}\n"
            );
            model.extend(has_barrier.then_some(Step::Barrier));
            model.extend((0..32).map(|lane| {
                Step::Access { threads: vec![32 * warp + lane], kind, is_shared: false, offset: start + lane * size, size }
            }));
        }
        let bench = Bench::checked(&kernel("", &body)).sized(BLOCKS as u32, THREADS as u32);
        prop_assert_eq!(bench.violations(&[0; 64]).is_empty(), races(&model).is_empty());
    }
}

#[test]
fn a_warps_barrier_orders_only_the_lanes_that_its_mask_names() {
    // Lane 0 writes, and lane 2 reads after the barrier. The first lanes end while the others wait for
    // a flag of the second warp.
    for (ended, mask, has_race) in [
        (1, "0xfffffffe", true),
        (1, "0xffffffff", false),
        (2, "0xfffffffd", false),
        (0, "%r2", true),
    ] {
        let body = format!(
            "setp.ge.u32 %p1, id, 32; @%p1 st.relaxed.gpu.u32 [data+8], 1; @%p1 exit;
             setp.eq.u32 %p1, id, 0; @%p1 st.u32 [data], 1;
             setp.lt.u32 %p1, id, 2; selp.u32 %r2, 3, 0xfffffffc, %p1;
             setp.lt.u32 %p1, id, {ended}; @%p1 exit;
             wait: ld.relaxed.gpu.u32 %r1, [data+8]; setp.eq.u32 %p1, %r1, 0; @%p1 bra wait;
             bar.warp.sync {mask};
             setp.eq.u32 %p1, id, 2; @%p1 ld.u32 %r1, [data];"
        );
        let violations = Bench::checked(&kernel("", &body)).sized(1, 64).violations(&[0; 2]);
        assert_eq!(!violations.is_empty(), has_race, "{ended} {mask}");
    }
}
