//! Kernels that wait for ever. A deadlock is called only while all other threads of the process are
//! blocked, so this is one test in a program of its own.

#[allow(dead_code)]
#[path = "engine/bench.rs"]
mod bench;

use std::time::Duration;

use bench::Bench;
use simrun_gpu_engine::{Cause, Deadlock};

fn main() {
    let deadlock = |body: &str, blocks, threads| {
        let bench = Bench::new("", body).sized(blocks, threads);
        bench.gpu.settings.lock().unwrap().multiprocessors = 2;
        let fault = bench.fault(&[0]);
        let Cause::Deadlock(Deadlock::Loop { resident, unstarted }) = fault.cause else {
            panic!("{fault:?}")
        };
        (resident, unstarted, fault.stack[0].line)
    };
    let wait_for_all = |load: &str| {
        format!(
            "red.add.u32 [data], 1; mul.lo.u32 %r2, %nctaid.x, %ntid.x;\n.loc 1 5 0
             wait: {load}.u32 %r1, [data]; setp.lt.u32 %p1, %r1, %r2; @%p1 bra wait;\n.loc 1 6 0\n ret;"
        )
    };
    assert_eq!(deadlock(&wait_for_all("ld.acquire.gpu"), 65, 64), (64, 1, 5));
    assert_eq!(deadlock(&wait_for_all("ld"), 100, 1024), (4, 96, 5));
    let lock = ".loc 1 7 0\n take: mov.u32 %r2, %clock; atom.cas.b32 %r1, [data], 0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra take;";
    assert_eq!(deadlock(lock, 2, 40), (2, 0, 7));

    // A wait with a time limit ends by itself.
    let patient = "wait: ld.acquire.gpu.u64 %rd1, [data]; mov.u64 %rd2, %globaltimer; setp.eq.u64 %p1, %rd3, 0;
        @%p1 add.u64 %rd3, %rd2, 2500000000; setp.lt.u64 %p1, %rd2, %rd3; @%p1 bra wait;";
    Bench::new("", &format!("mov.u64 %rd3, 0; {patient}")).run(&[0]);

    // So does one for a host that is only asleep.
    let bench = Bench::new(
        "",
        "ld.u64 %rd1, [data]; wait: ld.volatile.u8 %r1, [%rd1]; setp.ne.u32 %p1, %r1, 1; @%p1 bra wait;",
    );
    let flag = bench.memory.allocate(0, 1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(2500));
            // SAFETY: the view has the byte.
            unsafe { bench.memory.view(flag, 1).unwrap().as_ptr().write_volatile(1) };
        });
        bench.run(&[flag as u64]);
    });
}
