//! A function's control flow, in the order that makes divergent lanes meet again.
//!
//! Of the lanes in a function, those at the earliest node run first. So each node comes after all
//! that lead to it, which makes lanes wait where two paths join. Each loop is kept together, before
//! the nodes that it exits to, so lanes that leave early wait for the rest. And a loop is closed from
//! its last node only, so lanes that finish an iteration early wait before they start the next.

use std::ops::Range;

use simrun_ptx::{Function, Instruction, MAX_NESTING, Module, Operand};
use smallvec::{SmallVec, smallvec};

/// A basic block, before its instructions are translated.
#[derive(Clone, Default)]
pub(crate) struct Node {
    /// The instructions that become its steps.
    pub(crate) body: Range<u32>,
    pub(crate) ending: Ending,
    /// The instruction that the ending comes from, or the latest one before it.
    pub(crate) last: u32,
    pub(crate) successors: SmallVec<[u32; 2]>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Ending {
    #[default]
    Jump,
    /// The guard of an instruction chooses between two successors. A guarded instruction is a branch
    /// around that instruction.
    Test,
    Table,
    /// The lanes wait. If the instruction also has a result, it starts the successor's body.
    Wait,
    Call,
    Exit,
    Return,
}

pub(crate) struct Flow {
    /// The first is the entry, which is in no loop and has no body. If any lane can return, the last
    /// is the one node that does.
    pub(crate) nodes: Vec<Node>,
    /// The nodes of each loop that is in no other.
    pub(crate) outer_loops: Vec<Range<usize>>,
}

/// An instruction's name without its modifiers.
pub(crate) fn name_of<'m>(module: &'m Module, instruction: &Instruction) -> &'m str {
    let opcode = module.opcode(instruction);
    opcode.split_once('.').map_or(opcode, |(name, _)| name)
}

/// How an instruction affects control.
enum Effect {
    None,
    /// It jumps to the instruction with this index. The index after the last one returns.
    Jump(u32),
    Table(Vec<u32>),
    Wait {
        has_result: bool,
    },
    Call,
    Exit,
}

fn effect_of(module: &Module, function: &Function, instruction: &Instruction) -> Effect {
    let label = |operand: &Operand| match operand {
        Operand::Label(label) => Some(function.labels[*label as usize]),
        _ => None,
    };
    let has = |modifier| module.opcode(instruction).split('.').any(|it| it == modifier);
    // A malformed jump is left to the translation of plain instructions, which refuses it.
    match (module.opcode(instruction), name_of(module, instruction), &instruction.operands[..]) {
        ("bra" | "bra.uni", _, [target]) => label(target).map_or(Effect::None, Effect::Jump),
        ("brx.idx" | "brx.idx.uni", _, [_, Operand::List(targets)]) => {
            targets.iter().map(label).collect::<Option<_>>().map_or(Effect::None, Effect::Table)
        }
        ("ret" | "ret.uni", _, []) => Effect::Jump(function.instructions.len() as u32),
        ("exit", _, []) => Effect::Exit,
        (_, "call", _) => Effect::Call,
        (_, "bar" | "barrier", _) => Effect::Wait { has_result: has("red") },
        (_, "shfl" | "vote" | "match" | "redux", _) if has("sync") => {
            Effect::Wait { has_result: true }
        }
        _ => Effect::None,
    }
}

const ENTRY: u32 = 0;
const RETURN: u32 = 1;

impl Flow {
    pub(crate) fn of(module: &Module, function: &Function) -> Result<Self, String> {
        let mut nodes = split(module, function);
        skip_empty_nodes(&mut nodes);
        let (order, outer_loops) = arrange(&mut nodes)?;
        let mut places = vec![0; nodes.len()];
        (0..).zip(&order).for_each(|(place, node)| places[*node as usize] = place);
        let nodes = order.iter().map(|node| {
            let mut node = std::mem::take(&mut nodes[*node as usize]);
            node.successors.iter_mut().for_each(|it| *it = places[*it as usize]);
            node
        });
        Ok(Self { nodes: nodes.collect(), outer_loops })
    }
}

