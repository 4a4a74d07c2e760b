//! Sequences of constructs as the compiler's arrays, with any map types, sizes, records and mappers.
//!
//! Only their addresses are kept inside one object. The fake device checks every copy and free.
//! Mappings must never overlap, the object's surroundings must not change, and no memory may leak.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use arbitrary::{Result, Unstructured};
use simrun_core::{Directive, MappingView};
use simrun_decode::{Components, Dimension, Items, MapArrays, Mapper, RawItem, Selections};
use simrun_plugin_api::{HostAddr, Requirements};
use simrun_test_support::fake::Machine;
use simrun_test_support::fake::{MAIN, MANDATORY, Rig, construct, machine, symbol};

/// Items start in the first 256 bytes of the object, and have at most 255.
const OBJECT: usize = 512;
const MARGIN: usize = 256;
const UNTOUCHED: u8 = 0x5a;
const NON_CONTIG: u64 = 1 << 44;
const NAMES: [&CStr; 8] = [
    c"",
    c";a[1:2:2][0:k:3];f.c;1;1;;",
    c";]a[[::9]0:0:0];;;;;",
    c";\xff;;",
    c";a[1:2:(1 + 1)];f.c;1;1;;",
    c";a[0][i:n:k][1::k];f.c;1;1;;",
    c";/f.f90;a(2:4,i,:);1;1;;",
    c";/f.f90;a(2:3);1;1;;",
];

/// More than the decoder can look at.
type Records = Box<[Dimension; 34]>;

thread_local! {
    /// What the mapper pushes.
    static COMPONENTS: Cell<Vec<RawItem>> = const { Cell::new(Vec::new()) };
}

unsafe extern "C" fn mapper(
    handle: *mut Components,
    _base: HostAddr,
    _begin: HostAddr,
    _size: i64,
    _bits: u64,
    _name: *const c_char,
) {
    // SAFETY: the decoder passes its own list.
    unsafe { (*handle).extend(COMPONENTS.take()) };
}

struct Source<'a> {
    bytes: Unstructured<'a>,
    object: HostAddr,
    records: Vec<Records>,
}

impl Source<'_> {
    fn byte(&mut self) -> Result<usize> {
        self.bytes.arbitrary::<u8>().map(usize::from)
    }

    fn item(&mut self) -> Result<RawItem> {
        let (base, mut begin) = (self.object + self.byte()?, self.object + self.byte()?);
        let (mut size, options) = (self.byte()? as i64, self.byte()?);
        let mut bits = u64::from(self.bytes.arbitrary::<u16>()?) | (options as u64 & 3) << 48;
        if options & 0x1c == 0x1c {
            size += i64::MIN;
        }
        if options & 0x20 != 0 {
            // Only these bits go with records, whose address takes the place of the data's.
            bits = bits & 0x3_0000_0000_1013 | NON_CONTIG;
            begin = self.section()?;
        }
        let name = NAMES[options >> 6 | options & 4];
        Ok(RawItem { base, begin, size, bits, name: name.as_ptr() })
    }

    fn section(&mut self) -> Result<HostAddr> {
        let mut records = Box::new([Dimension { start: 0, count: 0, stride: 0 }; _]);
        for record in &mut records[..4] {
            let [start, stride] = [self.byte()?, self.byte()?].map(|byte| match byte {
                0xf0.. => usize::MAX >> (byte & 0xf),
                small => small,
            });
            *record = Dimension { start, count: self.byte()? % 8, stride };
        }
        let address = HostAddr::from_ptr(records.as_ptr());
        self.records.push(records);
        Ok(address)
    }

    fn items(&mut self, most: usize) -> Result<Vec<RawItem>> {
        (0..self.byte()? % (most + 1)).map(|_| self.item()).collect()
    }

    fn run_construct(&mut self, rig: &Rig) -> Result<()> {
        use Directive::*;
        let directive = [Target, EnterData, ExitData, Update][self.byte()? % 4];
        let (with_mapper, raw) = (self.byte()?, self.items(7)?);
        COMPONENTS.set(if with_mapper == 0 { Vec::new() } else { self.items(3)? });
        let mappers: Vec<_> = (0..8)
            .map(|index| (with_mapper >> index & 1 == 1).then_some(mapper as Mapper))
            .collect();
        let (mut bases, begins, sizes, types, names): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            raw.iter()
                .map(|item| (item.base, item.begin, item.size, item.bits, item.name))
                .collect();
        let arrays = MapArrays {
            bases: bases.as_mut_ptr(),
            begins: begins.as_ptr(),
            sizes: sizes.as_ptr(),
            types: types.as_ptr(),
            names: names.as_ptr(),
            mappers: mappers.as_ptr(),
        };
        let mut selections = Selections::default();
        let mut items = Items::new();
        // SAFETY: each array is whole, and each item lies in the object.
        let decoded =
            unsafe { arrays.decode(raw.len(), directive, Vec::new, &mut selections, &mut items) };
        let before = rig.state();
        let outcome = decoded.and_then(|()| match directive {
            Target => rig.target(0, &items),
            EnterData => rig.enter(&items),
            ExitData => rig.exit(&items),
            Update => rig.runtime.update(&construct(0, &items)),
        });
        if let Err(error) = outcome {
            assert_eq!(rig.state(), before, "the table changed, although: {error}");
        }
        Ok(())
    }
}

