//! Races and undefined reads, in the cases that the model of `happens_before` does not have.

use simrun_gpu_engine::*;

use crate::bench::{Bench, kernel};

fn checked(body: &str) -> Bench {
    Bench::checked(&kernel(".shared .align 8 .b8 tile[1024];", body))
}

fn only_race(bench: &Bench, words: usize) -> Race {
    match &bench.violations(&vec![0; words])[..] {
        [Violation::Race(race)] => race.clone(),
        other => panic!("{other:?}"),
    }
}

const ADD: &str = "ld.u64 %rd1, [data+8]; add.u64 %rd1, %rd1, 1; st.u64 [data+8], %rd1;";

#[test]
fn one_cause_is_one_race_that_knows_its_shape() {
    let shape = |body: &str, blocks| {
        let race = only_race(&checked(body).sized(blocks, 64), 200);
        (race.is_update, race.is_one_address, race.crosses_blocks)
    };
    assert_eq!(shape(ADD, 3), (true, true, true));
    assert_eq!(
        shape("st.u32 [data], id;\n.loc 1 2 0\n ld.u32 %r1, [data]; st.u32 [own+8], %r1;", 1),
        (false, true, false)
    );
    assert_eq!(shape("ld.u64 %rd1, [own+8]; st.u64 [own], %rd1;", 2), (false, false, true));
}

#[test]
fn whole_warps_on_consecutive_elements_are_checked_like_single_threads() {
    // All three warps read the same 32 elements, and then one of them writes those.
    let bench = |between: &str, writer: u32| {
        let read = "and.b32 %r1, id, 31; mad.wide.u32 own, %r1, 8, data; ld.u64 %rd1, [own];";
        checked(&format!(
            "{read} {between} setp.eq.u32 %p1, %warpid, {writer}; @%p1 st.u64 [own], 1;"
        ))
        .sized(1, 96)
    };
    for writer in 0..3 {
        only_race(&bench("", writer), 32);
        bench("bar.sync 0;", writer).run(&[0; 32]);
    }
}

#[test]
fn reads_that_came_before_the_first_write_to_a_large_array_race_with_it() {
    // Each thread reads an element, and the last then writes one that thread 37 has read.
    for (index, raced) in [
        ("mov.u32 %r1, id;", 37),
        ("sub.u32 %r1, 500, id;", 463),
        ("mul.lo.u32 %r1, id, id;", 1369),
    ] {
        let bench = |between: &str| {
            let read = "mad.wide.u32 own, %r1, 8, data; ld.u64 %rd1, [own];";
            let write = format!("setp.eq.u32 %p1, id, 63; @%p1 st.u64 [data+{}], 1;", 8 * raced);
            checked(&format!("{index} {read} {between} {write}")).sized(1, 64)
        };
        assert_eq!(only_race(&bench(""), 4096).earlier.thread.thread, [37, 0, 0]);
        bench("bar.sync 0;").run(&[0; 4096]);
    }
}

#[test]
fn lanes_that_store_one_value_in_one_instruction_do_not_race() {
    checked("st.u32 [data], 1; ld.u32 %r1, [data];").run(&[0]);
    checked("shr.u32 %r1, id, 2; mad.wide.u32 own, %r1, 8, data; st.u32 [own], %r1;").run(&[0; 8]);
    only_race(&checked("st.u32 [data], 1;").sized(1, 33), 1);
}

#[test]
fn a_lock_orders_thousands_of_threads_and_another_lock_does_not() {
    let locked = |lock: &str| {
        let take = format!(
            "{lock} take: atom.cas.b32 %r1, [%rd2], 0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra take;"
        );
        checked(&format!("{take}\n.loc 1 2 0\n {ADD}\n atom.exch.b32 %r1, [%rd2], 0;"))
            .sized(50, 100)
    };
    assert_eq!(locked("mov.u64 %rd2, data;").run(&[0; 2]), [0, 5000]);
    only_race(&locked("and.b32 %r2, %ctaid.x, 1; mad.wide.u32 %rd2, %r2, 4, data;"), 2);
}

#[test]
fn the_last_block_to_count_may_read_what_all_have_fenced() {
    let body = |fence: &str| {
        format!(
            "st.u64 [own+8], 1; bar.sync 0; setp.ne.u32 %p1, tid, 0; @%p1 exit; {fence}
             atom.add.u32 %r1, [data], 1; setp.eq.u32 %p1, %r1, 4; @%p1 ld.v2.u64 {{%rd1, %rd2}}, [data+320];"
        )
    };
    checked(&body("membar.gl;")).sized(5, 40).run(&[0; 201]);
    only_race(&checked(&body("")).sized(5, 40), 201);
}

#[test]
fn a_warp_of_gccs_is_one_thread() {
    let gcc = |body: &str, threads| {
        Bench::checked(&kernel("", body).replace("sm_80", "sm_30")).sized(1, threads)
    };
    assert_eq!(gcc(ADD, 32).run(&[0; 2]), [0, 1]);
    only_race(&gcc(ADD, 64), 2);
    let take = "take: atom.exch.b32 %r1, [data], 1; shfl.sync.idx.b32 %r1, %r1, 0, 31, -1;
        setp.ne.u32 %p1, %r1, 0; @%p1 bra take;";
    assert_eq!(
        gcc(&format!("{take} {ADD} membar.sys; st.u32 [data], 0;"), 96).run(&[0; 2]),
        [0, 3]
    );
    // Its lanes are still the iterations of a `simd` loop.
    only_race(&gcc("st.u32 [data], id;", 32), 1);
    assert!(
        only_race(&gcc("ld.u32 %r1, [data]; red.add.u32 [data], 1;", 64), 1).may_be_atomic_read
    );
}