/// Cuts the instructions into nodes.
fn split(module: &Module, function: &Function) -> Vec<Node> {
    let count = function.instructions.len();
    let last = count.saturating_sub(1) as u32;
    let mut nodes = vec![Node::default(), Node { ending: Ending::Return, last, ..Node::default() }];
    // The node that starts at each instruction, if one does.
    let mut starts = vec![None; count + 1];
    starts[count] = Some(RETURN);
    let add = |nodes: &mut Vec<Node>, at: u32| {
        nodes.push(Node { body: at..at, last: at, ..Node::default() });
        nodes.len() as u32 - 1
    };
    let start = |nodes: &mut Vec<Node>, starts: &mut [Option<u32>], at: u32| {
        *starts[at as usize].get_or_insert_with(|| add(nodes, at))
    };
    function.labels.iter().for_each(|label| _ = start(&mut nodes, &mut starts, *label));
    let mut open = start(&mut nodes, &mut starts, 0);
    nodes[ENTRY as usize].successors.push(open);

    for (index, instruction) in (0..).zip(&function.instructions) {
        let close = |nodes: &mut Vec<Node>, node: u32, ending, successors| {
            let node = &mut nodes[node as usize];
            (node.ending, node.last, node.successors) = (ending, index, successors);
        };
        let effect = effect_of(module, function, instruction);
        let goes_on = matches!(effect, Effect::None | Effect::Wait { has_result: true });
        let next = match goes_on && instruction.guard.is_none() {
            true => starts[index as usize + 1],
            false => Some(start(&mut nodes, &mut starts, index + 1)),
        };
        if instruction.guard.is_some() {
            let guarded = add(&mut nodes, index);
            close(&mut nodes, open, Ending::Test, [guarded].into_iter().chain(next).collect());
            open = guarded;
        }
        if let Effect::Wait { has_result: true } = effect {
            let rest = add(&mut nodes, index);
            close(&mut nodes, open, Ending::Wait, smallvec![rest]);
            open = rest;
        }
        let mut start = |at| start(&mut nodes, &mut starts, at);
        let (ending, successors) = match effect {
            Effect::Jump(target) => (Ending::Jump, smallvec![start(target)]),
            Effect::Table(targets) => (Ending::Table, targets.into_iter().map(start).collect()),
            Effect::Exit => (Ending::Exit, smallvec![]),
            Effect::Call => (Ending::Call, next.into_iter().collect()),
            Effect::Wait { has_result: false } => (Ending::Wait, next.into_iter().collect()),
            Effect::None | Effect::Wait { has_result: true } => {
                nodes[open as usize].body.end = index + 1;
                (Ending::Jump, next.into_iter().collect())
            }
        };
        if let Some(next) = next {
            close(&mut nodes, open, ending, successors);
            open = next;
        }
    }
    nodes
}

/// Leads each edge past the nodes that only jump.
fn skip_empty_nodes(nodes: &mut [Node]) {
    /// Longer chains are rare, and a circle of such nodes has no end.
    const MOST_HOPS: usize = 4;
    for index in 0..nodes.len() {
        for edge in 0..nodes[index].successors.len() {
            for _ in 0..MOST_HOPS {
                let target = &nodes[nodes[index].successors[edge] as usize];
                if target.ending == Ending::Jump && target.body.is_empty() {
                    nodes[index].successors[edge] = target.successors[0];
                }
            }
        }
    }
}

/// The nodes that can be reached, in reverse postorder, with the one that returns last.
fn reverse_postorder(nodes: &[Node]) -> Vec<u32> {
    let (mut order, mut is_seen) = (Vec::new(), vec![false; nodes.len()]);
    let mut path = vec![(ENTRY, nodes[ENTRY as usize].successors.iter())];
    while let Some((node, successors)) = path.last_mut() {
        match successors.find(|it| !std::mem::replace(&mut is_seen[**it as usize], true)) {
            Some(&next) => path.push((next, nodes[next as usize].successors.iter())),
            None => {
                order.push(*node);
                path.pop();
            }
        }
    }
    order.reverse();
    order.sort_by_key(|node| *node == RETURN);
    order
}

