//! What each construct does. One that is a mistake changes nothing.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Attach, Item, Mapping, Model, Value};

/// The program breaks a rule: `present` data is absent, or an item extends a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mistake;

impl Model {
    fn check_present(&self, items: &[Item]) -> Result<(), Mistake> {
        let is_whole = |item: &Item| self.mappings.iter().any(|it| it.covers(&item.words));
        let is_met = items.iter().all(|item| !item.modifiers.present || is_whole(item));
        if is_met { Ok(()) } else { Err(Mistake) }
    }

    /// The start of `target`, where `is_region`, or else `target enter data`.
    pub fn enter(&mut self, items: &[Item], is_region: bool) -> Result<(), Mistake> {
        self.check_present(items)?;
        let before = self.clone();
        let is_new = |word: usize| before.mapping_of(word).is_none();
        let extends = |item: &Item| {
            !item.modifiers.implicit
                && before.meeting(&item.words).any(|it| !it.covers(&item.words))
        };
        if items.iter().any(extends) {
            return Err(Mistake);
        }

        let absent = |item: &&Item| before.meeting(&item.words).next().is_none();
        for item in items.iter().filter(absent).filter(|item| !item.words.is_empty()) {
            let mut words = item.words.clone();
            for part in self.mappings.extract_if(.., |mapping| mapping.meets(&item.words)) {
                words = words.start.min(part.words.start)..words.end.max(part.words.end);
            }
            self.add(Mapping { words, ..Mapping::default() });
        }
        // The mapping of each item. An implicit one that is partly present gets that part.
        let homes: Vec<Option<usize>> = (items.iter())
            .map(|item| before.meeting(&item.words).chain(self.meeting(&item.words)).next())
            .map(|mapping| mapping.map(|mapping| mapping.words.start))
            .collect();

        let counted: BTreeSet<_> = (items.iter().zip(&homes))
            .filter_map(|(item, home)| Some(((*home)?, item.modifiers.hold)))
            .collect();
        for (home, hold) in counted {
            let mapping = self.mapping_mut(home).expect("it was just found");
            mapping.holds += u32::from(hold);
            mapping.count += u64::from(!hold && !mapping.is_associated);
        }
        for (item, home) in items.iter().zip(&homes) {
            if item.modifiers.to && (item.modifiers.always || home.is_some_and(is_new)) {
                self.copy(item.words.clone(), true);
            }
        }
        for (item, home) in items.iter().zip(&homes).filter(|_| !is_region) {
            self.make_room_for_pointer(item, *home);
        }
        for (item, home) in items.iter().zip(&homes) {
            self.attach(item, *home, is_new);
        }
        Ok(())
    }

    /// clang 19 has one item for `map(p, p[0:n])`, so its pointer is mapped along with it.
    fn make_room_for_pointer(&mut self, item: &Item, home: Option<usize>) {
        if let Some(Attach { pointer, is_separate: false }) = item.attach
            && home.and_then(|home| self.mapping_of(home)).is_some_and(|it| !it.is_associated)
            && self.mapping_of(pointer).is_none()
        {
            self.add(Mapping { words: pointer..pointer + 1, ..Mapping::default() });
        }
    }

    fn attach(&mut self, item: &Item, home: Option<usize>, is_new: impl Fn(usize) -> bool) {
        let Some(Attach { pointer, is_separate }) = item.attach else { return };
        let Some(holder) = self.mapping_mut(pointer) else { return };
        match home {
            None if is_new(pointer) => self.copy(pointer..pointer + 1, true),
            Some(home)
                if !is_separate || is_new(pointer) || is_new(home) || item.modifiers.always =>
            {
                let is_counted = holder.is_associated || holder.count > 0 || holder.holds > 0;
                if !is_counted && holder.words.start != home {
                    holder.kept_by.insert(home);
                }
                holder.attached.insert(pointer);
                self.device[pointer] = Value::AddressOf(item.words.start);
            }
            _ => {}
        }
    }

    /// The end of a construct, or `target exit data`.
    pub fn exit(&mut self, items: &[Item]) -> Result<(), Mistake> {
        self.check_present(items)?;
        for mapping in &mut self.mappings {
            let naming = items.iter().filter(|item| mapping.meets(&item.words));
            let naming: Vec<_> = naming.map(|item| item.modifiers).collect();
            if naming.iter().any(|it| it.hold) {
                mapping.holds = mapping.holds.saturating_sub(1);
            }
            if naming.iter().any(|it| it.delete) {
                (mapping.count, mapping.kept_by) = Default::default();
            } else if naming.iter().any(|it| !it.hold) {
                mapping.count = mapping.count.saturating_sub(1);
            }
        }
        for item in items.iter().filter(|item| item.modifiers.from) {
            for word in item.words.clone() {
                if item.modifiers.always || self.mapping_of(word).is_some_and(Mapping::is_finished)
                {
                    self.copy(word..word + 1, false);
                }
            }
        }
        self.remove_finished();
        Ok(())
    }

    fn remove_finished(&mut self) {
        while let Some(finished) = self.mappings.iter().find(|mapping| mapping.is_finished()) {
            self.remove(finished.words.start);
        }
    }

    /// `target update`, in one direction for all items.
    pub fn update(&mut self, items: &[Item], to_device: bool) -> Result<(), Mistake> {
        let mut items = items.to_vec();
        items.retain(|item| !item.words.is_empty());
        self.check_present(&items)?;
        items.into_iter().for_each(|item| self.copy(item.words, to_device));
        Ok(())
    }

    /// `omp_target_associate_ptr`, with a new buffer.
    pub fn associate(&mut self, words: Range<usize>) -> Result<(), Mistake> {
        if words.is_empty() || self.meeting(&words).next().is_some() {
            return Err(Mistake);
        }
        self.add(Mapping { words, is_associated: true, ..Mapping::default() });
        Ok(())
    }

    /// `omp_target_disassociate_ptr`
    pub fn disassociate(&mut self, start: usize) -> Result<(), Mistake> {
        let is_free = |it: &&Mapping| it.is_associated && it.words.start == start && it.holds == 0;
        self.mapping_of(start).filter(is_free).ok_or(Mistake)?;
        self.remove(start);
        self.remove_finished();
        Ok(())
    }
}
