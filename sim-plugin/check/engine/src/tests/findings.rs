//! A small program for each kind of finding, and for each case that is not one.

use std::ops::Range;

use simrun_events::Clause::{self, Alloc, From, To, ToFrom};
use simrun_sys::PAGE;

use super::machine::Op::{self, *};
use super::machine::Step::{self, *};
use super::machine::findings;
use crate::Dependence::{In, Out};
use crate::SyncEvent::*;

/// The addresses of two variables of 64 bytes, and of memory that is never mapped.
const A: usize = PAGE;
const B: usize = 2 * PAGE;
const LOCAL: usize = 3 * PAGE;
const ALL_A: Range<usize> = A..A + 64;
const ALL_B: Range<usize> = B..B + 64;

const READ: Op = Read(A, 4);
const WRITE: Op = Write(A, 4, 1);

/// Checks that each finding, as `kind: message`, starts with the expected text.
#[track_caller]
fn check(steps: impl IntoIterator<Item = Step>, expected: &[&str]) {
    let found: Vec<_> =
        findings(steps).iter().map(|it| format!("{}: {}", it.kind, it.message)).collect();
    let agree = found.iter().zip(expected).all(|(found, expected)| found.starts_with(expected));
    assert!(agree && found.len() == expected.len(), "found {found:#?}, expected {expected:#?}");
}

/// A target region that maps `a`.
fn target(clause: Clause, ops: impl Into<Vec<Op>>) -> Step {
    Target(vec![(clause, ALL_A)], ops.into())
}

fn nowait(step: Step) -> Step {
    Nowait(vec![], step.into())
}

#[test]
fn a_kernel_that_leaves_its_section_is_out_of_bounds() {
    let past = "out-of-bounds: the kernel read past the end of `a`";
    check([target(To, [Read(A + 63, 1), Read(A + 60, 4)])], &[]);
    check([target(To, [Read(A + 64, 1)])], &[past]);
    check([target(To, [Read(A + 61, 4)])], &[past]);
    check([target(To, [Memcpy { to: LOCAL, from: A + 32, len: 33 }])], &[past]);
    check(
        [Target(vec![(To, A + 8..A + 16)], vec![Write(A + 7, 1, 1)])],
        &["out-of-bounds: the kernel wrote before the start of `a`"],
    );
}

#[test]
fn a_map_that_is_longer_than_its_heap_object_is_out_of_bounds() {
    check([Malloc(ALL_A), target(To, [])], &[]);
    check([Malloc(A..A + 63), target(To, [])], &["out-of-bounds: `a` reaches outside its object"]);
    check([Malloc(A..A + 8), Enter(To, A..A + 8), Exit(Alloc, ALL_A)], &[]);
}

#[test]
fn a_kernel_that_uses_unmapped_data_is_a_use_after_free() {
    check(
        [target(To, []), Target(vec![], vec![READ])],
        &["use-after-free: the kernel read `a` after it was freed"],
    );
}

#[test]
fn reading_what_nothing_has_written_is_an_uninitialized_read() {
    let in_kernel = "uninitialized-read: the kernel read bytes of `a`";
    let on_host = "uninitialized-read: the host read bytes of `a`";
    check([target(From, [READ])], &[in_kernel]);
    check([target(From, [WRITE, READ]), Host(READ)], &[]);
    check([target(From, [WRITE]), Host(Read(A + 4, 4))], &[on_host]);
    check([target(From, []), target(To, [READ])], &[in_kernel]);
    check([target(From, []), Host(WRITE), Host(READ), target(To, [READ])], &[]);
    check([target(From, [Memcpy { to: LOCAL, from: A, len: 8 }])], &[in_kernel]);
    check([target(From, []), Host(Memcpy { to: LOCAL, from: A, len: 8 })], &[on_host]);
}

#[test]
fn a_load_that_includes_padding_is_no_finding() {
    check([target(From, [Write(A, 1, 1), READ]), Host(READ)], &[]);
}

#[test]
fn undefined_bytes_stay_undefined_in_a_copy() {
    let memcpy = || Memcpy { to: B, from: A, len: 8 };
    let in_b = |place| format!("uninitialized-read: the {place} read bytes of `b`");
    let both = |last| Target(vec![(Alloc, ALL_A), (To, ALL_B)], vec![WRITE, memcpy(), last]);
    check([both(Read(B, 4))], &[]);
    check([both(Read(B + 4, 4))], &[&in_b("kernel")]);
    let on_host = |last| [target(From, [WRITE]), Enter(To, ALL_B), Host(memcpy()), Host(last)];
    check(on_host(Read(B, 4)), &[]);
    check(on_host(Read(B + 4, 4)), &[&in_b("host")]);
}

