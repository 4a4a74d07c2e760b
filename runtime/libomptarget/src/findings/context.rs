//! What the mapping table and the running construct can add to a raw finding.

use simrun_core::{ItemKind, MapItem, MappingView, Site, VariableName};
use simrun_events::findings::{Kind, RawFinding, SourcePlace, Variable};
use simrun_plugin_api::HostAddr;

use crate::instance::{self, runtime};

/// How far past a pointer an access may lie for that pointer to be the one that was followed.
const REACH: usize = 1 << 30;
/// How much of an item is searched for pointers.
const SEARCHED_BYTES: usize = 1 << 20;

/// A construct that has just run.
pub(crate) struct RunningConstruct<'a> {
    pub(crate) device: i64,
    pub(crate) site: Site<'a>,
    pub(crate) items: &'a [MapItem<'a>],
    /// Its target region, if it has one.
    pub(crate) region: Option<HostAddr>,
}

pub(crate) fn place_of(site: Site<'_>) -> Option<SourcePlace> {
    site.place().map(|(file, line)| SourcePlace { file: file.into(), line })
}

pub(crate) fn name_of(name: VariableName<'_>) -> Option<String> {
    name.expression().map(Into::into)
}

pub(crate) fn variable_of(mapping: &MappingView<'_>) -> Variable {
    Variable { name: name_of(mapping.name), bytes: mapping.len, mapped_at: place_of(mapping.site) }
}

/// Finds what the raw finding's allocation holds: a mapping, or else one that `construct` has just ended.
pub(super) fn name_variable(raw: &mut RawFinding, construct: Option<&RunningConstruct<'_>>) {
    let Some(allocation) = raw.allocation.clone().filter(|_| raw.variable.is_none()) else {
        return;
    };
    // A program that has another offload runtime has no mappings here.
    let Some(runtime) = instance::existing() else { return };
    let mut is_mapped = false;
    for device in 0..runtime.known_device_count() {
        runtime.visit_mappings(device as i64, |mapping| {
            if allocation.contains(&mapping.device.0) {
                (raw.variable, is_mapped) = (Some(variable_of(&mapping)), true);
            }
        });
    }
    let Some(construct) = construct.filter(|_| !is_mapped) else { return };
    let bytes = allocation.len();
    let is_pointer_to_it = |item: &&MapItem<'_>| allocation.contains(&item.base.0);
    let is_its_source = |item: &&MapItem<'_>| {
        raw.kind == Kind::OutOfBounds && item.kind == ItemKind::Storage && item.len == bytes
    };
    let pointers: Vec<_> = construct.items.iter().filter(is_pointer_to_it).collect();
    let sources: Vec<_> = construct.items.iter().filter(is_its_source).collect();
    raw.variable = match (&pointers[..], &sources[..]) {
        ([item, ..], _) => Some(Variable { name: name_of(item.name), bytes, mapped_at: None }),
        ([], [item, others @ ..]) => Some(Variable {
            name: name_of(item.name).filter(|_| others.is_empty()),
            bytes,
            mapped_at: place_of(construct.site),
        }),
        ([], []) => None,
    };
}

impl RunningConstruct<'_> {
    pub(super) fn describe(&self, raw: &mut RawFinding) {
        raw.device = raw.device.or(self.device.try_into().ok());
        raw.construct = raw.construct.take().or_else(|| place_of(self.site));
        raw.launched = self.region.and_then(|region| runtime().kernel_name(region));
        if let (Kind::HostPointerOnDevice, Some(address)) = (raw.kind, raw.address) {
            raw.pointer_holders.extend(self.holder_of(address));
        }
    }

    /// The item that is, or that holds, the nearest pointer below a host address.
    fn holder_of(&self, address: usize) -> Option<String> {
        let mut mapped = Vec::new();
        runtime().visit_mappings(self.device, |it| mapped.push(it.host.0..it.host.0 + it.len));
        let distance = |item: &MapItem<'_>| {
            let mapping = mapped.iter().find(|range| range.contains(&item.begin.0));
            let words = match (item.len, mapping) {
                (0, None) => vec![item.base.0],
                _ if item.kind == ItemKind::Literal => vec![item.base.0],
                (0, Some(range)) => read_words(range.start, range.len()),
                (len, _) => read_words(item.begin.0, len),
            };
            words.into_iter().map(|word| address.wrapping_sub(word)).min().filter(|it| *it < REACH)
        };
        let distances = self.items.iter().filter_map(|item| Some((distance(item)?, item.name)));
        name_of(distances.min_by_key(|(distance, _)| *distance)?.1)
    }
}

/// The words of host memory that the program may since have freed.
fn read_words(start: usize, len: usize) -> Vec<usize> {
    let mut bytes = vec![0; len.min(SEARCHED_BYTES)];
    _ = simrun_sys::process::read_memory(start, &mut bytes);
    bytes.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect()
}
