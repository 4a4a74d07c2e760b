//! The host's memory and a device's.

use std::collections::BTreeSet;
use std::ops::Range;

/// The size of memory.
pub const WORDS: usize = 24;
pub(crate) const POINTER_EVERY: usize = 6;

/// Whether a word may hold a pointer. Kernels leave those alone.
pub fn is_pointer(word: usize) -> bool {
    word.is_multiple_of(POINTER_EVERY)
}

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    /// Anything.
    Undefined,
    /// This number.
    Is(u64),
    /// The device's address for this word, just attached.
    AddressOf(usize),
}

/// Words that are present on the device.
#[derive(Clone, Debug, Default)]
pub struct Mapping {
    /// Which they are.
    pub words: Range<usize>,
    /// Its reference count.
    pub count: u64,
    /// Its `ompx_hold` count.
    pub holds: u32,
    /// Whether it comes from `omp_target_associate_ptr`, and so has an infinite count.
    pub is_associated: bool,
    /// The first words of the mappings that keep it alive because it stores the pointer to them.
    pub(crate) kept_by: BTreeSet<usize>,
    pub(crate) attached: BTreeSet<usize>,
}

/// All that a program can see.
#[derive(Clone, Debug)]
pub struct Model {
    /// The host's words.
    pub host: [Value; WORDS],
    /// The device's words. Those that are not mapped are undefined.
    pub device: [Value; WORDS],
    /// The mappings, in order.
    pub mappings: Vec<Mapping>,
}

impl Default for Model {
    /// Each word holds its index, and nothing is mapped.
    fn default() -> Self {
        let host = std::array::from_fn(|word| Value::Is(word as u64));
        Self { host, device: [Value::Undefined; _], mappings: Vec::new() }
    }
}

/// The words that an item touches: a pointer touches the one that it points to.
fn touched(words: &Range<usize>) -> Range<usize> {
    words.start..words.end.max(words.start + 1)
}

impl Mapping {
    pub(crate) fn meets(&self, words: &Range<usize>) -> bool {
        touched(words).any(|word| self.words.contains(&word))
    }

    pub(crate) fn covers(&self, words: &Range<usize>) -> bool {
        touched(words).all(|word| self.words.contains(&word))
    }

    pub(crate) fn is_finished(&self) -> bool {
        !self.is_associated && self.count == 0 && self.holds == 0 && self.kept_by.is_empty()
    }
}

impl Model {
    /// The mapping that holds a word.
    pub fn mapping_of(&self, word: usize) -> Option<&Mapping> {
        self.mappings.iter().find(|mapping| mapping.words.contains(&word))
    }

    /// The mappings that share a word with an item.
    pub fn meeting(&self, words: &Range<usize>) -> impl Iterator<Item = &Mapping> {
        self.mappings.iter().filter(|mapping| mapping.meets(words))
    }

    pub(crate) fn mapping_mut(&mut self, word: usize) -> Option<&mut Mapping> {
        self.mappings.iter_mut().find(|mapping| mapping.words.contains(&word))
    }

    pub(crate) fn add(&mut self, mapping: Mapping) {
        self.mappings.push(mapping);
        self.mappings.sort_by_key(|mapping| mapping.words.start);
    }

    pub(crate) fn remove(&mut self, start: usize) {
        for gone in self.mappings.extract_if(.., |mapping| mapping.words.start == start) {
            self.device[gone.words].fill(Value::Undefined);
        }
        self.mappings.iter_mut().for_each(|mapping| _ = mapping.kept_by.remove(&start));
    }

    /// Copies the mapped words of a range, but never an attached pointer.
    pub(crate) fn copy(&mut self, words: Range<usize>, to_device: bool) {
        for word in words {
            match self.mapping_of(word) {
                Some(mapping) if mapping.attached.contains(&word) => {}
                Some(_) if to_device => self.device[word] = self.host[word],
                Some(_) => self.host[word] = self.device[word],
                None => {}
            }
        }
    }

    /// A step towards `intended` has failed: the table stays, and its copies may have been made.
    pub fn interrupt(&mut self, intended: &Self) {
        for word in 0..WORDS {
            if self.host[word] != intended.host[word] {
                self.host[word] = Value::Undefined;
            }
            if self.device[word] != intended.device[word] && intended.mapping_of(word).is_some() {
                self.device[word] = Value::Undefined;
            }
        }
    }
}
