//! Copies of the compiler's names and sites, since a mapping can outlive the library that made it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

/// A text's number. The default stands for the empty text.
#[derive(Clone, Copy, Default)]
pub(super) struct TextId(u32);

/// Each distinct text, kept for good: a program has only so many.
#[derive(Default)]
pub(super) struct Texts {
    by_number: Vec<Arc<[u8]>>,
    numbers: FxHashMap<Arc<[u8]>, TextId>,
}

impl Texts {
    #[inline]
    pub(super) fn intern(&mut self, text: &[u8]) -> TextId {
        if text.is_empty() { TextId::default() } else { self.number(text) }
    }

    #[inline(never)]
    fn number(&mut self, text: &[u8]) -> TextId {
        self.numbers.get(text).copied().unwrap_or_else(|| {
            let copy = Arc::<[u8]>::from(text);
            self.by_number.push(copy.clone());
            *self.numbers.entry(copy).or_insert(TextId(self.by_number.len() as u32))
        })
    }

    pub(super) fn get(&self, TextId(number): TextId) -> &[u8] {
        number.checked_sub(1).map_or(&[], |index| &self.by_number[index as usize])
    }
}
