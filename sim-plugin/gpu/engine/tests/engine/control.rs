//! Divergence, calls, barriers, and threads that wait for each other.

use crate::bench::Bench;

#[test]
fn lanes_meet_again_after_a_loop_whose_exit_comes_first_in_the_text() {
    let body = "bra loop;
        done: activemask.b32 %r1; st.u32 [own], %r1; ret;
        again: activemask.b32 %r2; st.u32 [own+4], %r2;
        loop: sub.u32 tid, tid, 1; setp.lt.s32 %p1, tid, 0; @%p1 bra done;
        and.b32 %r3, id, 1; setp.eq.u32 %p2, %r3, 0; @%p2 bra again; st.u32 [own], 0; bra again;";
    // In its last iteration, a lane is together with all that have as many.
    let together = |lane: u64| if lane == 0 { 0 } else { u64::from(u32::MAX << lane) };
    let expected: Vec<_> = (0..32).map(|lane| together(lane) << 32 | 0xffff_ffff).collect();

    assert_eq!(Bench::new("", body).run(&[0; 32]), expected);
}

#[test]
fn all_lanes_updating_one_word_in_lockstep_update_it_once() {
    let bench = Bench::new("", "ld.u64 %rd1, [data]; add.u64 %rd1, %rd1, 1; st.u64 [data], %rd1;");
    assert_eq!(bench.run(&[41]), [42]);
}

#[test]
fn calls_can_be_indirect_recursive_and_divergent() {
    let functions = "
        .func (.param .b64 r) factorial(.param .b32 n) {
          .reg .b32 a; .reg .b64 b, c; .reg .pred p; .local .align 4 .b8 saved[4];
          ld.param.u32 a, [n]; st.local.u32 [saved], a; mov.u64 b, 1; setp.eq.u32 p, a, 0; @p bra end;
          { .param .b32 x; .param .b64 y; sub.u32 a, a, 1; st.param.b32 [x], a;
            call (y), factorial, (x); ld.param.b64 b, [y]; }
          ld.local.u32 c, [saved]; mul.lo.u64 b, b, c;
          end: st.param.b64 [r], b;
        }
        .func (.reg .b64 r) square(.reg .b32 n) { mul.wide.u32 r, n, n; }
        .global .u64 table[2] = {factorial, square};";
    let body = "and.b32 %r1, id, 1; mov.u64 %rd1, table; mad.wide.u32 %rd1, %r1, 8, %rd1; ld.global.u64 %rd1, [%rd1];
        { .param .b32 x; .param .b64 y; prototype: .callprototype (.param .b64 _) _ (.param .b32 _);
          st.param.b32 [x], id; call (y), %rd1, (x), prototype; ld.param.b64 %rd2, [y]; }
        activemask.b32 %r2; cvt.u64.u32 %rd3, %r2; add.u64 %rd2, %rd2, %rd3; st.u64 [own], %rd2;";
    let result = |n: u64| if n.is_multiple_of(2) { (1..=n).product() } else { n * n };
    let expected: Vec<_> = (0..20).map(|n| result(n) + 0xf_ffff).collect();
    assert_eq!(Bench::new(functions, body).sized(1, 20).run(&[0; 20]), expected);
}

#[test]
fn a_struct_is_passed_by_value_even_if_its_address_is_taken() {
    let function = ".func (.param .b32 r) pick(.param .align 4 .b8 s[12], .param .b32 i) {
        .reg .b64 a; .reg .b32 b; ld.param.u32 b, [i]; mov.u64 a, s; mad.wide.u32 a, b, 4, a;
        ld.local.u32 b, [a]; st.param.b32 [r], b; }";
    let body = "{ .param .align 4 .b8 s[12]; .param .b32 y;
        st.param.v2.b32 [s], {10, 20}; st.param.b16 [s+8], 30; st.param.b16 [s+10], 1;
        call (y), pick, (s, id); ld.param.u32 %rd1, [y]; } st.u64 [own], %rd1;";
    assert_eq!(Bench::new(function, body).sized(1, 3).run(&[0; 3]), [10, 20, 0x1_001e]);
}

#[test]
fn a_table_sends_each_lane_its_own_way() {
    let body = "cases: .branchtargets a, b, a; mov.u64 %rd1, 7; brx.idx id, cases;
        a: add.u64 %rd1, %rd1, 1; b: st.u64 [own], %rd1;";
    assert_eq!(Bench::new("", body).sized(1, 3).run(&[0; 3]), [8, 7, 8]);
}

#[test]
fn each_thread_has_its_own_stack_of_any_shape() {
    let body = "stacksave.u64 %rd4; mad.wide.u32 %rd1, id, 8, 8; alloca.u64 %rd2, %rd1, 8; cvta.local.u64 %rd2, %rd2;
        add.u64 %rd3, %rd2, %rd1; st.u64 [%rd3+-8], %rd1; st.u8 [%rd3+-7], 1; ld.u64 %rd1, [%rd3+-8];
        stackrestore.u64 %rd4; st.u64 [own], %rd1;";
    assert_eq!(Bench::new("", body).sized(1, 3).run(&[0; 3]), [0x108, 0x110, 0x118]);
}

