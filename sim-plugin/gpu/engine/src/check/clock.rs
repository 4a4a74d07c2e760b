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
        match self.joined(other) {
            Joined::Same | Joined::Own => {}
            Joined::Other => *self = other.clone(),
            Joined::New(clock) => *self = clock,
        }
    }

    /// The result is `other` or `self` wherever it can be, so that later joins find them the same.
    #[inline]
    fn joined(&self, other: &Self) -> Joined {
        match (self.0.as_deref(), other.0.as_deref()) {
            _ if self.is_same(other) => Joined::Same,
            (None, _) => Joined::Other,
            (_, None) => Joined::Own,
            (Some(own), Some(others)) => own.joined(others),
        }
    }
}

/// The join of two clocks. It names one of them if it can, since counting references takes most of the time.
enum Joined {
    /// They are the very same.
    Same,
    Own,
    Other,
    New(Clock),
}

impl Node {
    fn joined(&self, other: &Self) -> Joined {
        match (self, other) {
            (Self::Leaf(own), Self::Leaf(others)) => {
                match std::array::from_fn(|index| own[index].max(others[index])) {
                    times if times == *others => Joined::Other,
                    times if times == *own => Joined::Own,
                    times => Joined::New(Clock::of(Self::Leaf(times))),
                }
            }
            (Self::Inner(own), Self::Inner(others)) => {
                let mut joins: [_; BRANCHES] =
                    std::array::from_fn(|index| own[index].joined(&others[index]));
                if joins.iter().all(|it| matches!(it, Joined::Same | Joined::Other)) {
                    return Joined::Other;
                } else if joins.iter().all(|it| matches!(it, Joined::Same | Joined::Own)) {
                    return Joined::Own;
                }
                let child = |index: usize| match std::mem::replace(&mut joins[index], Joined::Same)
                {
                    Joined::Same | Joined::Own => own[index].clone(),
                    Joined::Other => others[index].clone(),
                    Joined::New(clock) => clock,
                };
                Joined::New(Clock::of(Self::Inner(std::array::from_fn(child))))
            }
            _ => Joined::Own,
        }
    }
}