#[test]
fn a_kernel_that_misses_a_write_of_the_hosts_is_a_stale_read() {
    let stale = "stale-read: the kernel read an old value of `a`";
    check([Enter(To, ALL_A), Host(WRITE), target(To, [READ])], &[stale]);
    check([Enter(To, ALL_A), Host(WRITE), Update(To, ALL_A), target(To, [READ])], &[]);
    check([Enter(To, ALL_A), Host(WRITE), Update(To, A..A + 3), target(To, [READ])], &[stale]);
    check([Declare(ALL_A), Host(WRITE), Load(ALL_A), Target(vec![], vec![READ])], &[stale]);
    check([Declare(ALL_A), Load(ALL_A), Target(vec![], vec![READ])], &[]);
}

#[test]
fn a_host_that_misses_a_write_of_a_kernels_is_a_stale_read() {
    check(
        [Enter(To, ALL_A), target(ToFrom, [WRITE]), Host(READ)],
        &["stale-read: the host read an old value of `a`, which device 0 has since changed"],
    );
    check([Enter(To, ALL_A), target(To, [WRITE]), Update(From, ALL_A), Host(READ)], &[]);
    check(
        [target(To, [WRITE]), Host(READ)],
        &["stale-read: the host read an old value of `a`: the changes of device 0 were never"],
    );
    check([target(ToFrom, [WRITE]), Host(READ)], &[]);
}

#[test]
fn a_copy_from_one_device_makes_another_devices_copy_stale() {
    check(
        [Enter(To, ALL_A), OnDevice(1), target(ToFrom, [WRITE]), OnDevice(0), target(To, [READ])],
        &["stale-read: the kernel"],
    );
}

#[test]
fn an_update_that_ends_inside_a_word_leaves_the_rest_stale() {
    check(
        [
            Enter(To, ALL_A),
            target(To, [Write(A, 8, 1)]),
            Update(From, A..A + 5),
            Host(Read(A + 5, 1)),
        ],
        &["stale-read: the host"],
    );
}

#[test]
fn a_second_mapping_does_not_hide_the_lost_writes_of_the_first() {
    let twice = |read| [target(To, [WRITE]), target(To, [Write(A + 8, 4, 1), WRITE]), Host(read)];
    check(twice(READ), &["stale-read: the host"]);
    check([target(To, [WRITE]), target(To, [Write(A + 8, 4, 1)]), Host(READ)], &["stale-read"]);
}

#[test]
fn a_scratch_buffer_and_a_write_that_changes_nothing_are_no_findings() {
    check([target(Alloc, [WRITE, READ]), Host(Read(A + 4, 4))], &[]);
    check([target(To, [Write(A, 4, 0)]), Host(READ)], &[]);
    check([Enter(To, ALL_A), target(To, [Write(A, 4, 0)]), Host(READ)], &[]);
    check([Enter(To, ALL_A), Host(Write(A, 4, 0)), target(To, [READ])], &[]);
}

#[test]
fn bytes_that_uninstrumented_code_has_overwritten_are_no_finding() {
    check([target(To, [WRITE]), Host(Unseen(A, 4, 7)), Host(READ)], &[]);
    check([target(From, []), Host(Unseen(A, 4, 7)), Host(READ)], &[]);
    check([target(From, [Unseen(A, 4, 7), READ])], &[]);
}

#[test]
fn the_hosts_pointer_is_not_stale_when_a_kernel_stores_a_device_address() {
    check([Enter(To, ALL_A), target(To, [StorePointer(A, A + 8)]), Host(Read(A, 8))], &[]);
    check([target(To, [StorePointer(A, A + 8)]), Host(Read(A, 8))], &[]);
}

#[test]
fn memory_without_a_device_copy_is_no_finding() {
    check([Host(WRITE), Target(vec![], vec![READ, Write(A, 4, 2)]), Host(READ)], &[]);
}

#[test]
fn a_new_object_does_not_inherit_the_states_of_a_freed_one() {
    check([Malloc(ALL_A), target(To, [WRITE]), Free(A), Malloc(ALL_A), Host(READ)], &[]);
}

#[test]
fn the_host_may_use_its_own_copy_beside_a_nowait_kernel() {
    check([Enter(To, ALL_A), nowait(target(To, [WRITE])), Host(READ), Host(Write(A, 4, 2))], &[]);
    check(
        [Enter(To, ALL_A), nowait(target(To, [WRITE])), Sync(TaskwaitEnd), Host(READ)],
        &["stale-read: the host"],
    );
}

#[test]
fn an_instruction_has_one_finding_for_each_variable_on_the_host() {
    let lost = Target(vec![(To, ALL_A), (To, ALL_B)], vec![WRITE, Write(B, 4, 1)]);
    let stale = |name| format!("stale-read: the host read an old value of `{name}`");
    check([lost, Host(ReadEach(vec![A, A + 1, B, A + 2]))], &[&stale("a"), &stale("b")]);
    check([target(From, [ReadEach(vec![A, A + 1])])], &["uninitialized-read"]);
}

