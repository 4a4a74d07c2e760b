//! Why a program's offload data cannot be read.

/// Something in a program's offload data that is malformed, or of an unknown interface version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    /// The entry table has a layout of this unknown version.
    #[error("its offload entries have version {0}, and Simrun knows version 1 (clang 20 to 23)")]
    EntryVersion(u16),
    /// An entry has these unknown flags.
    #[error("an offload entry has the flags {0:#x}, which clang 19 to 23 do not use")]
    EntryFlags(u32),
    /// An entry names a constructor, as only old compilers' do.
    #[error("it has the constructor entries of clang 17 and older; rebuild it with clang 19 to 23")]
    ConstructorEntry,
    /// An entry has no name, or an impossible size.
    #[error("an offload entry has no name, or reaches past the end of memory")]
    MalformedEntry,
    /// An entry for a virtual table has this size, which is too large.
    #[error("a table of virtual functions has {0} bytes, more than the limit of 1 MiB")]
    VirtualTableSize(usize),
    /// The entry table is not a whole number of entries.
    #[error("its offload entries take {len} bytes, which is no multiple of their size, {entry}")]
    TableLength {
        /// The size of the table.
        len: usize,
        /// The size of one entry.
        entry: usize,
    },
    /// The container has this unknown version.
    #[error(
        "its offload binary has version {0}, and Simrun knows versions 1 and 2 (clang 19 to 23)"
    )]
    ContainerVersion(u32),
    /// The container holds this many images, and not one.
    #[error("its offload binary holds {0} images where one belongs")]
    ContainerImages(u64),
    /// This part of the container lies past its end.
    #[error("its offload binary is cut short: the {0} lies outside it")]
    ContainerBounds(&'static str),
}