/// Orders the nodes, and gives a loop a node to close it where it needs one. Returns the order, and
/// the places of the outer loops in it.
///
/// This is Kosaraju's search for strongly connected components, which finds them in topological
/// order. It is repeated inside each component with the first node, the loop's header, taken out.
fn arrange(nodes: &mut Vec<Node>) -> Result<(Vec<u32>, Vec<Range<usize>>), String> {
    let all = reverse_postorder(nodes);
    let mut search = Search {
        predecessors: vec![Vec::new(); nodes.len()],
        ranks: vec![0; nodes.len()],
        regions: vec![ENTRY; nodes.len()],
        order: Vec::new(),
        outer_loops: Vec::new(),
        nodes,
    };
    for (rank, &node) in all.iter().enumerate() {
        search.ranks[node as usize] = rank;
        for &next in &search.nodes[node as usize].successors {
            search.predecessors[next as usize].push(node);
        }
    }
    search.order.push(ENTRY);
    search.regions[ENTRY as usize] = Search::PLACED;
    search.place(ENTRY, &all[1..], 0)?;
    Ok((search.order, search.outer_loops))
}

struct Search<'n> {
    nodes: &'n mut Vec<Node>,
    predecessors: Vec<Vec<u32>>,
    /// The place of each node in reverse postorder.
    ranks: Vec<usize>,
    /// The header of the innermost loop that each node is known to be in, until it is placed.
    regions: Vec<u32>,
    order: Vec<u32>,
    outer_loops: Vec<Range<usize>>,
}

impl Search<'_> {
    const PLACED: u32 = u32::MAX;

    /// Places the members of a region, which are given in reverse postorder.
    fn place(&mut self, region: u32, members: &[u32], depth: usize) -> Result<(), String> {
        for &header in members {
            if self.regions[header as usize] != region {
                continue;
            }
            let start = self.order.len();
            self.order.push(header);
            self.regions[header as usize] = Self::PLACED;
            // Whatever leads here and has not been placed yet is in a loop with this node.
            let (mut inner, mut next) = (vec![header], 0);
            while let Some(&node) = inner.get(next) {
                for &earlier in &self.predecessors[node as usize] {
                    if self.regions[earlier as usize] == region {
                        self.regions[earlier as usize] = header;
                        inner.push(earlier);
                    }
                }
                next += 1;
            }
            if inner.len() == 1 && !self.nodes[header as usize].successors.contains(&header) {
                continue;
            }
            if depth == MAX_NESTING {
                return Err(format!("the function's loops nest more than {MAX_NESTING} deep"));
            }
            inner.sort_by_key(|node| self.ranks[*node as usize]);
            self.place(header, &inner[1..], depth + 1)?;
            self.close_loop(header, &inner);
            if depth == 0 {
                self.outer_loops.push(start..self.order.len());
            }
        }
        Ok(())
    }

    /// Makes the last node of the loop that has just been placed the only one that leads back.
    fn close_loop(&mut self, header: u32, members: &[u32]) {
        let leads_back = |node: &&u32| self.nodes[**node as usize].successors.contains(&header);
        let sources: Vec<u32> = members.iter().filter(leads_back).copied().collect();
        let can_close =
            |node: u32| matches!(self.nodes[node as usize].ending, Ending::Jump | Ending::Test);
        if matches!(sources[..], [only] if self.order.last() == Some(&only) && can_close(only)) {
            return;
        }
        let (latch, mut last) = (self.nodes.len() as u32, 0);
        for source in sources {
            let source = &mut self.nodes[source as usize];
            source.successors.iter_mut().filter(|it| **it == header).for_each(|it| *it = latch);
            last = source.last;
        }
        self.nodes.push(Node { last, successors: smallvec![header], ..Node::default() });
        self.order.push(latch);
    }
}
