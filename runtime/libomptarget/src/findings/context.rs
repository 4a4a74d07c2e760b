//! What the mapping table and the running construct can add to a raw finding.

use simrun_core::{ItemKind, MapFlags, MapItem, MappingView, Site, VariableName};
use simrun_events::findings::{ImplicitScalar, Kind, RawFinding, SourcePlace, Variable};
use simrun_plugin_api::HostAddr;

use super::pointers;
use crate::instance::{self, runtime};

/// A construct that has just run.
pub(crate) struct RunningConstruct<'a> {
    pub(crate) device: i64,
    pub(crate) site: Site<'a>,
    pub(crate) items: &'a [MapItem<'a>],
    /// Its target region, if it has one.
    pub(crate) region: Option<HostAddr>,
}

pub(crate) fn name_of(name: VariableName<'_>) -> Option<String> {
    name.expression().map(Into::into)
}

pub(crate) fn variable_of(mapping: &MappingView<'_>) -> Variable {
    Variable {
        name: name_of(mapping.name),
        bytes: mapping.len,
        mapped_at: SourcePlace::of(mapping.site),
    }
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
            mapped_at: SourcePlace::of(construct.site),
        }),
        ([], []) => None,
    };
}

impl RunningConstruct<'_> {
    pub(super) fn implicit_scalars(&self) -> Vec<ImplicitScalar> {
        let is_copy = |item: &&MapItem<'_>| {
            matches!(item.kind, ItemKind::Literal | ItemKind::Private)
                && item.flags.contains(MapFlags::IMPLICIT)
        };
        let scalar = |item: &MapItem<'_>| {
            Some(ImplicitScalar {
                name: name_of(item.name)?,
                declared_at: item.name.declaration_line(),
            })
        };
        self.items.iter().filter(is_copy).filter_map(scalar).collect()
    }

    pub(super) fn describe(&self, raw: &mut RawFinding) {
        raw.device = raw.device.or(self.device.try_into().ok());
        raw.construct = raw.construct.take().or_else(|| SourcePlace::of(self.site));
        raw.launched = self.region.and_then(|region| runtime().kernel_name(region));
        if let (Kind::HostPointerOnDevice, Some(address)) = (raw.kind, raw.address) {
            raw.host_pointers = pointers::leading_to(address, self.device, self.items);
        }
    }
}
