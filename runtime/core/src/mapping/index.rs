//! The mappings in address order: a B-tree whose leaves hold each mapping's range.
//!
//! Every item of every construct comes here for a neighbour. Most programs have a single leaf. In a
//! large tree a lookup waits for memory once, since a node is scanned with loads that do not depend on
//! each other. With the standard `BTreeMap`, the benchmark's `mapper_deep_copy` takes 27% longer (284 ns
//! against 224 ns), and `live_mappings_100k` 22% longer (675 ns against 555 ns).
//!
//! A branch's entry begins exactly where the first mapping below it does, so the way to an address
//! never doubles back. Nodes are not merged, only reused once they are empty.

use simrun_plugin_api::HostAddr;

use super::entries::Key;

const WIDTH: usize = 24;

/// A mapping's range on the host. In a branch, `key` numbers a node and `end` means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) begin: HostAddr,
    pub(super) end: HostAddr,
    pub(super) key: Key,
}

impl Span {
    pub(super) fn contains(&self, begin: HostAddr, end: HostAddr) -> bool {
        self.begin <= begin && end <= self.end
    }

    /// Whether it holds all of `len` bytes, at least one, from `begin`.
    pub(super) fn holds(&self, begin: HostAddr, len: usize) -> bool {
        self.begin <= begin && len <= self.end.0.saturating_sub(begin.0)
    }
}

#[derive(Default)]
#[repr(C)]
struct Node {
    len: usize,
    room: [Span; WIDTH],
}

impl Node {
    fn spans(&self) -> &[Span] {
        &self.room[..self.len]
    }

    /// The position of the last span that begins at or below `address`.
    fn floor(&self, address: HostAddr) -> Option<usize> {
        match self.spans() {
            // Data is often mapped in the order of its addresses.
            [rest @ .., last] if last.begin <= address => Some(rest.len()),
            all => all.iter().take_while(|span| span.begin <= address).count().checked_sub(1),
        }
    }

    #[inline(always)]
    fn insert(&mut self, span: Span) {
        let room = &mut self.room[..=self.len];
        let mut position = self.len;
        while let Some(below) = position.checked_sub(1).filter(|it| room[*it].begin > span.begin) {
            room[position] = room[below];
            position = below;
        }
        room[position] = span;
        self.len += 1;
    }

    #[inline(always)]
    fn remove(&mut self, begin: HostAddr) {
        let position = self.floor(begin).unwrap_or(0);
        if position + 1 < self.len {
            self.room.copy_within(position + 1..self.len, position);
        }
        self.len -= 1;
    }
}

pub(super) struct Index {
    nodes: Vec<Node>,
    spare: Vec<usize>,
    root: usize,
    /// The levels of branches above the leaves.
    height: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], spare: Vec::new(), root: 0, height: 0 }
    }
}

impl Index {
    /// The last span that begins at or below `address`.
    #[inline(always)]
    pub(super) fn floor(&self, address: HostAddr) -> Option<&Span> {
        let mut node = &self.nodes[self.root];
        for _ in 0..self.height {
            node = &self.nodes[node.room[node.floor(address)?].key];
        }
        Some(&node.room[node.floor(address)?])
    }

