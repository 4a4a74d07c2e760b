//! A construct and its list items, as typed values that no compiler version shows through.

use simrun_events::{Clause, Item};
use simrun_plugin_api::{Convention, HostAddr};

use crate::{Selection, Site, VariableName};

bitflags::bitflags! {
    /// What a clause says about an item. With clang's values, decoding them compiles to one mask.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MapFlags: u16 {
        /// Copy to the device.
        const TO = 0x1;
        /// Copy from the device.
        const FROM = 0x2;
        /// Copy whatever the reference count.
        const ALWAYS = 0x4;
        /// Set the reference count to zero.
        const DELETE = 0x8;
        /// Make a device copy even under unified shared memory.
        const CLOSE = 0x400;
        /// It must be mapped already.
        const PRESENT = 0x1000;
        /// `ompx_hold`: use a second count, which `target exit data` cannot lower.
        const HOLD = 0x2000;
        /// No clause names it, so a part of it that is present will do.
        const IMPLICIT = 0x200;
        /// It is an argument of the kernel.
        const ARGUMENT = 0x20;
        /// `use_device_ptr` or `use_device_addr`: the program wants its device address.
        const RETURN = 0x40;
        /// If it is not mapped, its device address is null rather than its host address.
        const NULL_IF_ABSENT = 0x8000;
        /// It is a literal whose value is a pointer.
        const POINTER = 0x100;
    }
}

/// What to do with an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemKind<'a> {
    /// Storage to map. With no length, a pointer to look up.
    Storage,
    /// Storage that a mapper has turned into further items, which do the mapping.
    Expanded,
    /// Only attach `pointer`, `len` bytes long, if it or its target at `begin` is newly mapped.
    Attach,
    /// `pointer` is a capture of a lambda: translate it if its target is mapped.
    Capture,
    /// Storage of which the kernel gets a copy of its own. With `pointer`, that is what is copied,
    /// translated by its target at `begin`.
    Private,
    /// `base` is a value that the kernel gets as it is.
    Literal,
    /// A strided section for `target update`, which lies within the item's bytes. If it has none,
    /// it is empty or its end is not known, and it starts no lower than `begin`.
    Strided(&'a Selection),
}

/// One list item.
#[derive(Clone, Copy, Debug)]
pub struct MapItem<'a> {
    /// What to do with it.
    pub kind: ItemKind<'a>,
    /// Its clause.
    pub flags: MapFlags,
    /// The address that the program indexes from: `p` in `p[2:3]`.
    pub base: HostAddr,
    /// Its first byte: `&p[2]`.
    pub begin: HostAddr,
    /// Its length in bytes.
    pub len: usize,
    /// A pointer that holds `base`, and whose device copy should point to the device's data.
    pub pointer: Option<HostAddr>,
    /// Its name.
    pub name: VariableName<'a>,
}

impl<'a> MapItem<'a> {
    /// The item as events show it.
    pub(crate) fn describe(&self) -> Item<'a> {
        let clause = match (self.kind, self.has(MapFlags::TO), self.has(MapFlags::FROM)) {
            (ItemKind::Literal, ..) => Clause::ByValue,
            (ItemKind::Strided(_), ..) => Clause::Strided,
            (ItemKind::Private, ..) => Clause::Private,
            (ItemKind::Attach | ItemKind::Capture, ..) => Clause::Attach,
            (ItemKind::Expanded, ..) => Clause::Mapper,
            (ItemKind::Storage, true, true) => Clause::ToFrom,
            (ItemKind::Storage, true, false) => Clause::To,
            (ItemKind::Storage, false, true) => Clause::From,
            (ItemKind::Storage, ..) if self.has(MapFlags::DELETE) => Clause::Delete,
            (ItemKind::Storage, ..) => Clause::Alloc,
        };
        let Self { base, begin, len, name, .. } = *self;
        Item { clause, base, begin, len, name, returns_address: self.has(MapFlags::RETURN) }
    }

    pub(crate) fn end(&self) -> HostAddr {
        self.begin + self.len
    }

    pub(crate) fn has(&self, flags: MapFlags) -> bool {
        self.flags.contains(flags)
    }

    /// Whether the kernel gets memory of its own for it.
    pub(crate) fn is_private(&self) -> bool {
        matches!(self.kind, ItemKind::Private) && self.len > 0
    }

    /// Whether the kernel gets the value of one of the program's pointers for it.
    pub(crate) fn is_pointer(&self) -> bool {
        self.has(MapFlags::POINTER) || matches!(self.kind, ItemKind::Storage) && self.len == 0
    }

    /// Whether it counts as a reference to its mapping. A bare `use_device_ptr` only asks.
    pub(crate) fn is_counted(&self) -> bool {
        matches!(self.kind, ItemKind::Storage) && !(self.len == 0 && self.has(MapFlags::RETURN))
    }
}

/// One execution of a construct.
#[derive(Clone, Copy, Debug)]
pub struct Construct<'a> {
    pub(crate) device: i64,
    pub(crate) site: Site<'a>,
    pub(crate) items: &'a [MapItem<'a>],
    pub(crate) convention: Convention,
}

impl<'a> Construct<'a> {
    /// A construct for the device with this number; -1 and the device count mean the host.
    ///
    /// # Safety
    /// While it runs, the host memory that its items name must be valid for the copies that their
    /// flags ask for, and each `pointer` must be readable. No item may wrap around the end of
    /// memory. A kernel that it launches must be safe to run with these items.
    pub unsafe fn new(device: i64, site: Site<'a>, items: &'a [MapItem<'a>]) -> Self {
        Self { device, site, items, convention: Convention::default() }
    }

    /// The same construct, for a kernel that takes its arguments in this way.
    ///
    /// # Safety
    /// Its kernel must do so.
    pub unsafe fn with_convention(self, convention: Convention) -> Self {
        Self { convention, ..self }
    }
}
