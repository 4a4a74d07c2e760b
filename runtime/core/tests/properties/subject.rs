//! A runtime whose program has the model's memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use simrun_core::{ItemKind, MapFlags, MapItem};
use simrun_plugin_api::{Capabilities, DeviceAddr, HostAddr};
use simrun_test_support::fake::*;
use simrun_test_support::model::{Item, Model, Value, WORDS};

pub struct Subject {
    pub rig: Rig,
    pub host: [AtomicU64; WORDS],
}

impl Subject {
    pub fn new(has_events: bool, has_batches: bool, queues_kernels: bool) -> Arc<Self> {
        let mut machine = Machine { has_events, has_batches, ..machine(1) };
        machine.capabilities.set(Capabilities::QUEUED_KERNELS, queues_kernels);
        let rig = Rig::new(machine, MANDATORY).with_main();
        rig.target(0, &[]).unwrap();
        Arc::new(Self { rig, host: words(std::array::from_fn(|word| word as u64)) })
    }

    pub fn address(&self, word: usize) -> HostAddr {
        HostAddr::from_ptr(self.host.as_ptr()) + 8 * word
    }

    pub fn on_device(&self, word: usize) -> Option<DeviceAddr> {
        self.rig.runtime.mapped_address(0, self.address(word)).unwrap()
    }

    /// The items as the decoder would give them. Each of the model's is a kernel argument.
    pub fn items(&self, items: &[Item]) -> Vec<MapItem<'static>> {
        let (mut own, mut attaching) = (Vec::new(), Vec::new());
        for Item { words, modifiers: it, attach } in items {
            let flags = [
                (it.to, MapFlags::TO),
                (it.from, MapFlags::FROM),
                (it.always, MapFlags::ALWAYS),
                (it.delete, MapFlags::DELETE),
                (it.present, MapFlags::PRESENT),
                (it.hold, MapFlags::HOLD),
                (it.implicit, MapFlags::IMPLICIT),
            ];
            let flags = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag));
            let mut item = map(&self.host[words.clone()], flags.collect());
            let pointer = attach.map(|attach| self.address(attach.pointer));
            if attach.is_some_and(|attach| attach.is_separate) {
                let flags = item.flags & MapFlags::ALWAYS;
                attaching.push(MapItem { kind: ItemKind::Attach, flags, len: 8, pointer, ..item });
            } else {
                item.pointer = pointer;
            }
            own.push(item);
        }
        [own, attaching].concat()
    }

    /// Compares the table, both memories and the allocations with the model.
    pub fn check(&self, model: &mut Model) {
        let index = |address: HostAddr| (address - self.address(0)) / 8;
        let mut table = Vec::<(Range<usize>, _, _)>::new();
        self.rig.runtime.visit_mappings(0, |it| {
            table.push((index(it.host)..index(it.host + it.len), it.count, it.holds));
        });
        let expected = (model.mappings.iter())
            .map(|it| (it.words.clone(), (!it.is_associated).then_some(it.count), it.holds));
        assert_eq!(table, expected.collect::<Vec<_>>(), "words, count and holds");
        assert_eq!(self.rig.state().1, table.len(), "allocations");

        for at in 0..WORDS {
            if let Value::AddressOf(target) = model.device[at] {
                // A region may have ended before anything saw where it had its data.
                let address = self.on_device(target);
                model.device[at] = address.map_or(Value::Undefined, |it| Value::Is(it.0 as u64));
            }
            if let Value::Is(value) = model.host[at] {
                assert_eq!(self.host[at].load(SeqCst), value, "the host's word {at}");
            }
            if let Some(address) = self.on_device(at) {
                let bytes = word(address.0 as u64).load(SeqCst).to_ne_bytes();
                assert_ne!(bytes, [UNWRITTEN; 8], "the word {at} was to be overwritten");
            }
            if let Value::Is(value) = model.device[at] {
                let address = self.on_device(at).unwrap().0 as u64;
                assert_eq!(word(address).load(SeqCst), value, "the device's word {at}");
            }
        }
    }
}