#[test]
fn a_barrier_orders_shared_memory_and_ignores_threads_that_have_ended() {
    let declarations = ".extern .shared .align 8 .b8 tile[];";
    let body = "setp.ge.u32 %p1, tid, 100; @%p1 exit;
        mov.u32 %r1, tile; mad.lo.u32 %r2, tid, 8, %r1; ld.u64 %rd1, [own]; st.shared.u64 [%r2], %rd1;
        bar.sync 0;
        mad.lo.u32 %r2, tid, -8, %r1; ld.shared.u64 %rd1, [%r2+792]; st.u64 [own], %rd1;";
    let mut bench = Bench::new(declarations, body).sized(3, 200);
    bench.launch.shared_bytes = 800;
    let words: Vec<u64> = (0..600).collect();
    let expected =
        words.iter().map(|id| if id % 200 < 100 { id / 200 * 200 + 99 - id % 200 } else { *id });
    assert_eq!(bench.run(&words), expected.collect::<Vec<_>>());
}

#[test]
fn named_barriers_have_counts_and_need_not_be_waited_for() {
    // Warp 0 consumes what warp 2 produces. Warp 1 waits for both at another barrier.
    let body = "shr.u32 %r1, tid, 5; setp.eq.u32 %p1, %r1, 1; @%p1 bra end; setp.eq.u32 %p1, %r1, 2; @%p1 bra produce;
        bar.sync 1, 64; ld.u64 %rd1, [data]; st.u64 [data+8], %rd1; bra end;
        produce: st.u64 [data], 5; bar.arrive 1, 64;
        end: setp.lt.u32 %p2, tid, 40; bar.red.popc.u32 %r2, 0, !%p2; st.u32 [data+16], %r2;";
    assert_eq!(Bench::new("", body).sized(1, 96).run(&[0; 3]), [5, 5, 56]);
}

#[test]
fn lanes_exchange_values() {
    type Expected = fn(u64) -> u64;
    let cases: [(&str, Expected); 11] = [
        ("shfl.sync.down.b32 %r1, id, 3, 31, -1", |lane| if lane < 29 { lane + 3 } else { lane }),
        (
            "shfl.sync.up.b32 %r1, id, 3, 0x1800, -1",
            |lane| if lane % 8 >= 3 { lane - 3 } else { lane },
        ),
        ("shfl.sync.bfly.b32 %r1, id, 5, 31, -1", |lane| lane ^ 5),
        ("shfl.idx.b32 %r1, id, 2, 0x101f", |lane| lane / 16 * 16 + 2),
        ("shfl.sync.down.b32 %r2|%p1, id, 30, 31, -1; selp.u32 %r1, 1, 0, %p1", |lane| {
            (lane < 2).into()
        }),
        ("vote.sync.ballot.b32 %r1, !%p8, -1", |_| 0xffff_fff8),
        (
            "vote.sync.any.pred %p1, %p8, -1; vote.all.pred %p2, %p8; xor.pred %p1, %p1, %p2; selp.u32 %r1, 1, 0, %p1",
            |_| 1,
        ),
        ("shr.u32 %r2, id, 3; match.any.sync.b32 %r1, %r2, -1", |lane| 0xff << (lane / 8 * 8)),
        ("selp.b32 %r2, 7, -8, %p8; redux.sync.add.u32 %r1, id, %r2", |lane| {
            if lane < 3 { 3 } else { 493 }
        }),
        ("mov.u32 %r1, %lanemask_le", |lane| (2 << lane) - 1),
        // The first lanes are still busy when the others arrive.
        (
            "@!%p8 bra meet; add.u32 id, id, 100; bar.warp.sync 7; meet: shfl.sync.idx.b32 %r1, id, 1, 31, -1",
            |_| 101,
        ),
    ];
    for (code, expected) in cases {
        let bench = Bench::new("", &format!("setp.lt.u32 %p8, id, 3; {code}; st.u32 [own], %r1;"));
        assert_eq!(bench.run(&[0; 32]), (0..32).map(expected).collect::<Vec<_>>(), "{code}");
    }
}

