use simrun_gpu_driver::GpuModel;
use simrun_plugin_api::*;

use crate::rig::*;

#[test]
fn copies_of_every_size_keep_their_order() {
    let rig = Rig::new();
    for len in [1, 100, 64 << 10, (64 << 10) + 1, 3 << 20] {
        let (first, second, data, mut back) =
            (rig.alloc(len), rig.alloc(len), pattern(len), vec![0; len]);
        rig.queue(|queue| unsafe {
            rig.copy(queue, up(&data, first), len)?;
            rig.copy(queue, Route::OnDevice { from: first, to: second }, len)?;
            rig.copy(queue, down(second, &mut back), len)?;
            rig.fill(queue, second, 0, len)
        })
        .unwrap();
        assert!(back == data, "{len} bytes");
    }
}

#[test]
fn more_small_copies_than_the_staging_buffer_holds() {
    let rig = Rig::new();
    let (piece, len) = (5000, 300 * 5000);
    let (at, data, mut back) = (rig.alloc(len), pattern(len), vec![0; len]);
    let routes = [up(&data, at), down(at, &mut back)].into_iter();
    let mut pieces =
        routes.flat_map(|route| (0..len).step_by(piece).map(move |n| route.advanced(n, n)));
    rig.queue(|queue| pieces.try_for_each(|route| unsafe { rig.copy(queue, route, piece) }))
        .unwrap();
    assert!(back == data);
}

#[test]
fn a_large_copy_overwrites_an_earlier_small_one() {
    let rig = Rig::new();
    let (at, mut back) = (rig.alloc(1 << 20), vec![0; 1 << 20]);
    rig.queue(|queue| unsafe {
        rig.fill(queue, at, 1, 1 << 20)?;
        rig.fill(queue, at + 100, 2, 1)?;
        rig.copy(queue, down(at + 100, &mut back), 1)?;
        rig.copy(queue, down(at, &mut back), 1 << 20)
    })
    .unwrap();
    assert_eq!(back[0], 1);
}

#[test]
fn a_fill_changes_exactly_its_bytes_at_any_alignment() {
    let rig = Rig::new();
    let at = rig.alloc(32);
    for (start, len) in (0..5).flat_map(|start| (1..14).map(move |len| (start, len))) {
        rig.queue(|queue| rig.fill(queue, at, 0, 32).and(rig.fill(queue, at + start, 0xC3, len)))
            .unwrap();
        let mut expected = [0; 32];
        expected[start..start + len].fill(0xC3);
        assert_eq!(rig.peek(at, 32), expected);
    }
}

#[test]
fn rows_are_copied_to_and_from_the_host() {
    let rig = Rig::new();
    let (at, mut back) = (rig.alloc(100), *b"........");
    let there = Rows { width: 2, count: 3, from_pitch: 3, to_pitch: 10 };
    rig.queue(|queue| unsafe {
        rig.copy_rows(queue, up(b"ab-cd-ef", at), there)?;
        rig.copy_rows(queue, down(at, &mut back), Rows { from_pitch: 10, to_pitch: 3, ..there })
    })
    .unwrap();
    assert_eq!((&back, rig.peek(at + 10, 2)), (b"ab.cd.ef", b"cd".into()));

    let within = Route::OnDevice { from: at, to: at + 50 };
    for (route, rows) in [(within, there), (up(&back, at), Rows { to_pitch: 1 << 31, ..there })] {
        assert_eq!(
            rig.queue(|queue| unsafe { rig.copy_rows(queue, route, rows) }),
            Err(Error::unsupported())
        );
    }
}

#[test]
fn each_kind_of_memory_comes_from_its_own_allocator_once() {
    let rig = Rig::new();
    let kinds = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];
    let calls = rig.calls(|| {
        for kind in kinds.repeat(3) {
            let at = rig.allocate(Allocation { kind, size: 100, align: 4096, offset: 8 }).unwrap();
            assert_eq!(at.0 % 4096, 8);
            let other = kinds[(kind as usize + 1) % 3];
            assert_eq!(rig.free(other, at).unwrap_err().kind, ErrorKind::InvalidArgument);
            rig.free(kind, at).unwrap();
        }
    });
    assert_eq!(calls, ["cuMemAlloc", "cuMemHostAlloc", "cuMemAllocManaged"]);
}

#[test]
fn cached_memory_is_given_back_before_running_out() {
    let rig = Rig::with(&[GpuModel { memory: 64 << 20, ..Default::default() }]);
    rig.free(MemoryKind::Device, rig.alloc(4 << 20)).unwrap();
    assert_eq!(rig.driver.state().used_memory(0), 4 << 20);
    rig.alloc(63 << 20);
    let error = rig.allocate(Allocation::new(MemoryKind::Device, 2 << 20)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::OutOfMemory);
    assert!(error.message.starts_with("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"));
}