#[test]
fn the_host_races_with_a_nowait_construct_whichever_comes_first() {
    let race = "race: the host reads `a`, and nothing orders that with a nowait construct's use";
    let kernel = || nowait(target(ToFrom, [WRITE]));
    check([kernel(), Host(READ)], &[race]);
    check([Parallel, Host(READ), Sync(Flush), OnThread(1), kernel()], &[race]);
    check([Host(READ), kernel(), Host(Read(B, 4))], &[]);
    check([kernel(), Host(AtomicWrite(A, 4, 2))], &[]);
}

#[test]
fn two_constructs_race_if_one_writes() {
    let both = |first, second| {
        [Enter(To, ALL_A), nowait(target(To, [first])), nowait(target(To, [second]))]
    };
    check(both(WRITE, READ), &["race: a kernel reads `a`, and nothing orders that with another"]);
    check(both(READ, READ), &[]);
    check(both(WRITE, Write(A + 4, 4, 1)), &[]);
    check(both(AtomicWrite(A, 4, 1), AtomicWrite(A, 4, 2)), &[]);
}

#[test]
fn a_race_is_found_with_the_first_of_many_interleaved_runs() {
    let strided = (0..100).map(|thread| ReadEach(vec![A + thread, A + thread + 100])).collect();
    let kernels = [strided, vec![Write(A + 100, 1, 1)]].map(|ops| nowait(Target(vec![], ops)));
    check([[Enter(To, A..A + 200)].as_slice(), &kernels].concat(), &["race"]);
}

#[test]
fn the_end_of_a_data_region_races_with_a_kernel_that_started_inside() {
    let kernel = || nowait(target(To, [WRITE]));
    check([Enter(To, ALL_A), kernel(), Exit(From, ALL_A)], &["race: a kernel writes `a`"]);
    check([Enter(To, ALL_A), kernel(), Sync(TaskwaitEnd), Exit(From, ALL_A)], &[]);
}

#[test]
fn races_on_two_variables_through_the_same_instructions_are_two_findings() {
    let kernel = Target(vec![(ToFrom, ALL_A), (ToFrom, ALL_B)], vec![WRITE, Write(B, 4, 1)]);
    check(
        [nowait(kernel), Host(ReadEach(vec![A, A + 1, B, B + 1]))],
        &["race: the host reads `a`", "race: the host reads `b`"],
    );
}

#[test]
fn each_kind_of_synchronisation_orders_what_it_should() {
    let kernel = || target(ToFrom, [WRITE]);
    let after = |kind| Nowait(vec![(A, kind)], kernel().into());
    check([nowait(kernel()), Sync(TaskwaitEnd), Host(READ)], &[]);
    check([Sync(TaskgroupBegin), nowait(kernel()), Sync(TaskgroupEnd), Host(READ)], &[]);
    check([nowait(kernel()), Sync(TaskgroupBegin), Sync(TaskgroupEnd), Host(READ)], &["race"]);
    check([after(Out), after(In)], &[]);
    check([after(In), after(In)], &["race"]);

    let threads = |start, first: &[Step], second: &[Step]| {
        let before = [start, nowait(kernel()), Sync(TaskwaitEnd)];
        [&before[..], first, &[OnThread(1)], second, &[Host(READ)]].concat()
    };
    check(threads(Parallel, &[], &[]), &["race"]);
    check(threads(Parallel, &[Barrier], &[]), &[]);
    check(threads(Parallel, &[Sync(Release(8))], &[Sync(Acquire(8))]), &[]);
    check(threads(Parallel, &[Sync(Release(8))], &[Sync(Acquire(16))]), &["race"]);
    check(threads(Sync(ThreadCreate), &[], &[]), &["race"]);
    check(threads(Sync(Flush), &[Sync(ThreadCreate)], &[]), &[]);
    let worker =
        [Sync(ThreadCreate), OnThread(1), Host(READ), Sync(ThreadEnd(1, 0..0)), OnThread(0)];
    check([&worker[..], &[Sync(ThreadJoin(1)), nowait(kernel())]].concat(), &[]);
    check([&worker[..], &[nowait(kernel())]].concat(), &["race"]);
}

#[test]
fn accesses_to_two_objects_at_one_address_do_not_race() {
    check(
        [
            Malloc(ALL_A),
            nowait(target(ToFrom, [WRITE])),
            Free(A),
            Malloc(ALL_A),
            Host(READ),
            Free(A),
        ],
        &["race: the host frees `a`"],
    );
}

#[test]
fn memory_may_be_freed_once_its_nowait_copies_have_been_waited_for() {
    check([Malloc(ALL_A), nowait(target(ToFrom, [WRITE])), Sync(TaskwaitEnd), Free(A)], &[]);
    check([Malloc(ALL_A), Enter(To, ALL_A), nowait(target(ToFrom, [WRITE])), Free(A)], &[]);
}
