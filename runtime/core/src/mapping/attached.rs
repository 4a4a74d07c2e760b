//! The device's value of each attached pointer in one mapping.

use std::collections::BTreeMap;
use std::ops::Range;

use simrun_plugin_api::{DeviceAddr, HostAddr};

/// Mappers and loops attach in ascending order, which costs only a push. No pointer is in both parts.
#[derive(Default)]
pub(super) struct Attached {
    ascending: Vec<(HostAddr, DeviceAddr)>,
    others: BTreeMap<HostAddr, DeviceAddr>,
}

impl Attached {
    /// Returns the pointer's earlier value.
    #[inline]
    pub(super) fn insert(&mut self, pointer: HostAddr, value: DeviceAddr) -> Option<DeviceAddr> {
        let is_last = self.ascending.last().is_none_or(|(last, _)| *last < pointer);
        if is_last && !self.others.contains_key(&pointer) {
            self.ascending.push((pointer, value));
            return None;
        }
        match self.position(pointer) {
            Ok(position) => Some(std::mem::replace(&mut self.ascending[position].1, value)),
            Err(_) => self.others.insert(pointer, value),
        }
    }

    pub(super) fn remove(&mut self, pointer: HostAddr) -> Option<DeviceAddr> {
        match self.position(pointer) {
            Ok(position) => Some(self.ascending.remove(position).1),
            Err(_) => self.others.remove(&pointer),
        }
    }

    /// The pointers that start in a range, in two ascending runs.
    pub(super) fn within(
        &self,
        range: Range<HostAddr>,
    ) -> impl Iterator<Item = (HostAddr, DeviceAddr)> {
        let [start, end] =
            [range.start, range.end].map(|at| self.position(at).unwrap_or_else(|gap| gap));
        let others = self.others.range(range).map(|(pointer, value)| (*pointer, *value));
        self.ascending[start..end].iter().copied().chain(others)
    }

    fn position(&self, pointer: HostAddr) -> Result<usize, usize> {
        self.ascending.binary_search_by_key(&pointer, |(at, _)| *at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_map_in_any_order() {
        let (mut attached, mut map) = (Attached::default(), BTreeMap::new());
        for step in 0..2000 {
            let (pointer, value) = (HostAddr(step * step / 7 % 23), DeviceAddr(step));
            match step % 3 {
                0 => assert_eq!(attached.remove(pointer), map.remove(&pointer)),
                _ => assert_eq!(attached.insert(pointer, value), map.insert(pointer, value)),
            }
            let range = HostAddr(step % 5)..HostAddr(step % 19 + 5);
            let mut found: Vec<_> = attached.within(range.clone()).collect();
            found.sort();
            assert!(found.iter().map(|(at, value)| (at, value)).eq(map.range(range)));
        }
    }
}
