//! The memory pool over a driver that only keeps accounts.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use proptest::prelude::*;
use simrun_gpu::{ALLOCATOR_ALIGN, Allocator, MemoryPool, Settings};
use simrun_plugin_api::{Allocation, DeviceAddr, Error, ErrorKind, MemoryKind, Result};

const MIB: usize = 1 << 20;
const CAPACITY: usize = 64 * MIB;
const CACHE: usize = 8 * MIB;

#[derive(Default)]
struct Driver {
    blocks: RefCell<BTreeMap<DeviceAddr, usize>>,
    allocations: Cell<usize>,
}

impl Driver {
    fn used(&self) -> usize {
        self.blocks.borrow().values().sum()
    }

    fn holds(&self, at: DeviceAddr, len: usize) -> bool {
        let blocks = self.blocks.borrow();
        blocks.range(..=at).next_back().is_some_and(|(&base, &size)| at + len <= base + size)
    }
}

impl Allocator for &Driver {
    fn allocate(&self, size: usize) -> Result<DeviceAddr> {
        if size > CAPACITY - self.used() {
            return Err(Error::new(ErrorKind::OutOfMemory, "full"));
        }
        self.allocations.update(|count| count + 1);
        let at = DeviceAddr(self.allocations.get() * (CAPACITY + ALLOCATOR_ALIGN));
        self.blocks.borrow_mut().insert(at, size);
        Ok(at)
    }

    fn free(&self, address: DeviceAddr) -> Result<()> {
        self.blocks.borrow_mut().remove(&address).expect("the block is live");
        Ok(())
    }
}

fn bytes(size: usize) -> Allocation {
    Allocation::new(MemoryKind::Device, size)
}

fn request() -> impl Strategy<Value = Allocation> {
    (prop_oneof![1..600usize, 1..3 * MIB, 1..20 * MIB], 0..=12u32, any::<usize>()).prop_map(
        |(size, bits, offset)| Allocation {
            align: 1 << bits,
            offset: offset % (1 << bits),
            ..bytes(size)
        },
    )
}

proptest! {
    #[test]
    fn allocations_are_aligned_backed_and_disjoint(
        steps in prop::collection::vec((request(), any::<Option<usize>>()), 1..60),
    ) {
        let driver = Driver::default();
        let pool = MemoryPool::new(&driver, CACHE);
        let mut live: Vec<(DeviceAddr, usize)> = Vec::new();
        for (request, victim) in steps {
            if let Ok(at) = pool.allocate(request) {
                prop_assert_eq!(at.0 % request.align, request.offset);
                prop_assert!(live.iter().all(|&(other, len)| other + len <= at || at + request.size <= other));
                live.push((at, request.size));
            }
            if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                pool.free(live.swap_remove(victim % live.len()).0).unwrap();
            }
            prop_assert!(live.iter().all(|&(at, len)| driver.holds(at, len)));
        }
        live.iter().for_each(|&(at, _)| pool.free(at).unwrap());
        prop_assert!(driver.used() <= CACHE);
        prop_assert!(pool.allocate(bytes(CAPACITY)).is_ok());
        drop(pool);
        prop_assert_eq!(driver.used(), 0);
    }
}

#[test]
fn small_requests_share_a_chunk_and_large_blocks_are_reused() {
    let driver = Driver::default();
    let pool = MemoryPool::new(&driver, CACHE);
    for _ in 0..1000 {
        pool.allocate(bytes(40)).unwrap();
        pool.free(pool.allocate(bytes(5 * MIB)).unwrap()).unwrap();
    }
    assert_eq!(driver.allocations.get(), 2);
}

#[test]
fn what_exceeds_the_threshold_goes_straight_back_to_the_driver() {
    for (pool_threshold, size, kept) in [
        (None, 32 * MIB, 32 * MIB),
        (None, 32 * MIB + 1, 0),
        (Some(40 * MIB), 40 * MIB, 40 * MIB),
        (Some(8192), 8192, 2 * MIB),
        (Some(8192), 8193, 0),
        (Some(0), 1, 0),
    ] {
        let driver = Driver::default();
        let pool =
            MemoryPool::for_device(&driver, &Settings { pool_threshold, ..Default::default() });
        let at = pool.allocate(bytes(size)).unwrap();
        assert_eq!(driver.used(), if kept == 0 { size } else { kept });
        pool.free(at).unwrap();
        assert_eq!(driver.used(), kept, "{size} bytes under {pool_threshold:?}");
    }
}

#[test]
fn bad_requests_are_errors() {
    let driver = Driver::default();
    let pool = MemoryPool::new(&driver, CACHE);
    let at = pool.allocate(bytes(100)).unwrap();
    let free = |at| pool.free(at).map_err(|error| error.kind);
    let invalid = Err(ErrorKind::InvalidArgument);
    assert_eq!(
        [free(at + 1), free(DeviceAddr(8)), free(at), free(at)],
        [invalid, invalid, Ok(()), invalid]
    );
    for size in [CAPACITY + 1, isize::MAX as usize, usize::MAX] {
        assert_eq!(pool.allocate(bytes(size)).unwrap_err().kind, ErrorKind::OutOfMemory);
    }
}