/// Panics if the input breaks a promise.
pub fn run(input: &[u8]) {
    let Some((&options, rest)) = input.split_first() else { return };
    let (has_events, has_extras) = (options & 1 != 0, options & 2 != 0);
    let rig = Rig::new(Machine { has_events, has_extras, ..machine(1) }, MANDATORY);
    let mut requirements = Requirements::empty();
    requirements.set(Requirements::UNIFIED_SHARED_MEMORY, options & 4 != 0);
    let kernels = vec![symbol(simrun_core::SymbolKind::Kernel, MAIN)];
    let main = simrun_core::Library::new("main".into(), vec![b"fake"], kernels, requirements);
    rig.runtime.register(MAIN, main).expect("it is the only library");

    // Aligned, since the alignment of device memory follows the host's.
    #[repr(align(1024))]
    struct Memory([u8; MARGIN + OBJECT + MARGIN]);
    let mut memory = Memory([UNTOUCHED; _]);
    let object = HostAddr::from_ptr(memory.0.as_mut_ptr()) + MARGIN;
    for at in (0..OBJECT).step_by(8) {
        // SAFETY: it lies in the object, which so becomes pointers into itself.
        unsafe { (object + at).as_ptr::<HostAddr>().write(object + at * 5 % 256) };
    }

    let mut source = Source { bytes: Unstructured::new(rest), object, records: Vec::new() };
    crate::in_proportion(input, || {
        while !source.bytes.is_empty() && source.run_construct(&rig).is_ok() {
            check_table(&rig);
        }
    });
    let mut margins = memory.0[..MARGIN].iter().chain(&memory.0[MARGIN + OBJECT..]);
    assert!(margins.all(|byte| *byte == UNTOUCHED), "a copy left its item");
}

fn check_table(rig: &Rig) {
    let mut end = HostAddr::NULL;
    rig.runtime.visit_mappings(0, |MappingView { host, device, len, .. }| {
        assert!(end <= host && len > 0, "mappings overlap");
        rig.machine.assert_live(device, len);
        end = host + len;
    });
    let (mappings, allocations, events) = rig.state();
    assert_eq!((allocations, events), (mappings.len(), 0), "something leaks");
    assert!(rig.machine.queues.lock().unwrap().is_empty(), "a queue was not synced");
}

/// The map types that clang gives the project's programs, each entered, updated and left.
pub fn seeds() -> Vec<Vec<u8>> {
    let array: &[u8] = &[1, 0, 0, 64, 0, 0x23, 0];
    let struct_and_pointee: &[u8] = &[2, 0, 0, 16, 0, 0x20, 0, 8, 40, 32, 1, 0x13, 0];
    let attached: &[u8] = &[3, 0, 0, 16, 0, 0x23, 0, 40, 40, 32, 0, 3, 0, 8, 40, 8, 0, 0, 0x40];
    let strided: &[u8] = &[1, 0, 0, 3, 0x60, 1, 0, 1, 32, 2, 0, 8, 2, 0, 4, 1, 0, 0, 0];
    let program = |items: &[u8]| {
        let constructs = [(1, items), (0, items), (3, strided), (2, items)];
        let bytes = constructs.map(|(directive, items)| [&[directive, 0], items].concat());
        [vec![0], bytes.concat()].concat()
    };
    [array, struct_and_pointee, attached].map(program).into()
}
