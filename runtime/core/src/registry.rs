//! The executables and libraries that have device code, in the order of their registration.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use simrun_image::Target;
use simrun_plugin_api::{HostAddr, Requirements};
use simrun_sys::sync::{AtomicU64, Mutex, Ordering, ReadGuard, RwLock, rank};

use crate::{Cause, Result};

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

/// A library's place in the order of registration, from 1. Never used twice.
pub(crate) type Sequence = u64;

#[derive(Clone, Default)]
struct State {
    libraries: BTreeMap<Sequence, Arc<Library>>,
    by_key: FxHashMap<HostAddr, Sequence>,
    /// What started devices were told. It can no longer change.
    promised: Option<Requirements>,
}

impl State {
    fn first_with_requirements(&self) -> Option<&Arc<Library>> {
        self.libraries.values().find(|library| library.states_requirements())
    }

    fn check_requirements(&self, library: &Library) -> Result<()> {
        let (other, theirs) = match (self.first_with_requirements(), self.promised) {
            (Some(first), _) => (first.origin.as_str(), first.requirements),
            (None, Some(promised)) => ("the code for which a device has already started", promised),
            (None, None) => return Ok(()),
        };
        // This clause alone may differ between the parts of a program.
        let differing = (theirs ^ library.requirements) - Requirements::DYNAMIC_ALLOCATORS;
        let Some((clause, flag)) = differing.iter_names().next() else { return Ok(()) };
        let (with, without) = if theirs.contains(flag) {
            (other, &*library.origin)
        } else {
            (&*library.origin, other)
        };
        let clause = clause.to_lowercase();
        Err(Cause::Requirements(format!("{with} requires {clause}, and {without} does not")).into())
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    state: Mutex<State, { rank::RUNTIME }>,
    latest: AtomicU64,
}

impl Registry {
    /// Adds a library under a key of the caller's, unless that key is registered already.
    pub(crate) fn add(&self, key: HostAddr, library: Arc<Library>) -> Result<()> {
        let mut state = self.state.lock();
        if state.by_key.contains_key(&key) {
            return Ok(());
        }
        if library.states_requirements() {
            state.check_requirements(&library)?;
        }
        let sequence = self.latest.load(Ordering::Relaxed) + 1;
        state.libraries.insert(sequence, library);
        state.by_key.insert(key, sequence);
        self.latest.store(sequence, Ordering::Release);
        Ok(())
    }

    pub(crate) fn remove(&self, key: HostAddr) -> Option<(Sequence, Arc<Library>)> {
        let mut state = self.state.lock();
        let sequence = state.by_key.remove(&key)?;
        state.libraries.remove_entry(&sequence)
    }

    /// Another registry with the same libraries.
    pub(crate) fn duplicate(&self) -> Self {
        let (copy, state) = (Self::default(), self.state.lock().clone());
        *copy.state.lock() = state;
        copy.latest.store(self.latest(), Ordering::Release);
        copy
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.state.is_free_and(|state| state.libraries.values().all(|it| it.is_at_rest()))
    }

    /// The sequence of the latest registration, which lets callers skip `after` without a lock.
    pub(crate) fn latest(&self) -> Sequence {
        self.latest.load(Ordering::Acquire)
    }

    /// The libraries registered after `sequence`, in order, and the sequence that they reach.
    pub(crate) fn after(&self, sequence: Sequence) -> (Vec<(Sequence, Arc<Library>)>, Sequence) {
        let state = self.state.lock();
        let later = state.libraries.range(sequence + 1..);
        (later.map(|(sequence, library)| (*sequence, library.clone())).collect(), self.latest())
    }

    /// The requirements to tell a starting device. Later libraries must agree with them.
    pub(crate) fn promise_requirements(&self) -> Requirements {
        let mut state = self.state.lock();
        let stated = state.first_with_requirements().map(|library| library.requirements);
        *state.promised.get_or_insert(stated.unwrap_or_default())
    }
}
