//! What one executable or shared library offers for offloading.

use simrun_image::Target;
use simrun_plugin_api::{HostAddr, Requirements};

use simrun_sys::sync::{ReadGuard, RwLock, rank};

/// What a symbol of an image stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// A kernel; the host address identifies its region.
    Kernel,
    /// A `declare target` variable.
    Variable,
    /// The pointer through which kernels reach a `link` variable, or any `declare target`
    /// variable under unified shared memory. The host's pointer holds this address.
    Reference(HostAddr),
    /// A variable that holds the device's address for the host function.
    IndirectFunction,
    /// A variable that points to the device's version of the host's table of virtual functions.
    VirtualTable,
}

/// Something on the host that has a counterpart in each image.
#[derive(Clone, Debug)]
pub struct Symbol {
    /// What it is.
    pub kind: SymbolKind,
    /// The counterpart's name.
    pub name: String,
    /// Its address on the host.
    pub host: HostAddr,
    /// Its size on the host.
    pub size: usize,
}

/// The images of an executable or shared library, one for each architecture, and their symbols.
pub struct Library {
    pub(crate) origin: String,
    pub(crate) symbols: Vec<Symbol>,
    pub(crate) requirements: Requirements,
    images: RwLock<Vec<&'static [u8]>, { rank::IMAGES }>,
}

impl Library {
    /// A library at the path `origin`. Its images are not read once it is unregistered.
    pub fn new(
        origin: String,
        images: Vec<&'static [u8]>,
        symbols: Vec<Symbol>,
        requirements: Requirements,
    ) -> Self {
        Self { origin, symbols, requirements, images: RwLock::new(images) }
    }

    /// The images, which stay in memory while the guard lives. None are left after `withdraw`.
    pub(crate) fn images(&self) -> ReadGuard<'_, Vec<&'static [u8]>, { rank::IMAGES }> {
        self.images.read()
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.images.is_free()
    }

    pub(crate) fn withdraw(&self) {
        self.images.write().clear();
    }

    /// The architectures of the images, for messages.
    pub(crate) fn targets(&self) -> String {
        let images = self.images();
        let names: Vec<_> = images.iter().map(|image| Target::of(image).to_string()).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// The compiler records `requires` only beside other entries, so a library without any says
    /// nothing about what the program needs.
    pub(crate) fn states_requirements(&self) -> bool {
        !self.symbols.is_empty() || !self.requirements.is_empty()
    }
}
