//! What stops a kernel, and what the address space says of it.

use simrun_gpu_engine::*;

use crate::bench::{Bench, kernel};

fn bad_access(fault: &Fault) -> (AccessKind, usize, &Place) {
    match &fault.cause {
        Cause::BadAccess { kind, address, place, .. } => (*kind, *address, place),
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_overrun_by_one_byte_names_its_thread_and_its_stack() {
    let function = ".func poke(.reg .b64 at) { .loc 1 3 1\n .loc 1 9 2, function_name f, inlined_at 1 3 1\n st.u8 [at], 0; }";
    let body = "cvt.u64.u32 %rd1, id; add.u64 %rd1, %rd1, data;\n.loc 1 20 5\n call poke, (%rd1);";
    assert_eq!(Bench::new(function, body).sized(2, 32).run(&[1; 8]), [0; 8]);
    let fault = Bench::new(function, body).sized(5, 13).fault(&[1; 8]);
    let (AccessKind::Write, address, Place::Live(array)) = bad_access(&fault) else {
        panic!("{fault:?}")
    };
    assert_eq!((address - array.start, array.size), (64, 64));
    assert_eq!(fault.thread, ThreadId { block: [4, 0, 0], thread: [12, 0, 0] });
    let frames =
        fault.stack.iter().map(|it| (it.function.as_deref(), it.file.as_deref().unwrap(), it.line));
    assert_eq!(
        frames.collect::<Vec<_>>(),
        [(None, "k.c", 9), (Some("poke"), "k.c", 3), (Some("k"), "k.c", 20)]
    );
}

#[test]
fn a_kernel_reaches_only_what_its_gpu_can() {
    let bench = Bench::new("", "ld.u64 %rd1, [data]; st.u64 [%rd1], 7;");
    let place = |address: usize| bad_access(&bench.fault(&[address as u64])).2.clone();
    let mut on_host = Box::new(0u64);
    let (host, other) =
        (std::ptr::from_mut(&mut *on_host) as usize, bench.memory.allocate(1, 8).unwrap());
    assert_eq!((place(host), place(0), *on_host), (Place::Outside, Place::Outside, 0));
    assert!(matches!(place(other), Place::Live(Extent { gpu: Some(1), .. })));

    let mut settings = bench.gpu.settings.lock().unwrap();
    (settings.reaches_host, settings.peers) = (true, [1].into());
    drop(settings);
    bench.run(&[host as u64]);
    bench.run(&[other as u64]);
    assert_eq!(*std::hint::black_box(on_host), 7);
    let freed = bench.memory.free(other).unwrap();
    assert_eq!((place(other), place(8)), (Place::Freed(freed), Place::Outside));
    assert_eq!(
        place(bad_access as *const () as usize & !7),
        Place::Outside,
        "code is not writable"
    );
}

#[test]
fn each_state_space_has_its_bounds() {
    let declarations = ".shared .u32 first[4]; .shared .u32 second[4]; .const .u32 fixed = 1;";
    let place = |body: &str| bad_access(&Bench::new(declarations, body).fault(&[0])).2.clone();
    let Place::Shared(Some(shared)) =
        place("st.shared.u32 [second], 0; st.shared.u32 [first+16], 0;")
    else {
        panic!()
    };
    assert_eq!((shared.usage, shared.size), (Usage::Variable("first".into()), 16));
    assert!(matches!(
        place("mov.u64 %rd1, fixed; st.u32 [%rd1], 0;"),
        Place::Live(Extent { usage: Usage::Constant(_), .. })
    ));
    assert!(matches!(
        place("cvta.shared.u64 %rd1, first; ld.global.u32 %r1, [%rd1];"),
        Place::Shared(_)
    ));
    assert!(matches!(
        place("cvta.to.shared.u64 %rd1, data; ld.shared.u32 %r1, [%rd1];"),
        Place::Live(_)
    ));
    assert_eq!(place(".local .b8 own3[3]; ld.local.u8 %r1, [own3+3];"), Place::Local);
    assert_eq!(
        place(".local .u32 word; cvta.local.u64 %rd1, word; red.add.u32 [%rd1], 1;"),
        Place::Local
    );
}

#[test]
fn an_access_must_be_aligned_to_its_whole_size() {
    for (body, expected) in [
        ("ld.u32 %r1, [own+2];", 4),
        ("st.v2.u64 [data+8], {0, 0};", 16),
        ("atom.add.u64 %rd1, [data+4], 1;", 8),
        (".local .u64 words[2]; st.local.u16 [words+1], 0;", 2),
    ] {
        let cause = Bench::new("", body).fault(&[0; 64]).cause;
        assert!(
            matches!(cause, Cause::Misaligned { align, .. } if align == expected),
            "{body}: {cause:?}"
        );
    }
}

#[test]
fn a_call_needs_the_address_of_a_function() {
    let fault = Bench::new("", "call data, ();").fault(&[0]);
    assert!(matches!(bad_access(&fault), (AccessKind::Call, _, Place::Live(_))));
}

#[test]
fn only_recursion_is_held_to_the_stack_limit() {
    let functions = ".func large { .local .b8 bytes[100000]; }
        .func down(.reg .b64 n) { .reg .pred p; setp.ne.u64 p, n, 0; sub.u64 n, n, 1; @p call down, (n); }
        .func huge { .local .b8 bytes[600000]; }";
    let bench = Bench::new(functions, "call large; ld.u64 %rd1, [data]; call down, (%rd1);");
    bench.run(&[30]);
    assert_eq!(
        bench.fault(&[2000]).cause,
        Cause::StackOverflow { limit: 1024, can_be_raised: true }
    );
    bench.gpu.settings.lock().unwrap().stack_bytes = 64 << 10;
    bench.run(&[2000]);
    let cause = Bench::new(functions, "call huge;").fault(&[0]).cause;
    assert_eq!(cause, Cause::StackOverflow { limit: 512 << 10, can_be_raised: false });
}

#[test]
fn threads_that_wait_at_different_places_are_a_deadlock() {
    for (body, threads, expected) in [
        ("setp.lt.u32 %p1, tid, 32; @%p1 bar.sync 1; bar.sync 0;", 64, Deadlock::Barrier),
        ("setp.lt.u32 %p1, tid, 5; @%p1 barrier.sync 1; barrier.sync 0;", 32, Deadlock::Barrier),
        ("bar.sync 0, 96;", 64, Deadlock::Barrier),
        ("setp.lt.u32 %p1, tid, 5; @%p1 bar.warp.sync -1; barrier.sync 0;", 32, Deadlock::Warp),
    ] {
        let cause = Bench::new("", body).sized(1, threads).fault(&[0]).cause;
        assert_eq!(cause, Cause::Deadlock(expected), "{body}");
    }
}

#[test]
fn an_instruction_that_is_not_understood_is_named_with_its_line() {
    for (instruction, cause) in [
        (
            "wmma.load.a.sync.f16 %r1, [data];",
            "the instruction `wmma` is not supported in this form",
        ),
        ("add.relu.s32 %r1, %r1, 1;", "`add` is not supported with `.relu`"),
        ("add.s32 %r1, %rd1, 1;", "a register does not have the size of the instruction's type"),
        ("add.s32 %r1, 1;", "`add` takes 3 operands here"),
        (
            "mov.u32 %r1, %clusterid.x;",
            "`%clusterid.x` is not declared, and is no supported special register",
        ),
        ("ld.param.u64 %rd1, [array+8];", "the access is misaligned, or outside its parameter"),
        ("library.malloc %rd1, 8;", "the instruction `library` is not supported in this form"),
        ("bar.sync 16;", "a block has only 16 barriers"),
    ] {
        let module = kernel("", instruction);
        let Cause::Unsupported(error) = Bench::of(&module).fault(&[0]).cause else {
            panic!("{instruction}")
        };
        let line = module.lines().nth(error.line - 1).unwrap().trim();
        assert_eq!((line, &*error.text, &*error.cause), (instruction, instruction, cause));
    }
}

#[test]
fn a_symbol_that_a_kernel_needs_must_be_defined() {
    let module = |body| simrun_ptx::parse(kernel(".extern .func missing;", body)).unwrap();
    assert!(Program::link(vec![module("")]).is_ok());
    assert_eq!(
        Program::link(vec![module("call missing;")]).unwrap_err().cause,
        "nothing defines `missing`"
    );
}

#[test]
fn a_launch_must_suit_its_kernel() {
    let mut bench = Bench::new("", "").sized(1, 1025);
    assert_eq!(
        bench.fault(&[0]).cause.to_string(),
        "a block has 1025 threads, and the kernel allows 1 to 1024"
    );
    (bench.launch.block[0], bench.launch.shared_bytes) = (1, 1 << 20);
    assert!(matches!(bench.fault(&[0]).cause, Cause::BadLaunch(_)));
}

#[test]
fn new_memory_is_poison_wherever_it_is_first_touched() {
    const POISON: u64 = u64::from_ne_bytes([simrun_events::findings::POISON; 8]);
    let body = "ld.u64 %rd1, [own]; ld.u64 %rd2, [%rd1]; st.u64 [%rd1], 1; st.u64 [own], %rd2;";
    let bench = Bench::new("", body).sized(1, 5);
    let large = bench.memory.allocate(0, 1 << 36).unwrap() as u64;
    let addresses = [100_000, 0, 1 << 35, 20_000, 50_000].map(|offset| large + offset);
    assert_eq!(bench.run(&addresses), [POISON; 5]);
    // Filling the gaps between what has been used must leave that alone.
    let view = bench.memory.view(large as usize, 200_000).unwrap();
    // SAFETY: the view has these bytes, and no kernel is running.
    let words = unsafe { std::slice::from_raw_parts(view.as_ptr().cast::<u64>(), 25_000) };
    let written: Vec<_> =
        (0..words.len()).filter(|index| words[*index] != POISON).map(|index| index * 8).collect();
    assert_eq!(written, [0, 20_000, 50_000, 100_000]);
    let body = ".shared .u64 word; ld.shared.u64 %rd1, [word]; st.u64 [own], %rd1; st.shared.u64 [word], 0;";
    assert_eq!(Bench::new("", body).sized(2, 1).run(&[0; 2]), [POISON; 2]);
}
