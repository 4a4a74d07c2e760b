//! Random allocations and frees against a list of what is live.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use simrun_plugin_api::*;

use crate::{CAPACITY, isolation, plugin};

#[derive(Clone, Debug)]
enum Step {
    /// So many alike, since slots are reused only after many frees.
    Allocate(Allocation, usize),
    Free(Index, usize),
}

fn step() -> impl Strategy<Value = Step> {
    // Size classes change at powers of two.
    let near_power = |(bits, by): (u32, usize)| 2usize.pow(bits) + by - 20;
    let size = prop_oneof![1..300usize, (5..23u32, 0..40usize).prop_map(near_power)];
    let request = (size, 0..=12, any::<usize>()).prop_map(|(size, bits, offset)| Allocation {
        kind: MemoryKind::Device,
        size,
        align: 1usize << bits,
        offset: offset % (1usize << bits),
    });
    let repeats = || prop_oneof![4 => Just(1), 1 => 1..100usize];
    prop_oneof![
        (request, repeats()).prop_map(|(request, count)| Step::Allocate(request, count)),
        (any::<Index>(), repeats()).prop_map(|(first, count)| Step::Free(first, count)),
    ]
}

#[derive(Clone, Copy)]
struct Block {
    at: DeviceAddr,
    size: usize,
    byte: u8,
}

fn read(device: &dyn Device, from: DeviceAddr, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let route = Route::FromDevice { from, to: HostAddr::from_ptr(bytes.as_mut_ptr()) };
    // SAFETY: the virtual device has finished a copy when the call returns.
    unsafe { device.copy(&mut Queue::default(), route, len) }.map(|()| bytes)
}

fn free(device: &dyn Device, Block { at, size, byte }: Block) {
    assert!(read(device, at, size).unwrap() == vec![byte; size], "the block at {at} has changed");
    assert!(read(device, at + (size - 1), 2).is_err(), "a copy may leave the block at {at}");
    device.free(MemoryKind::Device, at).unwrap();
    assert!(read(device, at, 1).is_err() && device.free(MemoryKind::Device, at).is_err());
}

proptest! {
    #![proptest_config(simrun_test_support::model::config(40))]

    #[test]
    fn blocks_are_aligned_apart_and_granted_while_they_fit(
        isolation in isolation(),
        steps in vec(step(), 1..60),
    ) {
        let device = &*plugin(isolation, 1).start(0, Requirements::empty()).unwrap();
        let (mut live, mut byte) = (Vec::<Block>::new(), 0u8);
        for step in steps {
            match step {
                Step::Allocate(request @ Allocation { size, .. }, count) => for _ in 0..count {
                    let in_use: usize = live.iter().map(|block| block.size).sum();
                    let granted = device.allocate(request).map_err(|error| error.kind);
                    let expected = (in_use + size > CAPACITY).then_some(ErrorKind::OutOfMemory);
                    prop_assert_eq!(granted.err(), expected);
                    let Ok(at) = granted else { break };
                    prop_assert_eq!(at.0 % request.align, request.offset);
                    prop_assert!(live.iter().all(|it| it.at + it.size <= at || at + size <= it.at));
                    byte = byte.wrapping_add(1);
                    device.fill(&mut Queue::default(), at, byte, size).unwrap();
                    live.push(Block { at, size, byte });
                },
                Step::Free(first, count) => {
                    let first = first.index(live.len().max(1));
                    live.drain(first..live.len().min(first + count)).for_each(|it| free(device, it));
                }
            }
        }
        live.into_iter().for_each(|block| free(device, block));
        prop_assert!(device.allocate(Allocation::new(MemoryKind::Device, CAPACITY)).is_ok());
    }
}
