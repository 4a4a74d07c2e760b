//! The objects that the checker knows: device allocations, objects on the host's heap, and
//! `declare target` variables.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;

use simrun_events::findings::Variable;
use simrun_sys::{PAGE, lock};

use crate::device::SharedMemory;
use crate::mapping::Mapping;
use crate::platform::Platform;
use crate::shadow::{AddressSpace, SpaceId};
use crate::state::HOST_NEWER;

/// How many freed allocations are remembered by name.
const REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Allocation {
    pub bytes: Range<usize>,
    /// The address at which the program's process can read it.
    pub view: usize,
    /// The mapping that it was made for.
    pub variable: Option<Variable>,
}

/// The memory of all devices.
pub struct DeviceMemory {
    /// The shadow memory, once any device has memory.
    pub shared: Option<SharedMemory>,
    spaces: BTreeMap<u32, SpaceId>,
    live: BTreeMap<(u32, usize), Allocation>,
    freed: VecDeque<Allocation>,
}

impl DeviceMemory {
    pub const fn new() -> Self {
        Self {
            shared: None,
            spaces: BTreeMap::new(),
            live: BTreeMap::new(),
            freed: VecDeque::new(),
        }
    }

    /// The address space of a device, once it has any memory.
    pub fn space(&self, device: u32) -> Option<AddressSpace> {
        Some(self.shared.as_ref()?.space(*self.spaces.get(&device)?))
    }

    /// The address space of a device that has memory at `address`, which the program reads at `view`.
    pub fn learn_space(
        &mut self,
        device: u32,
        (address, view): (usize, usize),
        create: impl FnOnce() -> SharedMemory,
    ) -> AddressSpace {
        // Only a device that runs inside the program needs no second view of its memory.
        let id = if address == view { SpaceId::PROGRAM } else { SpaceId::of_device(device) };
        self.shared.get_or_insert_with(create).space(*self.spaces.entry(device).or_insert(id))
    }

    pub fn add(&mut self, device: u32, bytes: Range<usize>, view: usize) {
        self.live.insert((device, bytes.start), Allocation { bytes, view, variable: None });
    }

    /// Names the allocation that starts at an address, if there is one.
    pub fn name(&mut self, device: u32, address: usize, variable: &Variable) {
        self.live.entry((device, address)).and_modify(|it| it.variable = Some(variable.clone()));
    }

    /// Removes an allocation, and returns where it was.
    pub fn remove(&mut self, device: u32, address: usize) -> Option<(AddressSpace, Range<usize>)> {
        let allocation = self.live.remove(&(device, address))?;
        let bytes = allocation.bytes.clone();
        if self.freed.len() == REMEMBERED {
            self.freed.pop_front();
        }
        self.freed.push_back(allocation);
        Some((self.space(device)?, bytes))
    }

    /// The live allocation that holds an address.
    pub fn containing(&self, device: u32, address: usize) -> Option<&Allocation> {
        let (_, before) = self.live.range((device, 0)..=(device, address)).next_back()?;
        before.bytes.contains(&address).then_some(before)
    }

    /// The live allocation that an address lies in, or else nearest to.
    pub fn nearest(&self, device: u32, address: usize) -> Option<&Allocation> {
        let before = self.live.range((device, 0)..=(device, address)).next_back();
        let after = self.live.range((device, address)..(device, usize::MAX)).next();
        let distance = |it: &&Allocation| {
            it.bytes.start.saturating_sub(address).max(address.saturating_sub(it.bytes.end))
        };
        before.into_iter().chain(after).map(|(_, it)| it).min_by_key(distance)
    }

    /// The last freed allocation that held an address.
    pub fn freed(&self, address: usize) -> Option<&Allocation> {
        self.freed.iter().rfind(|allocation| allocation.bytes.contains(&address))
    }
}

/// glibc gives each thread's arena regions of this size, so threads seldom share a shard.
const REGION: usize = 64 << 20;
const SHARDS: usize = 64;

/// The length of each object by its start.
type Shard = Mutex<BTreeMap<usize, usize>>;