#[test]
fn a_race_is_found_across_more_accesses_than_the_shadow_has_room_for() {
    // Each thread writes one byte, whose record takes eight. The last thread then reads the first's.
    let body = "cvt.u64.u32 %rd1, id; add.u64 own, data, %rd1; st.u8 [own], 1;
        setp.eq.u32 %p1, id, 8388607; @%p1 ld.u8 %r1, [data];";
    let race = only_race(&checked(body).sized(1 << 13, 1024), 1 << 20);
    assert_eq!((race.earlier.thread, race.later.thread.block[0]), (ThreadId::default(), 8191));
}

#[test]
fn an_undefined_value_is_reported_where_it_is_used() {
    let place = |body: &str| match &checked(body).sized(1, 1).violations(&[0])[..] {
        [] => None,
        [Violation::UndefinedRead { place, .. }] => Some(place.clone()),
        other => panic!("{other:?}"),
    };
    let used = "add.u32 %r2, %r1, 1;";
    assert!(matches!(place(&format!("ld.shared.u32 %r1, [tile]; {used}")), Some(Place::Shared(_))));
    assert!(matches!(place("red.shared.add.u32 [tile], 1;"), Some(Place::Shared(_))));
    assert_eq!(
        place(&format!(
            ".local .u32 own4[4]; st.local.u32 [own4], 1; ld.local.u32 %r1, [own4+4]; {used}"
        )),
        Some(Place::Local)
    );
    for harmless in [
        "st.shared.u32 [tile], 0xfbfbfbfb; ld.shared.u32 %r1, [tile];",
        "st.shared.u8 [tile+1], 0; ld.shared.u32 %r1, [tile];",
        "mov.u64 %rd1, tile; ld.shared.u32 %r3, [%rd1]; ld.shared.u32 %r4, [%rd1+4]; st.v2.u32 [data], {%r3, %r4};",
        "ld.shared.u32 %r1, [tile]; and.b32 %r1, %r1, -8; or.b32 %r1, %r1, 5; st.shared.u32 [tile], %r1;",
    ] {
        assert_eq!(place(&format!("{harmless} {used}")), None, "{harmless}");
    }
}

#[test]
fn a_copy_passes_on_whether_its_bytes_are_defined() {
    let bench =
        checked("ld.u64 %rd1, [data]; ld.u64 %rd2, [%rd1]; add.u64 %rd2, %rd2, 1;").sized(1, 1);
    let [written, fresh, copy] = [(); 3].map(|()| bench.memory.allocate(0, 8).unwrap());
    let view = |address| bench.memory.view(address, 8).unwrap();
    let is_defined = |address: usize| bench.violations(&[address as u64]).is_empty();
    // All three hold the same bytes throughout, so no copy needs to be made.
    view(written).note_written(8, None);
    view(copy).note_written(8, Some(&view(fresh)));
    assert_eq!([written, fresh, copy].map(is_defined), [true, false, false]);
    view(copy).note_written(8, Some(&view(written)));
    assert!(is_defined(copy));
}

#[test]
fn a_flag_may_be_reset_by_the_thread_that_has_waited_for_it() {
    let body = "setp.eq.u32 %p1, id, 0; @%p1 st.release.gpu.u32 [data], 1; @%p1 exit;
        wait: ld.acquire.gpu.u32 %r1, [data]; setp.eq.u32 %p1, %r1, 0; @%p1 bra wait; st.u32 [data], 0;";
    checked(body).sized(2, 1).run(&[0]);
}

#[test]
fn llvms_rewriting_of_one_threads_code_is_no_race() {
    let bench = |mode: u8| {
        let environment = format!(".global .u8 k_kernel_environment[] = {{0, 0, {mode}}};");
        let body = ".loc 1 4 0\n ld.u32 %r1, [data]; setp.eq.u32 %p1, tid, 0; @%p1 st.u32 [data], %r1; bar.sync 0;";
        Bench::checked(&kernel(&environment, body)).sized(1, 64)
    };
    bench(3).run(&[0]);
    only_race(&bench(2), 1);
}

#[test]
fn all_warps_may_give_a_shared_variable_its_first_value() {
    checked("st.shared.u32 [tile], 5; bar.sync 0; ld.shared.u32 %r1, [tile];")
        .sized(1, 96)
        .run(&[0]);
    only_race(&checked("st.shared.u32 [tile], %warpid;").sized(1, 96), 1);
}

#[test]
fn variables_from_before_a_parallel_region_count_as_shared() {
    let bench = |region: &str| {
        let function = ".func __kmpc_parallel_51(.reg .b64 at) { call region, (at); }";
        let region =
            format!(".func region(.reg .b64 at) {{ .local .u32 own; {region} }} {function}");
        let body = ".local .u32 t; cvta.local.u64 %rd1, t; st.u32 [%rd1], id; call __kmpc_parallel_51, (%rd1);";
        Bench::checked(&kernel(&region, body))
    };
    bench("st.u32 [own], %tid.x;").run(&[0]);
    assert_eq!(only_race(&bench("st.u32 [at], %tid.x;"), 1).place, Place::Local);
}
