use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use proptest::prelude::*;
use simrun_plugin_api::ErrorKind::{InvalidArgument, KernelFault, OutOfMemory};
use simrun_plugin_api::*;
use simrun_scenario::config::{Config, DeviceConfig};

use crate::rig::*;

const SIZES: [usize; 3] = [24, 70_000, 3 << 20];

fn request() -> impl Strategy<Value = Allocation> {
    let kind = prop_oneof![Just(MemoryKind::Device), Just(MemoryKind::Host)];
    let size = (0..22u32).prop_flat_map(|bits| 1..=1usize << bits);
    (kind, size, 0..=12u32, any::<usize>()).prop_map(|(kind, size, bits, offset)| Allocation {
        kind,
        size,
        align: 1 << bits,
        offset: offset % (1 << bits),
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, failure_persistence: None, ..Default::default() })]

    #[test]
    fn allocations_are_aligned_poisoned_and_apart(
        isolation in prop::sample::select(&BOTH[..]),
        steps in prop::collection::vec((request(), any::<bool>()), 1..120),
    ) {
        let (rig, mut live) = (Rig::new(isolation), Vec::new());
        let release = |(request, at, byte): (Allocation, DeviceAddr, u8)| {
            assert!(rig.read(at, request.size).unwrap() == vec![byte; request.size]);
            rig.device.free(request.kind, at).unwrap();
        };
        for (byte, (request, free_one)) in (0u8..).zip(steps) {
            let at = rig.device.allocate(request).unwrap();
            prop_assert_eq!(at.0 % request.align, request.offset);
            prop_assert!(rig.read(at, request.size).unwrap() == vec![0xfb; request.size]);
            rig.device.fill(&mut Queue::default(), at, byte, request.size).unwrap();
            live.push((request, at, byte));
            if free_one {
                release(live.swap_remove(request.size % live.len()));
            }
        }
        live.into_iter().for_each(release);
    }
}

#[test]
fn addresses_are_reused_late() {
    let rig = Rig::new(BOTH[0]);
    for size in SIZES {
        let cycle = |_| Some(rig.allocate(size)).inspect(|at| rig.free(*at).unwrap());
        let addresses: Vec<_> = (0..100).filter_map(cycle).collect();
        assert!(addresses.windows(2).all(|pair| pair[0] != pair[1]));
        assert!(addresses[1..].contains(&addresses[0]));
    }
}

#[test]
fn allocations_outnumber_the_systems_mappings_and_keep_a_canary() {
    for rig in BOTH.map(Rig::new) {
        let mut all: Vec<_> = (0..200_000).map(|_| rig.allocate(32)).collect();
        let last = all.pop().unwrap();
        rig.load("serial").run("poke", [last.0 as i64 + 32]);
        assert_fails(rig.free(last), KernelFault, &["past the end of the 32 bytes"]);
        all.into_iter().for_each(|at| rig.free(at).unwrap());
    }
}

#[test]
fn a_batch_spares_only_the_poison_that_is_overwritten_and_leaves_damage_to_be_told() {
    for rig in BOTH.map(Rig::new) {
        for size in SIZES {
            let request = Allocation::new(MemoryKind::Device, size);
            let order =
                |is_overwritten| Order { request, is_overwritten, address: DeviceAddr::NULL };
            let mut orders = [false, true].map(order);
            assert_eq!(rig.device.allocate_many(&mut orders).unwrap(), 2);
            let [poisoned, spared] = orders.map(|order| order.address);
            assert!(rig.read(poisoned, size).unwrap() == vec![0xfb; size]);
            assert!(rig.read(spared, size).unwrap() == vec![0; size]);

            rig.load("serial").run("poke", [spared.0 as i64 - 24]);
            assert_eq!(rig.device.free_many(&[spared, poisoned]).unwrap(), 0);
            assert_fails(rig.free(spared), KernelFault, &["before the start"]);
        }
    }
}

#[test]
fn a_batch_of_copies_ends_before_a_bad_one() {
    for rig in BOTH.map(Rig::new) {
        let (to, from) = (rig.allocate(4), HostAddr::from_ptr(b"abcdefgh".as_ptr()));
        let upload = |from, len| Transfer { route: Route::ToDevice { from, to }, len };
        for bad in [upload(from, 5), upload(HostAddr::NULL, 1), upload(HostAddr(to.0), 1)] {
            let batch = [upload(from, 4), bad, upload(from + 4, 4)];
            assert_eq!(unsafe { rig.device.copy_many(&mut Queue::default(), &batch) }.unwrap(), 1);
            assert_eq!(rig.read(to, 4).unwrap(), b"abcd");
        }
    }
}

