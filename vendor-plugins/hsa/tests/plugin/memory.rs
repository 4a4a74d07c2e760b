//! How copies and fills reach the driver. The contract suite checks what they do to memory.

use simrun_plugin_api::*;

use crate::rig::*;

const MIB: usize = 1 << 20;

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..=250).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Copies bytes to the device and back, and returns the copies that the driver saw.
fn round_trip(rig: &Rig, bytes: &[u8]) -> Vec<String> {
    let before = rig.driver.report().copies.len();
    let (buffer, mut queue) = (rig.buffer(bytes.len()), Queue::IDLE);
    rig.upload(&mut queue, bytes, buffer).unwrap();
    rig.sync(&mut queue).unwrap();
    assert!(rig.read(buffer, bytes.len()) == bytes);
    rig.driver.report().copies.split_off(before)
}

#[test]
fn small_copies_are_staged_and_large_ones_lock_their_memory() {
    let rig = Rig::new("");
    assert_eq!(round_trip(&rig, &pattern(MIB)), ["up 1048576", "down 1048576"]);
    assert_eq!(round_trip(&rig, &pattern(MIB + 1)), ["up locked 1048577", "down locked 1048577"]);
    assert!(!rig.driver.report().live.contains_key("locks"));
}

#[test]
fn memory_that_cannot_be_locked_is_staged_in_pieces() {
    let rig = Rig::new("fail=hsa_amd_memory_lock");
    let bytes = pattern(3 * MIB + 5);
    let copies = round_trip(&rig, &bytes);
    assert_eq!(copies[..4], ["up 1048576", "up 1048576", "up 1048576", "up 5"]);
    rig.driver.set("fail=hsa_amd_memory_lock\nskip=1");
    assert_eq!(round_trip(&rig, &bytes)[3..], ["down 1048576", "down 5"]);
}

#[test]
fn pinned_and_host_memory_are_copied_in_place() {
    let rig = Rig::new("");
    let bytes = pattern(4096);
    let at = HostAddr::from_ptr(bytes.as_ptr());
    let on_device = rig.pin(at, bytes.len()).unwrap();
    assert_eq!(rig.pin(at + 16, 16), Ok(on_device + 16));
    assert_eq!(round_trip(&rig, &bytes[100..200]), ["up locked 100", "down 100"]);
    rig.unpin(at).unwrap();
    assert_eq!(rig.driver.report().live["locks"], 1);
    rig.unpin(at + 16).unwrap();
    assert_error(rig.unpin(at), ErrorKind::InvalidArgument, "no pinned memory");

    let host = rig.allocate(Allocation::new(MemoryKind::Host, 2 * MIB)).unwrap();
    assert_eq!(rig.pin(HostAddr(host.0), MIB), Ok(host));
    // SAFETY: the driver has initialised the allocation, which nothing else writes.
    let host = unsafe { std::slice::from_raw_parts(host.as_ptr(), 2 * MIB) };
    assert_eq!(round_trip(&rig, host)[0], "up 2097152");
}

#[test]
fn copies_of_one_array_at_once_never_lock_its_start_twice() {
    let rig = Rig::new("");
    let (bytes, buffer) = (pattern(3 * MIB), rig.buffer(7 * MIB));
    let mut queues = [Queue::IDLE; 3];
    for (index, len) in [2 * MIB, 2 * MIB, 3 * MIB].into_iter().enumerate() {
        rig.upload(&mut queues[index], &bytes[..len], buffer + index * 2 * MIB).unwrap();
    }
    assert_eq!(rig.calls("hsa_amd_memory_lock"), 1);
    queues.iter_mut().for_each(|queue| rig.sync(queue).unwrap());
    assert!(rig.read(buffer + 2 * MIB, 5 * MIB) == [&bytes[..2 * MIB], &bytes].concat());
}

#[test]
fn memory_that_others_have_pinned_is_copied_in_place_and_not_locked() {
    let rig = Rig::new(&format!("{TWO_GPUS}\nlocks=known"));
    let other = rig.second_device();
    let host = other.allocate(Allocation::new(MemoryKind::Host, 2 * MIB)).unwrap();
    // SAFETY: the driver has initialised the allocation, which nothing else writes.
    let host = unsafe { std::slice::from_raw_parts(host.as_ptr(), 2 * MIB) };
    assert_eq!(round_trip(&rig, &host[5..])[0], "up 2097147");

    let bytes = pattern(3 * MIB);
    rig.driver.while_locked(&bytes[..2 * MIB], || {
        assert_eq!(round_trip(&rig, &bytes[5..2 * MIB])[0], "up locked 2097147");
        assert_eq!(round_trip(&rig, &bytes)[..3], ["up 1048576"; 3], "a part is not locked");
    });
}

