//! What a finding knows of the program's clauses. `simrun-explain` derives its advice from this.

use serde::{Deserialize, Serialize};

use super::SourcePlace;
use crate::{Clause, Directive};

/// The part of a construct that concerns some bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListItem {
    /// The kind of construct.
    pub directive: Directive,
    /// Where the construct is.
    pub place: Option<SourcePlace>,
    /// What it does with the bytes.
    pub clause: Clause,
    /// The item as its clause spells it.
    pub name: Option<String>,
    /// How it is related to the bytes.
    pub coverage: Coverage,
}

/// How a list item is related to some bytes of its mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coverage {
    /// They are among its own.
    Holds,
    /// It is a pointer into the mapping, with no length.
    Pointer,
    /// It is another part of the mapping.
    OtherPart,
}

/// What has happened to a mapping up to a read of its stale or undefined bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MappingHistory {
    /// Whether the host has read them, and not a kernel.
    pub is_read_by_host: bool,
    /// The item that made the mapping. A `declare target` variable has none.
    pub made_by: Option<ListItem>,
    /// Whether the mapping has been removed.
    pub has_ended: bool,
    /// The item of the construct that removed it.
    pub ended_by: Option<ListItem>,
    /// The item through which the kernel that reads has got the data, unless its construct made the mapping.
    pub used_by: Option<ListItem>,
    /// Whether the construct of that kernel made the mapping.
    pub is_new: bool,
    /// Whether the side that reads has changes of its own, which an update of all the data would undo.
    pub has_own_changes: bool,
}

/// A pointer whose value on the device is a host address.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostPointer {
    /// The list item that is the pointer, or that holds it.
    pub item: String,
    /// The line that declares the item's variable.
    pub declared_at: Option<u32>,
    /// Where the pointer lies in the item's data, unless the kernel got it as an argument.
    pub within: Option<Within>,
    /// Whether a clause names the item.
    pub is_explicit: bool,
    /// The earlier construct that has the item, if the kernel's own has none that leads to the pointer.
    pub mapped_at: Option<SourcePlace>,
    /// Whether the data that holds the pointer was on the device before the kernel's construct.
    pub was_present: bool,
    /// Whether the data that it points to is on the device too.
    pub is_target_mapped: bool,
    /// Whether that data cannot be written on the host, so that it must not be copied back.
    pub is_target_constant: bool,
}

/// The place of a pointer in the data of a list item.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Within {
    /// Its distance from the first byte.
    pub offset: usize,
    /// Its distance from the address that the program indexes from.
    pub offset_from_base: usize,
    /// The size of the data.
    pub len: usize,
    /// Whether the item is only a pointer to the data, which an earlier construct has mapped.
    pub is_behind_pointer: bool,
}

/// A scalar that is firstprivate in a target region because no clause names it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ImplicitScalar {
    /// Its name.
    pub name: String,
    /// The line that declares it.
    pub declared_at: Option<u32>,
}
