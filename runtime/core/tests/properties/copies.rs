//! Rectangular copies, strided updates and fills against plain loops.

use proptest::collection::vec;
use proptest::prelude::*;
use simrun_core::*;
use simrun_plugin_api::{DeviceAddr, HostAddr, MemoryKind};
use simrun_test_support::fake::*;

const HOST: i64 = 2;

/// Two devices, which can copy rows, copy to each other and fill, or leave that to the core.
fn rig(has_extras: bool) -> Rig {
    Rig::new(Machine { has_extras, ..machine(2) }, MANDATORY).with_main()
}

/// Bytes that differ from their neighbours, and from those with another `salt`.
fn pattern(len: usize, salt: u8) -> Vec<u8> {
    (0..len).map(|index| (index % 127) as u8 * 2 + salt).collect()
}

/// The fake device's memory is this process's, so the tests reach it without the runtime.
fn bytes<'a>(address: usize, len: usize) -> &'a mut [u8] {
    // SAFETY: callers name an allocation that outlives the result.
    unsafe { std::slice::from_raw_parts_mut(HostAddr(address).as_ptr(), len) }
}

/// The address of `contents`, or of a copy of them on a device.
fn place(rig: &Rig, device: i64, contents: &mut [u8]) -> usize {
    let Some(copy) = rig.runtime.allocate(device, MemoryKind::Device, contents.len()).unwrap()
    else {
        return HostAddr::from_ptr(contents.as_mut_ptr()).0;
    };
    bytes(copy.0, contents.len()).copy_from_slice(contents);
    copy.0
}

/// The first index, the count and the step in one dimension of an array, and its size.
#[derive(Clone, Copy, Debug)]
struct Axis {
    start: usize,
    count: usize,
    step: usize,
    size: usize,
}

impl Axis {
    fn new(start: usize, count: usize, step: usize, spare: usize) -> Self {
        Self { start, count, step, size: start + count.max(1) * step + 1 - step + spare }
    }
}

/// The offset of each selected byte, and the size of the array.
fn selected(axes: &[Axis], element: usize) -> (Vec<usize>, usize) {
    let mut indices = vec![0];
    for Axis { start, count, step, size } in axes {
        let inner =
            |outer: usize| (0..*count).map(move |index| outer * size + start + index * step);
        indices = indices.into_iter().flat_map(inner).collect();
    }
    let offsets = indices.into_iter().flat_map(|index| index * element..(index + 1) * element);
    (offsets.collect(), element * axes.iter().map(|axis| axis.size).product::<usize>())
}

fn count() -> impl Strategy<Value = usize> {
    prop_oneof![1 => Just(0), 30 => 1..4usize]
}

proptest! {
    #![proptest_config(simrun_test_support::model::config(500))]

    #[test]
    fn a_rectangle_is_copied_between_any_two_places(
        has_extras: bool,
        devices in [0..=HOST, 0..=HOST],
        element in 1..6usize,
        shape in vec((count(), [0..2usize, 0..2], [0..2usize, 0..2]), 1..5),
    ) {
        let rig = rig(has_extras);
        let [from, to] = [0, 1].map(|side| {
            let axis = |(count, start, spare): &(_, [_; 2], [_; 2])| {
                Axis::new(start[side], *count, 1, spare[side])
            };
            shape.iter().map(axis).collect::<Vec<_>>()
        });
        let [(read, from_len), (written, to_len)] = [&from, &to].map(|it| selected(it, element));
        let (mut source, mut destination) = (pattern(from_len, 0), pattern(to_len, 1));
        let mut expected = destination.clone();
        written.into_iter().zip(read).for_each(|(to, from)| expected[to] = source[from]);

        let column = |axes: &[Axis], field: fn(&Axis) -> usize| axes.iter().map(field).collect();
        let columns: [[Vec<_>; 2]; 2] =
            [&from, &to].map(|axes| [column(axes, |it| it.start), column(axes, |it| it.size)]);
        let sides = columns.each_ref().map(|[offsets, dimensions]| RectSide { offsets, dimensions });
        let rect = Rect::new(element, &column(&from, |it| it.count), &sides[0], &sides[1]).unwrap();
        let ends = [place(&rig, devices[0], &mut source), place(&rig, devices[1], &mut destination)];
        // SAFETY: both arrays are alive, and as large as their dimensions say.
        let [from, to] = [0, 1].map(|side| unsafe { Location::new(devices[side], ends[side]) });
        rig.runtime.copy(from, to, &rect).unwrap();
        prop_assert_eq!(bytes(ends[1], to_len), &expected[..]);
    }

    #[test]
    fn a_strided_update_copies_the_mapped_part_of_its_section(
        has_extras: bool,
        to_device: bool,
        element in prop::sample::select(vec![1, 4, 8, 12]),
        axes in vec(
            (0..3usize, count(), 1..4usize, 0..3usize).prop_map(|it| Axis::new(it.0, it.1, it.2, it.3)),
            1..4,
        ),
        unmapped_eighths in prop_oneof![Just(0), 0..8usize],
    ) {
        let rig = rig(has_extras);
        let (offsets, len) = selected(&axes, element);
        let mapped = len - len * unmapped_eighths / 8;
        let mut host = pattern(len, 0);
        let base = HostAddr::from_ptr(host.as_mut_ptr());
        let whole = MapItem { base, begin: base, len: mapped, ..map(&[], MapFlags::empty()) };
        rig.enter(&[whole]).unwrap();
        let device = bytes(rig.runtime.mapped_address(0, base).unwrap().unwrap().0, mapped);
        device.copy_from_slice(&pattern(mapped, 1));

        let mut expected = [host.clone(), device.to_vec()];
        for offset in offsets.into_iter().filter(|offset| *offset < mapped) {
            expected[usize::from(to_device)][offset] = expected[usize::from(!to_device)][offset];
        }
        let (mut dimensions, mut unit, mut begin) = (Vec::new(), element, base);
        for &Axis { start, count, step, size } in axes.iter().rev() {
            dimensions.insert(0, (count, unit * step));
            begin = begin + start * unit;
            unit *= size;
        }
        let selection = Selection::Known(Section::new(begin, element, &dimensions).unwrap());
        let kind = ItemKind::Strided(&selection);
        let flags = if to_device { MapFlags::TO } else { MapFlags::FROM };
        rig.runtime.update(&construct(0, &[MapItem { kind, flags, len, ..whole }])).unwrap();
        prop_assert_eq!([host, device.to_vec()], expected);
        prop_assert_eq!(rig.warnings(), [""; 0]);
    }

    #[test]
    fn a_fill_writes_its_bytes_alone(has_extras: bool, byte: u8, start in 0..20usize, len in 1..3000usize) {
        let (rig, mut expected) = (rig(has_extras), pattern(start + len + 20, 0));
        let buffer = place(&rig, 0, &mut expected);
        rig.runtime.fill(0, DeviceAddr(buffer + start), byte, len).unwrap();
        expected[start..start + len].fill(byte);
        prop_assert_eq!(bytes(buffer, expected.len()), &expected[..]);
    }
}