#[test]
fn device_memory_is_opened_to_the_other_gpus_where_that_is_possible() {
    for (settings, calls) in [("", 0), (TWO_GPUS, 1), (&format!("{TWO_GPUS}\npeers=no"), 0)] {
        let rig = Rig::new(settings);
        rig.buffer(100);
        assert_eq!(rig.calls("hsa_amd_agents_allow_access"), calls, "{settings}");
    }
    let rig = Rig::new(&format!("{TWO_GPUS}\nfail=hsa_amd_agents_allow_access"));
    round_trip(&rig, &pattern(100));
    assert_eq!(rig.driver.report().failed_call, "hsa_amd_agents_allow_access");
}

#[test]
fn a_long_queue_holds_few_signals() {
    let rig = Rig::new("");
    let (bytes, buffer, mut queue) = (pattern(1000), rig.buffer(1000), Queue::IDLE);
    for offset in 0..bytes.len() {
        rig.upload(&mut queue, &bytes[offset..][..1], buffer + offset).unwrap();
    }
    rig.sync(&mut queue).unwrap();
    assert_eq!(rig.read(buffer, 1000), bytes);
    assert_eq!(rig.driver.report().live["signals"], 64);
}

#[test]
fn a_fill_is_one_call_for_its_words_and_a_copy_for_each_end() {
    let rig = Rig::new("");
    let (buffer, mut queue) = (rig.buffer(4096), Queue::IDLE);
    rig.fill(&mut queue, buffer, 1, 4096).unwrap();
    rig.fill(&mut queue, buffer + 1, 2, 4001).unwrap();
    rig.sync(&mut queue).unwrap();
    assert_eq!(rig.calls("hsa_amd_memory_fill"), 2);
    assert_eq!(rig.driver.report().copies, ["up 3", "up 2"]);
    assert_eq!(rig.read(buffer, 4096), [vec![1], vec![2; 4001], vec![1; 94]].concat());
}

#[test]
fn a_fill_of_the_programs_memory_is_left_to_copies_only_under_xnack() {
    let words = [0u32; 4];
    for (xnack, kind) in [('-', ErrorKind::InvalidArgument), ('+', ErrorKind::Unsupported)] {
        let (rig, mut queue) = (Rig::new(&format!("gpus=gfx90a:xnack{xnack}")), Queue::IDLE);
        assert_error(rig.fill(&mut queue, DeviceAddr::from_ptr(words.as_ptr()), 1, 16), kind, "");
        rig.sync(&mut queue).unwrap();
    }
}

#[test]
fn a_peer_copy_is_direct_if_the_gpus_reach_each_other() {
    for (peers, expected) in [("yes", Ok(pattern(300))), ("no", Err(Error::unsupported()))] {
        let rig = Rig::new(&format!("{TWO_GPUS}\npeers={peers}"));
        let other = rig.second_device();
        // Neither end is the start of one of the driver's allocations.
        let from = rig.buffer(400) + 7;
        let to = other.allocate(Allocation::new(MemoryKind::Device, 400)).unwrap() + 9;
        let (bytes, mut queue) = (pattern(300), Queue::IDLE);
        rig.upload(&mut queue, &bytes, from).unwrap();
        // SAFETY: no end is on the host.
        let copied = unsafe { rig.copy(&mut queue, Route::ToPeer { from, to, peer: 1 }, 300) };
        rig.sync(&mut queue).unwrap();
        assert_eq!(copied.and_then(|()| read(&*other, to, 300)), expected);
    }
}

#[test]
fn cached_memory_is_given_back_before_an_allocation_fails() {
    let rig = Rig::new("");
    rig.free(MemoryKind::Device, rig.buffer(10 * MIB)).unwrap();
    rig.buffer(250 * MIB);
    let too_much = rig.allocate(Allocation::new(MemoryKind::Device, 10 * MIB));
    let text = "hsa_amd_memory_pool_allocate failed with HSA_STATUS_ERROR_OUT_OF_RESOURCES";
    assert_error(too_much, ErrorKind::OutOfMemory, text);
}