/// The objects on the host's heap. The last shard has those that span regions.
pub struct HostHeap([Shard; SHARDS + 1]);

impl HostHeap {
    pub const fn new() -> Self {
        Self([const { Mutex::new(BTreeMap::new()) }; _])
    }

    fn shards(&self, address: usize) -> [&Shard; 2] {
        [&self.0[address / REGION % SHARDS], &self.0[SHARDS]]
    }

    /// Whether no thread is in the middle of a change. It never waits.
    pub fn is_at_rest(&self) -> bool {
        self.0.iter().all(|shard| shard.try_lock().is_ok())
    }

    pub fn add(&self, start: usize, len: usize) {
        let spans_regions = start / REGION != (start + len) / REGION;
        lock(self.shards(start)[usize::from(spans_regions)]).insert(start, len);
    }

    pub fn remove(&self, start: usize) -> Option<Range<usize>> {
        let len = self.shards(start).into_iter().find_map(|shard| lock(shard).remove(&start))?;
        Some(start..start + len)
    }

    pub fn containing(&self, address: usize) -> Option<Range<usize>> {
        self.shards(address).into_iter().find_map(|shard| {
            let (&start, &len) = lock(shard).range(..=address).next_back()?;
            (address - start < len).then_some(start..start + len)
        })
    }
}

/// A variable's initial value: the offset and the bytes of each of its pages that is not all zeros.
type InitialValue = BTreeMap<usize, Vec<u8>>;

/// The length and initial value of each `declare target` variable, by its address. The host may change
/// one before any device has started, when it has no states yet in which to note that.
pub struct Globals(Mutex<BTreeMap<usize, (usize, InitialValue)>>);

fn for_each_page(
    platform: &impl Platform,
    bytes: &Range<usize>,
    mut visit: impl FnMut(usize, &[u8]),
) {
    let mut buffer = [0; PAGE];
    for offset in (0..bytes.len()).step_by(PAGE) {
        let buffer = &mut buffer[..PAGE.min(bytes.len() - offset)];
        platform.try_read(bytes.start + offset, buffer).inspect(|page| visit(offset, page));
    }
}

impl Globals {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Whether no thread is in the middle of a change. It never waits.
    pub fn is_at_rest(&self) -> bool {
        self.0.try_lock().is_ok()
    }

    /// Takes a variable's present value as its initial one.
    pub fn declare(&self, platform: &impl Platform, host: usize, len: usize) {
        let mut initial = InitialValue::new();
        for_each_page(platform, &(host..host + len), |offset, bytes| {
            if bytes.iter().any(|byte| *byte != 0) {
                initial.insert(offset, bytes.to_vec());
            }
        });
        lock(&self.0).insert(host, (len, initial));
    }

    pub fn redeclare_all(&self, platform: &impl Platform) {
        let all: Vec<_> = lock(&self.0).iter().map(|(host, (len, _))| (*host, *len)).collect();
        all.into_iter().for_each(|(host, len)| self.declare(platform, host, len));
    }

    pub fn is_declared(&self, host: usize) -> bool {
        lock(&self.0).contains_key(&host)
    }

    /// Marks the bytes that the host has changed, in words that still have their initial value on the
    /// device. A word that differs there, such as a relocated pointer, cannot be compared.
    pub fn mark_changes(&self, platform: &impl Platform, mapping: &Mapping) {
        const WORD: usize = 8;
        let declared = lock(&self.0);
        let Some((_, initial)) = declared.get(&mapping.host.start) else { return };
        for_each_page(platform, &mapping.host, |offset, now| {
            let first = initial.get(&offset).map_or(&[0; PAGE][..now.len()], Vec::as_slice);
            let start = mapping.host.start + offset;
            let device =
                mapping.device_bytes(platform, &(start..start + now.len())).unwrap_or_default();
            for at in (0..now.len().min(first.len())).filter(|at| now[*at] != first[*at]) {
                let word = at / WORD * WORD..(at / WORD * WORD + WORD).min(now.len());
                if device.get(word.clone()) == first.get(word) {
                    mapping.change(&(start + at..start + at + 1), 0, HOST_NEWER);
                }
            }
        });
    }
}
