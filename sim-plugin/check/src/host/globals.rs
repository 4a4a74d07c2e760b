//! `declare target` variables, which the host may change before any device has started.

use std::collections::BTreeMap;
use std::sync::Mutex;

use simrun_sys::PAGE;

use crate::lock;
use crate::pair::{Pair, read_host};
use crate::state::HOST_NEWER;

/// A variable's first value: the offset and bytes of each of its pages that is not all zeros.
type Initial = BTreeMap<usize, Vec<u8>>;

/// By address: the length and first value of each.
static DECLARED: Mutex<BTreeMap<usize, (usize, Initial)>> = Mutex::new(BTreeMap::new());

fn for_each_page(host: usize, len: usize, mut visit: impl FnMut(usize, &[u8])) {
    let mut buffer = [0; PAGE];
    for offset in (0..len).step_by(PAGE) {
        read_host(host + offset, &mut buffer[..PAGE.min(len - offset)])
            .inspect(|it| visit(offset, it));
    }
}

pub fn declare(host: usize, len: usize) {
    let mut initial = Initial::new();
    for_each_page(host, len, |offset, bytes| {
        if bytes.iter().any(|byte| *byte != 0) {
            initial.insert(offset, bytes.to_vec());
        }
    });
    lock(&DECLARED).insert(host, (len, initial));
}

/// Takes the values that constructors have left as the first ones: devices run those too.
pub fn redeclare_all() {
    let all: Vec<_> = lock(&DECLARED).iter().map(|(host, (len, _))| (*host, *len)).collect();
    all.into_iter().for_each(|(host, len)| declare(host, len));
}

pub fn is_declared(host: usize) -> bool {
    lock(&DECLARED).contains_key(&host)
}

/// Marks the words that the host has changed, while the device's still have their first value.
pub fn mark_changes(pair: &Pair, view: usize) {
    const WORD: usize = 8;
    let declared = lock(&DECLARED);
    let Some((_, initial)) = declared.get(&pair.host.start) else { return };
    for_each_page(pair.host.start, pair.host.len(), |offset, now| {
        let first = initial.get(&offset).map_or(&[0; PAGE][..now.len()], Vec::as_slice);
        // SAFETY: the view lasts as long as the mapping.
        let device = unsafe { std::slice::from_raw_parts((view + offset) as *const u8, now.len()) };
        for at in (0..now.len().min(first.len())).filter(|at| now[*at] != first[*at]) {
            let word = at / WORD * WORD..(at / WORD * WORD + WORD).min(now.len());
            if device.get(word.clone()) == first.get(word) {
                let byte = pair.host.start + offset + at;
                pair.change(&(byte..byte + 1), 0, HOST_NEWER);
            }
        }
    });
}