#[test]
fn copies_reach_peers_with_and_without_a_direct_path() {
    let rig = Rig::with(&[90, 90, 80].map(|sm| GpuModel { sm, ..Default::default() }));
    let from = rig.alloc(4);
    for (peer, connections) in [(1, 1), (2, 0)] {
        let device = rig.plugin.start(peer, Requirements::empty()).unwrap();
        let to = device.allocate(Allocation::new(MemoryKind::Device, 4)).unwrap();
        let copy = |queue: &mut Queue| unsafe {
            rig.copy(queue, up(b"peer", from), 4)?;
            rig.copy(queue, Route::ToPeer { from, to, peer }, 4)
        };
        let calls = rig.calls(|| rig.queue(copy).and(rig.queue(copy)).unwrap());
        assert_eq!(rig.peek(to, 4), b"peer");
        assert_eq!(
            calls.iter().filter(|&&call| call == "cuCtxEnablePeerAccess").count(),
            connections
        );
    }
}

#[test]
fn memory_stays_pinned_until_every_device_has_let_go() {
    let rig = Rig::with(&[Default::default(); 2]);
    let other = rig.plugin.start(1, Requirements::empty()).unwrap();
    let data = pattern(1000);
    let at = HostAddr::from_ptr(data.as_ptr());
    let address = rig.pin(at, 500).unwrap();
    assert_eq!(other.pin(at, 500), Ok(address));
    assert_eq!(rig.pin(at + 400, 200).unwrap_err().kind, ErrorKind::InvalidArgument);
    assert!(rig.calls(|| rig.unpin(at).unwrap()).is_empty());
    assert_eq!(rig.unpin(at).unwrap_err().kind, ErrorKind::InvalidArgument);
    assert!(rig.calls(|| drop(other)).contains(&"cuMemHostUnregister"));
}

#[test]
fn a_pin_inside_another_keeps_the_memory_locked() {
    let (rig, data) = (Rig::new(), pattern(1000));
    let at = HostAddr::from_ptr(data.as_ptr());
    let address = rig.pin(at, 1000).unwrap();
    assert_eq!(rig.pin(at + 16, 16), Ok(address + 16));
    assert!(rig.calls(|| rig.unpin(at).unwrap()).is_empty());
    assert_eq!(rig.calls(|| rig.unpin(at + 16).unwrap()), ["cuMemHostUnregister"]);
}

#[test]
fn copies_are_split_at_the_edges_of_pinned_memory() {
    let rig = Rig::new();
    let len = 1 << 20;
    let (at, data, mut back) = (rig.alloc(len), pattern(len), vec![0; len]);
    for start in [data.as_ptr(), back.as_ptr()].map(HostAddr::from_ptr) {
        rig.pin(start + 1000, 1000).and(rig.pin(start + 5000, 1000)).unwrap();
    }
    let routes = [up(&data, at), down(at, &mut back)];
    rig.queue(|queue| routes.iter().try_for_each(|&route| unsafe { rig.copy(queue, route, len) }))
        .unwrap();
    assert!(back == data);
}

#[test]
fn constants_can_be_pinned() {
    static TABLE: [u8; 5000] = [7; 5000];
    let (rig, at) = (Rig::new(), HostAddr::from_ptr(TABLE.as_ptr()));
    let calls = rig.calls(|| assert_eq!(rig.pin(at, TABLE.len()), Ok(DeviceAddr(at.0))));
    assert_eq!(calls[..2], ["cuMemHostRegister"; 2]);
}

#[test]
fn buffers_that_share_a_page_can_be_pinned_and_keep_each_other_locked() {
    let (rig, data) = (Rig::new(), pattern(5 * 4096));
    rig.driver.state().probe.locks_whole_pages = true;
    let page = data.as_ptr().align_offset(4096);
    let at = |offset| HostAddr::from_ptr(data.as_ptr()) + (page + offset);
    // The last has a neighbour at each end, and a page of its own between them.
    let buffers = [(0, 100), (100, 100), (9000, 100), (200, 8800)];
    for (offset, len) in buffers {
        assert_eq!(rig.pin(at(offset), len), Ok(DeviceAddr(at(offset).0)));
    }
    let to = rig.alloc(8800);
    rig.queue(|queue| unsafe { rig.copy(queue, up(&data[page + 200..], to), 8800) }).unwrap();
    assert!(rig.peek(to, 8800) == data[page + 200..][..8800]);
    let unlocked = buffers.map(|(offset, _)| rig.calls(|| rig.unpin(at(offset)).unwrap()).len());
    assert_eq!(unlocked, [0, 0, 0, 3]);
}