#[test]
fn capacity_counts_the_bytes_asked_for() {
    let devices = vec![DeviceConfig::with_memory(1000)];
    let rig = Rig::start(&plugin(Config { devices, ..Config::default() }), 0);
    let ask = |size| rig.device.allocate(Allocation::new(MemoryKind::Device, size));
    let first = ask(600).unwrap();
    assert_fails(ask(401), OutOfMemory, &["asked for 401 bytes, with 600 of 1000 bytes in use"]);
    assert_fails(ask(usize::MAX), OutOfMemory, &[]);
    rig.free(first).unwrap();
    ask(1000).unwrap();
}

#[test]
fn bad_frees_copies_and_fills_are_refused() {
    for [rig, other] in BOTH.map(Rig::several) {
        for size in SIZES {
            let (at, host) = (rig.allocate(size), [0u8; 8]);
            assert_fails(rig.free(at + 8), InvalidArgument, &["8 bytes into a device allocation"]);
            assert_fails(other.free(at), InvalidArgument, &["another device (virtual device 0)"]);
            assert_fails(rig.read(at + 1, size), InvalidArgument, &[&format!("of {size} bytes")]);
            let fill = rig.device.fill(&mut Queue::default(), at, 0, usize::MAX);
            assert_fails(fill, InvalidArgument, &["not all device memory"]);
            for (to, cause) in [(HostAddr::NULL, "null"), (HostAddr(at.0), "device allocation")] {
                let copy = rig.copy(Route::FromDevice { from: at, to }, 8);
                assert_fails(copy, InvalidArgument, &["not host memory", cause]);
            }
            assert_fails(
                rig.write(DeviceAddr::from_ptr(&host), &host),
                InvalidArgument,
                &["is host"],
            );
            rig.free(at).unwrap();
            assert_fails(rig.free(at), InvalidArgument, &["freed device memory"]);
            assert_fails(rig.write(at, &host), InvalidArgument, &["freed device memory"]);
        }
    }
}

#[test]
fn copies_reach_peers_rows_and_pinned_memory() {
    for [rig, peer] in BOTH.map(Rig::several) {
        let (from, packed, to) = (rig.allocate(8), rig.allocate(4), peer.allocate(4));
        rig.write(from, b"abcdefgh").unwrap();
        let rows = |count| {
            let rows = Rows { width: 2, count, from_pitch: 6, to_pitch: 2 };
            unsafe {
                rig.device.copy_rows(
                    &mut Queue::default(),
                    Route::OnDevice { from, to: packed },
                    rows,
                )
            }
        };
        assert_fails(rows(3), InvalidArgument, &[]);
        rows(2).unwrap();
        rig.copy(Route::ToPeer { from: packed, to, peer: 1 }, 4).unwrap();
        assert_eq!(peer.read(to, 4).unwrap(), b"abgh");

        let host = HostAddr::from_ptr(b"pinned".as_ptr());
        let pinned = rig.device.pin(host, 6).unwrap();
        assert_eq!(rig.read(pinned, 6).unwrap(), b"pinned");
        rig.device.unpin(host).unwrap();
        assert_fails(rig.device.unpin(host), InvalidArgument, &["no pinned memory"]);
    }
}

#[test]
fn shared_memory_has_one_address_on_every_device() {
    for [first, second] in BOTH.map(Rig::several) {
        let word = first.shared([77]);
        assert_eq!(second.load("serial").run("peek", [word as i64]), [77]);
        second.device.free(MemoryKind::Shared, DeviceAddr::from_ptr(word)).unwrap();
    }
}

#[test]
fn a_large_block_is_poisoned_or_closed_for_each_kernel_even_one_that_is_running() {
    for (is_running, is_freed) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = Rig::new(BOTH[0]);
        let (code, words, earlier) =
            (rig.load("serial"), rig.shared([0, 0]), rig.allocate(5 << 20));
        code.run("poke", [earlier.0 as i64]);
        let [answer, address] = unsafe { &*words.cast::<[AtomicUsize; 2]>() };
        let change_heap = || {
            let at = if is_freed {
                rig.free(earlier).map(|()| earlier).unwrap()
            } else {
                rig.allocate(5 << 20)
            };
            address.store(at.0 + (3 << 20), SeqCst);
        };
        let outcome = std::thread::scope(|scope| {
            if is_running {
                scope.spawn(|| (eventually(|| answer.load(SeqCst) == 1), change_heap()));
            } else {
                change_heap();
            }
            code.launch("peek_later", &[words as u64], LaunchSize::default())
        });
        match is_freed {
            true => assert_fails(outcome, KernelFault, &["freed device memory"]),
            false => assert_eq!(outcome.map(|()| answer.load(SeqCst)).unwrap(), 0xfb),
        }
    }
}