#[test]
fn the_halves_of_a_shuffle_are_joined_only_if_nothing_can_tell() {
    let code = "mad.wide.u32 %rd1, id, 0x80000001, 0; add.u64 %rd1, %rd1, %rd1; setp.lt.u32 %p1, id, 99;
        @%p1 bra start; trap; start:
        cvt.u32.u64 %r1, %rd1; mov.b64 {_, %r2}, %rd1;
        shfl.sync.down.b32 %r3, %r2, 1, 31, -1; shfl.sync.down.b32 %r4, %r1, 1, 31, -1;
        cvt.u64.u32 %rd2, %r3; shl.b64 %rd3, %rd2, 32; cvt.u64.u32 %rd4, %r4; or.b64 %rd5, %rd3, %rd4;
        bra end; trap; end: st.u64 [own], %rd5;";
    // Each case changes the code. It gives the distances of the high and the low half, or 32 for the
    // lane's own number, and what is added.
    for (old, new, is_joined, [high, low], added) in [
        ("", "", true, [1, 1], 0),
        (", 1, 31", ", %laneid, 31", true, [32, 32], 0),
        ("%r2, 1, 31", "%r2, 2, 31", false, [2, 1], 0),
        ("end:", "end: mad.wide.u32 %rd5, %r4, 0, %rd5; add.u64 %rd5, %rd5, 7;", false, [1, 1], 7),
        ("or.b64", "@%p1 or.b64", false, [1, 1], 0),
        ("shl.b64", "@!%p1 bra within; within: shl.b64", false, [1, 1], 0),
    ] {
        let text = crate::bench::kernel("", &code.replace(old, new));
        let mut module = simrun_ptx::parse(&text).unwrap();
        module.join_shuffles();
        assert_eq!(format!("{module:?}").contains("is_wide_shuffle: true"), is_joined, "{new}");
        let partner = |lane: u64, by: u64| {
            Some(lane + if by == 32 { lane } else { by }).filter(|it| *it < 32).unwrap_or(lane)
        };
        let expected =
            (0..32).map(|lane| (partner(lane, high) << 32) + 2 * partner(lane, low) + added);
        assert_eq!(Bench::of(&text).run(&[0; 32]), expected.collect::<Vec<_>>(), "{new}");
    }
}

const LOCKED_INCREMENT: &str = "
    take: atom.cas.b32 %r1, [data], 0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra take;
    ld.volatile.u64 %rd1, [data+8]; add.u64 %rd1, %rd1, 1; st.volatile.u64 [data+8], %rd1;
    membar.gl; atom.exch.b32 %r1, [data], 0;";

#[test]
fn a_lock_starves_no_lane_warp_or_block() {
    let mut bench = Bench::new("", LOCKED_INCREMENT).sized(40, 70);
    for seed in [None, Some(1), Some(2)] {
        bench.launch.seed = seed;
        assert_eq!(bench.run(&[0; 2]), [0, 2800]);
    }
}

#[test]
fn resident_blocks_can_wait_for_each_other() {
    let body = "red.add.u32 [data], 1; mul.lo.u32 %r2, %nctaid.x, %ntid.x;
        wait: ld.acquire.gpu.u32 %r1, [data]; setp.lt.u32 %p1, %r1, %r2; @%p1 bra wait;";
    assert_eq!(Bench::new("", body).sized(1000, 64).run(&[0]), [64_000]);
}

#[test]
fn a_kernel_can_wait_for_the_host() {
    let body = "ld.u64 %rd1, [data]; st.volatile.u32 [%rd1], 1;
        wait: ld.volatile.u32 %r1, [%rd1]; setp.ne.u32 %p1, %r1, 2; @%p1 bra wait; st.u64 [data], 9;";
    let bench = Bench::new("", body);
    let address = bench.memory.allocate_host(4).unwrap();
    // SAFETY: the memory is the host's too, and is never freed.
    let flag = unsafe { std::sync::atomic::AtomicU32::from_ptr(address as _) };
    let order = std::sync::atomic::Ordering::SeqCst;
    std::thread::scope(|scope| {
        scope.spawn(|| while flag.compare_exchange(1, 2, order, order).is_err() {});
        assert_eq!(bench.run(&[address as u64]), [9]);
    });
}

#[test]
fn a_seed_fixes_the_order_and_another_seed_changes_it() {
    let mut bench =
        Bench::new("", "bar.sync 0; atom.add.u64 %rd1, [data], 1; st.u64 [own+8], %rd1;")
            .sized(12, 128);
    let mut order = |seed| {
        bench.launch.seed = Some(seed);
        bench.run(&[0; 12 * 128 + 1])
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn every_thread_of_a_large_grid_in_three_dimensions_runs_once() {
    let body = "mad.lo.u32 %r1, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %r1, %r1, %nctaid.x, %ctaid.x;
        mad.lo.u32 %r2, %tid.z, %ntid.y, %tid.y; mad.lo.u32 %r2, %r2, %ntid.x, tid; mad.lo.u32 %r1, %r1, 105, %r2;
        mad.wide.u32 own, %r1, 8, data; red.add.u64 [own], 1;";
    let mut bench = Bench::new("", body);
    (bench.launch.grid, bench.launch.block) = ([11, 13, 17], [3, 5, 7]);
    let threads = 11 * 13 * 17 * 105;
    assert!(bench.run(&vec![0; threads]) == vec![1; threads]);
}
