//! The layouts that differ between clang 22 and 23, with the values that each compiler emits.

use std::ffi::CString;
use std::ptr::null;

use simrun_core::{Directive, ItemKind, Section, Selection};
use simrun_decode::{Items, KernelArguments, MapArrays, Selections};
use simrun_plugin_api::{Convention, Fallback, HostAddr};

const BASE: usize = 0x10_0000;
const STRIDED_TO: u64 = 1 << 44 | 1;

/// For each section that the records can stand for, the offset of each run and their width.
fn readings(text: &str, records: &[[usize; 3]], compilers: &[u32]) -> Vec<(Vec<usize>, usize)> {
    // On the stack, something always follows the records.
    let stack = [records, &[[0; 3]]].concat();
    let name = CString::new(format!(";{text};a.c;1;1;;")).unwrap();
    let arrays = MapArrays {
        bases: &mut HostAddr(BASE),
        begins: &HostAddr(stack.as_ptr().expose_provenance()),
        sizes: &(records.len() as i64),
        types: &STRIDED_TO,
        names: &name.as_ptr(),
        mappers: null(),
    };
    let mut selections = Selections::default();
    let mut items = Items::new();
    let compilers = || compilers.to_vec();
    // SAFETY: the arrays hold one item.
    unsafe { arrays.decode(1, Directive::Update, compilers, &mut selections, &mut items) }.unwrap();
    let runs = |it: &Section| (it.runs().map(|run| run.0 - BASE).collect(), it.width());
    match items[0].kind {
        ItemKind::Strided(Selection::Known(section)) => vec![runs(section)],
        ItemKind::Strided(Selection::Unclear { candidates, .. }) => {
            candidates.iter().map(runs).collect()
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_last_record_tells_offsets_from_indices() {
    // `double a[10][20]`
    let (text, expected) = ("a[1:2][2:2:3]", [(vec![176, 200, 336, 360], 8)]);
    assert_eq!(readings(text, &[[1, 2, 160], [2, 2, 24], [0, 1, 8]], &[]), expected);
    assert_eq!(readings("unknown", &[[160, 2, 160], [16, 2, 24], [0, 8, 1]], &[]), expected);
    // This column looks like an element of clang 22.
    let records = [[160, 2, 320], [16, 1, 8], [0, 8, 1]];
    assert_eq!(readings("a[1:2:k][2]", &records, &[]), [(vec![176, 496], 8)]);
    // `int *p`
    assert_eq!(readings("p[3:2:2]", &[[12, 2, 8], [0, 4, 1]], &[]), [(vec![12, 20], 4)]);
}

#[test]
fn an_unknown_outer_step_leaves_each_row_size_that_holds_the_section() {
    // `int a[4][8]`, where `k` is 2
    let records = [[1, 2, 64], [0, 3, 4], [0, 1, 4]];
    let expected = [16, 32, 64].map(|row| (vec![row, row + 64], 12));
    assert_eq!(readings("a[1:2:k][0:3]", &records, &[]), expected);
}

#[test]
fn for_single_bytes_the_text_or_the_images_tell() {
    // `char c[40][20]`: `c[1:2][2:4]` from clang 23, and `c[20:2][2:4]` from clang 22.
    let records = [[20, 2, 20], [2, 4, 1], [0, 1, 1]];
    let both = [(vec![22, 42], 4), (vec![402, 422], 4)];
    let (new, old) = both.split_at(1);
    assert_eq!(readings("c[1:2][2:4]", &records, &[]), new);
    assert_eq!(readings("c[20:2][2:4]", &records, &[]), old);
    assert_eq!(readings("c[i:2][2:4]", &records, &[23]), new);
    assert_eq!(readings("c[i:2][2:4]", &records, &[19, 22]), old);
    assert_eq!(readings("c[i:2][2:4]", &records, &[22, 23]), both);
    assert_eq!(readings("c[i:2][2:4]", &records, &[]), both);
    // No row is as short as one byte.
    assert_eq!(readings("c[i:2][2:4]", &[[1, 2, 20], [2, 4, 1], [0, 1, 1]], &[]), new);
}

#[test]
fn version_5_counts_the_launch_environment_as_an_item() {
    let decoded = |version: u64| {
        let mut words = [0; 13];
        words[0] = 4 << 32 | version;
        // SAFETY: the words have the size of the structure.
        let arguments = unsafe { KernelArguments::checked(words.as_ptr().cast()) };
        arguments.ok().map(|arguments| (arguments.count(), arguments.convention()))
    };
    assert_eq!(decoded(3), Some((4, Convention::EnvironmentFirst)));
    assert_eq!(decoded(5), Some((3, Convention::EnvironmentLast)));
    assert_eq!([2, 4, 6].map(decoded), [None; 3]);
}

#[test]
fn only_version_5_has_a_fallback_for_shared_memory() {
    let fallback = |version: u64, bits: u64| {
        let mut words = [0; 13];
        (words[0], words[8]) = (version, bits << 2 | 1);
        // SAFETY: the words have the size of the structure.
        unsafe { KernelArguments::checked(words.as_ptr().cast()) }.unwrap().size().fallback
    };
    let all = [Fallback::Abort, Fallback::Null, Fallback::DefaultMemory];
    assert_eq!([0, 1, 2].map(|bits| fallback(5, bits)), all);
    assert_eq!(fallback(3, 2), Fallback::Abort);
}
