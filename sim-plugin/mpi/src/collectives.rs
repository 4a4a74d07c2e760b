//! The buffers of collective calls. The numbers are the positions of arguments in the standard's prototypes.

use crate::arguments::Arguments;
use crate::buffer::{Block, Role};

/// How a buffer is divided among processes. The arguments that say so follow its address.
#[derive(Clone, Copy)]
pub enum Division {
    /// One count and one datatype.
    Even,
    /// Counts, displacements in elements, and one datatype: the `v` forms.
    Varying,
    /// Counts, displacements in bytes, and datatypes: the `w` form.
    Typed,
    /// The same with displacements of type `MPI_Aint`, as among neighbours.
    TypedWide,
}

impl Division {
    /// The number of arguments that describe a buffer, with its address.
    fn arguments(self) -> usize {
        if matches!(self, Self::Even) { 3 } else { 4 }
    }
}

/// What the calling process does in a collective call.
struct Part {
    rank: usize,
    size: usize,
    /// The number of processes that it exchanges data with.
    peers: usize,
    is_root: bool,
    /// Whether it exchanges data with the root. In an intercommunicator, the root's own group does not.
    is_member: bool,
}

impl Arguments<'_> {
    fn part(&self, communicator: usize, root: Option<usize>) -> Option<Part> {
        let group = self.mpi.group(self.word(communicator))?;
        let root = root.map(|position| self.int(position));
        let (is_root, is_member) = match group.remote_size {
            None => (root == Some(group.rank as i32), true),
            Some(_) => (root == Some(self.mpi.abi.root), root.is_none_or(|root| root >= 0)),
        };
        let peers = group.remote_size.unwrap_or(group.size);
        Some(Part { rank: group.rank, size: group.size, peers, is_root, is_member })
    }

    /// Adds the blocks that some processes have in the buffer whose address is at `at`.
    fn add_blocks(
        &mut self,
        at: usize,
        role: Role,
        division: Division,
        processes: impl IntoIterator<Item = usize>,
    ) {
        // With `MPI_IN_PLACE` for the address, the other arguments may hold anything.
        if self.is_in_place(at) {
            return;
        }
        let block = |index: usize| {
            let typed = |bytes_before| Block {
                bytes_before,
                ..Block::new(self.count_at(at + 1, index), self.handle_at(at + 3, index))
            };
            match division {
                Division::Even => {
                    let count = self.count(at + 1);
                    Block {
                        elements_before: count * index as isize,
                        ..Block::new(count, self.word(at + 2))
                    }
                }
                Division::Varying => Block {
                    elements_before: self.count_at(at + 2, index),
                    ..Block::new(self.count_at(at + 1, index), self.word(at + 3))
                },
                Division::Typed => typed(self.count_at(at + 2, index)),
                Division::TypedWide => typed(self.address_at(at + 2, index)),
            }
        };
        let blocks: Vec<_> = processes.into_iter().map(block).collect();
        self.add(at, role, blocks);
    }

    /// Adds every process's block. If the argument at `other` is `MPI_IN_PLACE`, the caller's own block
    /// stays where it is.
    fn add_all_blocks(
        &mut self,
        at: usize,
        role: Role,
        division: Division,
        part: &Part,
        other: usize,
    ) {
        let own = self.is_in_place(other).then_some(part.rank);
        self.add_blocks(at, role, division, (0..part.peers).filter(|it| Some(*it) != own));
        self.add_blocks(at, Role::Expose, division, own);
    }

    pub fn broadcast(&mut self) -> Option<()> {
        let part = self.part(4, Some(3))?;
        let role = if part.is_root { Role::Send } else { Role::Fill };
        (part.is_root || part.is_member).then(|| self.add_plain(0, role))
    }

    pub fn gather(&mut self, division: Division) -> Option<()> {
        let root = 3 + division.arguments();
        let part = self.part(root + 1, Some(root))?;
        part.is_member.then(|| self.add_plain(0, Role::Send));
        part.is_root.then(|| self.add_all_blocks(3, Role::Fill, division, &part, 0))
    }

    pub fn scatter(&mut self, division: Division) -> Option<()> {
        let to = division.arguments();
        let part = self.part(to + 4, Some(to + 3))?;
        part.is_root.then(|| self.add_all_blocks(0, Role::Send, division, &part, to));
        part.is_member.then(|| self.add_plain(to, Role::Fill))
    }

    pub fn all_gather(&mut self, division: Division) -> Option<()> {
        let part = self.part(3 + division.arguments(), None)?;
        self.add_plain(0, Role::Send);
        self.add_blocks(3, Role::Send, division, self.is_in_place(0).then_some(part.rank));
        self.add_all_blocks(3, Role::Fill, division, &part, 0);
        Some(())
    }

    pub fn all_to_all(&mut self, division: Division) -> Option<()> {
        let to = division.arguments();
        let part = self.part(2 * to, None)?;
        self.add_all_blocks(
            if self.is_in_place(0) { to } else { 0 },
            Role::Send,
            division,
            &part,
            0,
        );
        self.add_all_blocks(to, Role::Fill, division, &part, 0);
        Some(())
    }

    pub fn neighbour_all_gather(&mut self, division: Division) -> Option<()> {
        let [destinations, sources] = self.mpi.neighbours(self.word(3 + division.arguments()))?;
        self.add_plain(0, if destinations.is_empty() { Role::Expose } else { Role::Send });
        self.add_blocks(3, Role::Fill, division, sources);
        Some(())
    }

    pub fn neighbour_all_to_all(&mut self, division: Division) -> Option<()> {
        let to = division.arguments();
        let [destinations, sources] = self.mpi.neighbours(self.word(2 * to))?;
        self.add_blocks(0, Role::Send, division, destinations);
        self.add_blocks(to, Role::Fill, division, sources);
        Some(())
    }

    /// Adds the input of a reduction, which `MPI_IN_PLACE` moves to the buffer for the result.
    fn add_operands(&mut self, count: isize) {
        self.add(usize::from(self.is_in_place(0)), Role::Reduce, [Block::new(count, self.word(3))]);
    }

    fn add_result(&mut self, role: Role, count: isize) {
        self.add(1, role, [Block::new(count, self.word(3))]);
    }

    pub fn reduce(&mut self) -> Option<()> {
        let part = self.part(6, Some(5))?;
        part.is_member.then(|| self.add_operands(self.count(2)));
        part.is_root.then(|| self.add_result(Role::Fill, self.count(2)))
    }

    pub fn all_reduce(&mut self) -> Option<()> {
        self.add_operands(self.count(2));
        self.add_result(Role::Fill, self.count(2));
        Some(())
    }

    pub fn reduce_locally(&mut self) -> Option<()> {
        self.add_result(Role::Reduce, self.count(2));
        self.all_reduce()
    }

    pub fn scan_exclusively(&mut self) -> Option<()> {
        let role = if self.part(5, None)?.rank == 0 { Role::Expose } else { Role::Fill };
        self.add_operands(self.count(2));
        self.add_result(role, self.count(2));
        Some(())
    }

    pub fn reduce_and_scatter(&mut self, division: Division) -> Option<()> {
        let part = self.part(5, None)?;
        let count = |rank| {
            if matches!(division, Division::Even) { self.count(2) } else { self.count_at(2, rank) }
        };
        let (all, own) = ((0..part.size).map(count).sum(), count(part.rank));
        self.add_operands(all);
        self.add_result(Role::Fill, own);
        Some(())
    }
}