    /// The first span that begins above `address`.
    pub(super) fn above(&self, address: HostAddr) -> Option<&Span> {
        let (mut node, mut next_begin) = (&self.nodes[self.root], None);
        for level in (0..=self.height).rev() {
            let floor = node.floor(address);
            let next = node.spans().get(floor.map_or(0, |position| position + 1));
            next_begin = next.map(|span| span.begin).or(next_begin);
            let Some(position) = floor.filter(|_| level > 0) else { break };
            node = &self.nodes[node.room[position].key];
        }
        self.floor(next_begin?)
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = &Span> {
        let first = self.nodes[self.root].spans().first().and_then(|it| self.floor(it.begin));
        std::iter::successors(first, |span| self.above(span.begin))
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, span: Span) {
        let has_room = self.height == 0 && self.nodes[self.root].len < WIDTH;
        let leaf = if has_room { self.root } else { self.make_room(span.begin) };
        self.nodes[leaf].insert(span);
    }

    /// The leaf for a new span. Full nodes are split on the way down, so that their parents have room.
    #[inline(never)]
    fn make_room(&mut self, begin: HostAddr) -> usize {
        if self.nodes[self.root].len == WIDTH {
            self.grow();
        }
        let mut at = self.root;
        for _ in 0..self.height {
            let branch = &mut self.nodes[at];
            let entry = &mut branch.room[branch.floor(begin).unwrap_or(0)];
            entry.begin = entry.begin.min(begin);
            let mut child = entry.key;
            if self.nodes[child].len == WIDTH {
                let upper = self.split(child);
                self.nodes[at].insert(upper);
                child = if upper.begin < begin { upper.key } else { child };
            }
            at = child;
        }
        at
    }

    /// Removes the span that begins here, which must exist.
    #[inline(always)]
    pub(super) fn remove(&mut self, begin: HostAddr) {
        match self.height {
            0 => self.nodes[self.root].remove(begin),
            _ => self.remove_from_tree(begin),
        }
    }

    #[inline(never)]
    fn remove_from_tree(&mut self, begin: HostAddr) {
        self.remove_below(self.root, self.height, begin);
        while self.height > 0 && self.nodes[self.root].len == 1 {
            self.spare.push(self.root);
            (self.root, self.height) = (self.nodes[self.root].room[0].key, self.height - 1);
        }
    }

    fn remove_below(&mut self, branch: usize, height: usize, begin: HostAddr) {
        let position = self.nodes[branch].floor(begin).unwrap_or(0);
        let child = self.nodes[branch].room[position].key;
        match height {
            1 => self.nodes[child].remove(begin),
            _ => self.remove_below(child, height - 1, begin),
        }
        if let Some(first) = self.nodes[child].spans().first() {
            self.nodes[branch].room[position].begin = first.begin;
        } else {
            self.spare.push(child);
            self.nodes[branch].remove(begin);
        }
    }

    #[cold]
    fn grow(&mut self) {
        let begin = self.nodes[self.root].room[0].begin;
        let entry = Span { begin, end: begin, key: self.root };
        self.root = self.add_node(&[entry]);
        self.height += 1;
    }

    /// Moves the upper half of a full node to a new one, and returns the entry for that.
    #[cold]
    fn split(&mut self, full: usize) -> Span {
        let room = self.nodes[full].room;
        self.nodes[full].len = WIDTH / 2;
        Span { key: self.add_node(&room[WIDTH / 2..]), ..room[WIDTH / 2] }
    }

    fn add_node(&mut self, spans: &[Span]) -> usize {
        let number = self.spare.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        let node = &mut self.nodes[number];
        node.room[..spans.len()].copy_from_slice(spans);
        node.len = spans.len();
        number
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn neighbours_agree_with_a_set_while_the_tree_grows_and_empties() {
        const SIZE: usize = 20_011;
        let span = |&at: &usize| Span { begin: HostAddr(at), end: HostAddr(at + 1), key: at };
        let (mut index, mut set, mut heights) = (Index::default(), BTreeSet::new(), Vec::new());
        for stride in [1, 7, SIZE - 1, 1, 613, SIZE - 1] {
            for address in (0..SIZE).map(|step| step * stride % SIZE) {
                if set.insert(address) {
                    index.insert(span(&address));
                } else {
                    set.remove(&address);
                    index.remove(HostAddr(address));
                }
                for probe in [address, address * 31 % SIZE] {
                    let (floor, above) =
                        (set.range(..=probe).next_back(), set.range(probe + 1..).next());
                    assert_eq!(index.floor(HostAddr(probe)).copied(), floor.map(span));
                    assert_eq!(index.above(HostAddr(probe)).copied(), above.map(span));
                }
            }
            assert!(index.spans().copied().eq(set.iter().map(span)));
            heights.push(index.height);
        }
        assert_eq!(heights, [3, 0, 3, 0, 3, 0]);
        assert!(index.nodes.len() < SIZE / 10, "empty nodes are reused");
    }
}
