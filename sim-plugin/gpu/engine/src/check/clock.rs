//! A vector clock for hundreds of thousands of threads.
//!
//! It is an immutable tree whose leaves hold 32 times each, and clocks share the subtrees that they
//! agree on. When a lock passes from thread to thread, each takes over the clock of the one before
//! and changes one leaf. So joining two clocks costs only as much as they differ.

use std::sync::Arc;

use crate::lanes::LANES;

const BRANCH_BITS: u32 = 3;
const BRANCHES: usize = 1 << BRANCH_BITS;

pub(super) type Leaf = [u32; LANES];

/// A time for each of many things. All clocks that meet must have been made with the same depth.
#[derive(Clone, Default)]
pub(super) struct Clock(Option<Arc<Node>>);

enum Node {
    Leaf(Leaf),
    Inner([Clock; BRANCHES]),
}

/// The place of a leaf in a tree of some depth.
#[derive(Clone, Copy)]
pub(super) struct Path {
    leaf: u64,
    depth: u32,
}

impl Path {
    /// The path to one of a number of leaves.
    pub(super) fn to(leaf: u64, of: u64) -> Self {
        Self { leaf, depth: of.next_power_of_two().ilog2().div_ceil(BRANCH_BITS) }
    }

    fn branch(self, level: u32) -> usize {
        (self.leaf >> (level * BRANCH_BITS)) as usize % BRANCHES
    }
}

impl Clock {
    /// A clock that is zero outside one leaf.
    pub(super) fn with(path: Path, leaf: Leaf) -> Self {
        (0..path.depth).fold(Self::of(Node::Leaf(leaf)), |child, level| {
            let mut children: [Self; BRANCHES] = Default::default();
            children[path.branch(level)] = child;
            Self::of(Node::Inner(children))
        })
    }

    fn of(node: Node) -> Self {
        Self(Some(Arc::new(node)))
    }

    pub(super) fn is_zero(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub(super) fn get(&self, path: Path, index: usize) -> u32 {
        let (mut clock, mut level) = (self, path.depth);
        loop {
            match clock.0.as_deref() {
                None => return 0,
                Some(Node::Leaf(times)) => return times[index],
                Some(Node::Inner(children)) => {
                    level -= 1;
                    clock = &children[path.branch(level)];
                }
            }
        }
    }

    /// Raises each time to the other clock's.
    pub(super) fn join(&mut self, other: &Self) {
        if !other.is_zero() && !self.is_same(other) {
            *self = self.joined(other);
        }
    }

    /// The result is `other` or `self` wherever it can be, so that later joins find them the same.
    fn joined(&self, other: &Self) -> Self {
        let (node, is_own, is_others) = match (self.0.as_deref(), other.0.as_deref()) {
            _ if self.is_zero() || self.is_same(other) => return other.clone(),
            (Some(Node::Leaf(own)), Some(Node::Leaf(others))) => {
                let times = std::array::from_fn(|index| own[index].max(others[index]));
                (Node::Leaf(times), times == *own, times == *others)
            }
            (Some(Node::Inner(own)), Some(Node::Inner(others))) => {
                let children: [Self; BRANCHES] =
                    std::array::from_fn(|index| own[index].joined(&others[index]));
                let are_all =
                    |of: &[Self; BRANCHES]| children.iter().zip(of).all(|(a, b)| a.is_same(b));
                let (is_own, is_others) = (are_all(own), are_all(others));
                (Node::Inner(children), is_own, is_others)
            }
            _ => return self.clone(),
        };
        match (is_others, is_own) {
            (true, _) => other.clone(),
            (_, true) => self.clone(),
            _ => Self::of(node),
        }
    }
}
