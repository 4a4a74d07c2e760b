//! An inline check passes only what the states allow, however those change, and soon passes all of that.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use simrun_events::checker::InlineCheck;
use simrun_sys::{Mapping, PAGE};

use super::machine::World;
use crate::device::Kernels;
use crate::shadow::GRANULE;
use crate::state::{HOST_NEWER, HOST_WROTE, LIVE, UNDEFINED, WRITTEN};
use crate::summary::{LINE, OVERLAP};
use crate::*;

/// Enough storage for one array of summaries, and not for two.
const ROOMY: usize = 600 << 30;
const START: usize = 1 << 40;
const LEN: usize = 4 * LINE;

/// Whether the machine code passes an access, which has its length in a register if it `is_variable`.
fn passes(checker: &DeviceChecker<&World>, access: Access, is_variable: bool) -> bool {
    extern "C" fn fallback(address: usize, _: usize, len: usize) -> usize {
        address + len
    }
    let Access { address, len, is_write, .. } = access;
    let back = InlineCheck::CODE_BYTES;
    let check = InlineCheck {
        len: if is_variable { 0 } else { len },
        is_write,
        back: back as i32,
        code: [0; _],
    };
    let mut code = checker.machine_code(&check, (fallback as *const ()).addr()).unwrap();
    assert!(code.len() <= back);
    code.resize(back, 0xcc);
    code.extend([0x31, 0xc0, 0xc3]); // xor eax, eax; ret
    let page = Mapping::private(0, PAGE, simrun_sys::Access::Full).unwrap();
    // SAFETY: the page is this function's own, and both ways out of the code return to the caller.
    let answer = unsafe {
        (page.start() as *mut u8).copy_from(code.as_ptr(), code.len());
        assert_eq!(libc::mprotect(page.start() as _, PAGE, libc::PROT_READ | libc::PROT_EXEC), 0);
        std::mem::transmute::<usize, extern "C" fn(usize, usize) -> usize>(page.start())(
            address, len,
        )
    };
    assert!([0, fallback(address, 0, len)].contains(&answer));
    answer == 0
}

/// Offsets at and around the ends of lines.
fn offset() -> impl Strategy<Value = usize> {
    (1..4usize, -70..70isize).prop_map(|(line, by)| (line * LINE).wrapping_add_signed(by))
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_access_passes_only_if_its_states_allow_it(steps in vec(
        (
            prop::option::weighted(0.3, (offset(), select(&[1, 8, 600]), select(&[0, LIVE, WRITTEN, WRITTEN, LIVE | UNDEFINED, LIVE | HOST_NEWER, LIVE | HOST_WROTE]))),
            (offset(), select(&[1, 2, 4, 8, 16, 64, 65]), any::<bool>(), any::<bool>()),
        ),
        1..30,
    )) {
        let (world, kernels, id) = (World::with_storage(ROOMY), Kernels::new(), SpaceId::of_device(0));
        let shared = (&world).shared_memory();
        let (space, checker) = (shared.space(id), DeviceChecker::new(&shared, id, &world));
        space.add(START..START + LEN + LINE, true, WRITTEN).unwrap();
        for (launch, (change, (offset, len, is_write, is_variable))) in steps.into_iter().enumerate() {
            if let Some((offset, len, state)) = change {
                space.pieces(START + offset..START + offset + len).for_each(|mut it| it.change(|states| states.fill(state)));
            }
            kernels.note_launch(&shared, launch, 1);
            let access = Access::new(START + offset, len, is_write, 1);
            let is_fine = |it: &u8| if is_write { *it == WRITTEN } else { it & (LIVE | UNDEFINED | HOST_NEWER) == LIVE };
            let allow = |bytes| space.pieces(bytes).all(|it| it.states().iter().all(is_fine));
            let is_passed = || passes(&checker, access, is_variable || len > 16);
            prop_assert!(allow(access.bytes()) || !is_passed());
            let line = access.address / LINE * LINE;
            let is_all_fine = allow(line..line + LINE + OVERLAP) && len <= OVERLAP;
            let is_short_and_fine = allow(access.bytes()) && len <= 8 && !is_variable;
            checker.access(access);
            prop_assert!(is_passed() || !(is_all_fine || is_short_and_fine));
            prop_assert!(allow(access.bytes()) || !is_passed());
        }
    }
}

#[test]
fn memory_without_states_passes_and_recording_lets_nothing_else_pass() {
    let (world, kernels, id) = (World::with_storage(ROOMY), Kernels::new(), SpaceId::of_device(0));
    let shared = (&world).shared_memory();
    let (checker, access) =
        (DeviceChecker::new(&shared, id, &world), Access::new(START, 8, false, 1));
    shared.space(id).add(START..START + LEN, true, LIVE).unwrap();
    // The last line's summary takes in bytes that are not live, so only the access's own states pass it.
    let last = Access { address: START + LEN - 8, ..access };
    checker.access(access);
    checker.access(last);
    let outcomes = || {
        let outside = Access { address: START + GRANULE, ..access };
        [(access, false), (access, true), (last, false), (last, true), (outside, false)]
            .map(|(access, is_variable)| passes(&checker, access, is_variable))
    };
    assert_eq!(outcomes(), [true, true, true, false, true]);
    assert!(!passes(&checker, Access { address: START + GRANULE - 8, ..access }, false));
    assert!(kernels.start_recording(&shared, Duration::ZERO));
    assert_eq!(outcomes(), [false, false, false, false, true]);
    kernels.stop_recording(&shared);
    assert_eq!(outcomes(), [true, true, true, false, true]);
}

#[test]
fn a_space_without_an_array_has_summaries_but_no_inline_checks() {
    let world = World::with_storage(ROOMY);
    let shared = (&world).shared_memory();
    let check = InlineCheck { len: 8, is_write: false, back: 0, code: [0; _] };
    for (device, has_array) in [(0, true), (1, false)] {
        let id = SpaceId::of_device(device);
        let (space, checker) = (shared.space(id), DeviceChecker::new(&shared, id, &world));
        space.add(START..START + LEN, true, LIVE).unwrap();
        assert_eq!(checker.machine_code(&check, 0).is_some(), has_array);
        let is_passed = |at: usize| space.pieces(at..at + 8).all(|it| it.passes(false));
        assert!(!is_passed(START));
        checker.access(Access::new(START, 8, false, 1));
        assert!(is_passed(START) && !is_passed(START + GRANULE / 2));
    }
}

#[test]
fn no_address_makes_the_check_itself_fault() {
    let (world, id) = (World::with_storage(ROOMY), SpaceId::of_device(0));
    let checker = DeviceChecker::new(&(&world).shared_memory(), id, &world);
    for address in [0, (1 << 47) - 8, 1 << 47, 0xa5a5_a5a5_a5a5_a5a5, usize::MAX - 8] {
        assert!(passes(&checker, Access::new(address, 8, true, 1), false));
    }
}
