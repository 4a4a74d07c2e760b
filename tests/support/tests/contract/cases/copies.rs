//! Copies and fills, and their order on a queue.

use simrun_plugin_api::*;

use crate::backend::Optional;
use crate::subject::*;

cases! {
    a_copy_moves_exactly_its_bytes,
    constants_can_be_copied,
    the_last_copy_to_a_place_wins_whatever_the_sizes,
    a_long_queue_keeps_its_order,
    a_fill_sets_exactly_its_bytes_in_its_turn,
    rows_are_copied_and_the_gaps_left_alone,
    a_peer_copy_arrives_in_its_turn,
}

/// Sizes on both sides of those at which a plugin might change its method.
const SIZES: [usize; 7] = [1, 7, 4097, 65_537, 1 << 20, (1 << 20) + 1, 9_000_001];

fn a_copy_moves_exactly_its_bytes(subject: &Subject) {
    let device = subject.start(0);
    for len in SIZES {
        let [first, second] = [1, 2].map(|byte| device.buffer(&vec![byte; len + 8]));
        let (source, mut back) = (pattern(len + 1, 0), vec![3; len + 8]);
        device.finished(|queue| {
            device.upload(queue, &source[1..], first + 3);
            device.queue_copy(queue, Route::OnDevice { from: first + 2, to: second + 4 }, len + 2);
            device.download(queue, second + 3, &mut back[1..len + 5]);
        });
        assert!(back == [&[3, 2, 1], &source[1..], &[1, 2, 3, 3, 3]].concat(), "{len} bytes");
    }
}

fn constants_can_be_copied(subject: &Subject) {
    static CONSTANT: [u8; 3 << 20] = [5; 3 << 20];
    let device = subject.start(0);
    assert!(device.read(device.buffer(&CONSTANT), CONSTANT.len()) == CONSTANT);
}

fn the_last_copy_to_a_place_wins_whatever_the_sizes(subject: &Subject) {
    let device = subject.start(0);
    let (small, large) = (100, 5 << 20);
    let sources = [pattern(large, 1), pattern(large, 2)];
    let buffers = sources.each_ref().map(|bytes| device.buffer(bytes));
    for lens in [[small, large], [large, small], [small, small], [large, large]] {
        let (target, mut back) = (device.buffer(&vec![0; large]), vec![0; large]);
        let mut expected = vec![0; large];
        device.finished(|queue| {
            for (index, len) in lens.into_iter().enumerate() {
                device.upload(queue, &sources[index][..len], target);
            }
            for (index, len) in lens.into_iter().enumerate() {
                device.download(queue, buffers[index], &mut back[..len]);
                expected[..len].copy_from_slice(&sources[index][..len]);
            }
        });
        assert!(back == expected && device.read(target, large) == expected, "{lens:?}");
    }
}

fn a_long_queue_keeps_its_order(subject: &Subject) {
    let device = subject.start(0);
    let (source, mut back) = (pattern(300 * 20_000, 0), vec![0; 300 * 20_000]);
    let relay = device.buffer(&[0; 20_000]);
    device.finished(|queue| {
        for (from, to) in source.chunks(20_000).zip(back.chunks_mut(20_000)) {
            device.upload(queue, from, relay);
            device.download(queue, relay, to);
        }
    });
    assert!(back == source);
}

fn a_fill_sets_exactly_its_bytes_in_its_turn(subject: &Subject) {
    let device = subject.start(0);
    for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
        let buffer = device.allocate(Allocation::new(kind, 5000)).unwrap();
        for (offset, len) in (0..5).flat_map(|at| [1, 2, 3, 4, 5, 8, 4099].map(|len| (at, len))) {
            let (mut expected, mut back) = (pattern(5000, 0), vec![0; 5000]);
            let filled = device.finished(|queue| {
                device.upload(queue, &expected, buffer);
                let filled = device.fill(queue, buffer + offset, 0xfe, len);
                device.download(queue, buffer, &mut back);
                subject.optional(Optional::Fill, filled)
            });
            filled.inspect(|()| expected[offset..][..len].fill(0xfe));
            assert!(back == expected, "{kind:?}: {len} bytes at {offset}");
        }
    }
}

fn rows_are_copied_and_the_gaps_left_alone(subject: &Subject) {
    let device = subject.start(0);
    let (source, mut back) = (pattern(100, 0), vec![0xcc; 100]);
    let [first, second] = [0xaa, 0xbb].map(|byte| device.buffer(&[byte; 100]));
    let (from, to) = (HostAddr::from_ptr(source.as_ptr()), HostAddr::from_ptr(back.as_mut_ptr()));
    let steps = [
        (Optional::RowsWithHost, Route::ToDevice { from, to: first + 1 }, 7, 5),
        (Optional::RowsOnDevice, Route::OnDevice { from: first + 1, to: second }, 5, 3),
        (Optional::RowsWithHost, Route::FromDevice { from: second, to }, 3, 10),
    ];
    device.finished(|queue| {
        for (operation, route, from_pitch, to_pitch) in steps {
            let rows = Rows { width: 3, count: 10, from_pitch, to_pitch };
            // SAFETY: both host buffers hold all rows, and outlive the sync.
            let copied = unsafe { device.copy_rows(queue, route, rows) };
            if subject.optional(operation, copied).is_none() {
                for row in 0..10 {
                    device.queue_copy(queue, route.advanced(row * from_pitch, row * to_pitch), 3);
                }
            }
        }
    });
    let mut expected = vec![0xcc; 100];
    for row in 0..10 {
        expected[row * 10..][..3].copy_from_slice(&source[row * 7..][..3]);
    }
    assert_eq!(back, expected);
}

fn a_peer_copy_arrives_in_its_turn(subject: &Subject) {
    let (here, there) = (subject.start(0), subject.start(1));
    for len in [1, 5 << 20] {
        let (from, to) = (here.buffer(&vec![1; len]), there.buffer(&vec![2; len + 2]));
        let bytes = pattern(len, 9);
        let copied = here.finished(|queue| {
            here.upload(queue, &bytes, from);
            // SAFETY: no end is on the host.
            let copied =
                unsafe { here.copy(queue, Route::ToPeer { from, to: to + 1, peer: 1 }, len) };
            here.upload(queue, &[0], from);
            subject.optional(Optional::Peers, copied)
        });
        let middle = copied.map_or(vec![2; len], |()| bytes);
        assert!(there.read(to, len + 2) == [&[2], &middle[..], &[2]].concat());
    }
}
