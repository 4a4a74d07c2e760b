//! The clauses of a construct, which its mappings keep so that a finding can say which one to change.

use std::ops::Range;

use simrun_events::findings::{Coverage, Frame, ListItem, SourcePlace};
use simrun_events::{Clause, Directive, Item, VariableName};

pub struct Clauses {
    pub directive: Directive,
    pub site: Option<SourcePlace>,
    /// The host's stack, for a construct whose mappings may outlive the function that it is in.
    pub callers: Vec<Frame>,
    items: Vec<(Clause, Range<usize>, Box<[u8]>)>,
}

impl Clauses {
    pub fn new(directive: Directive, site: Option<SourcePlace>, items: &[Item<'_>]) -> Self {
        let keep = |it: &Item<'_>| (it.clause, it.begin.0..it.begin.0 + it.len, it.name.0.into());
        Self { directive, site, callers: Vec::new(), items: items.iter().map(keep).collect() }
    }

    pub fn has(&self, clause: Clause) -> bool {
        self.items.iter().any(|item| item.0 == clause)
    }

    /// The item for a host byte of a mapping: the smallest that holds the byte, or else one that leads
    /// into the mapping.
    pub fn item_for(&self, address: usize, mapping: &Range<usize>) -> Option<ListItem> {
        use Clause::*;
        let maps =
            self.items.iter().filter(|it| matches!(it.0, To | From | ToFrom | Alloc | Delete));
        let (clause, bytes, name) = (maps.filter(|it| mapping.contains(&it.1.start))).min_by_key(
            |(clause, bytes, _)| (!bytes.contains(&address), bytes.len(), *clause == Alloc),
        )?;
        Some(ListItem {
            directive: self.directive,
            place: self.site.clone(),
            clause: *clause,
            name: VariableName(name).expression().map(Into::into),
            coverage: match bytes.contains(&address) {
                true => Coverage::Holds,
                false if bytes.is_empty() => Coverage::Pointer,
                false => Coverage::OtherPart,
            },
        })
    }
}
