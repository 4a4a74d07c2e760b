use std::time::{Duration, Instant};

use simrun_plugin_api::*;
use simrun_scenario::config::{Config, DeviceConfig, Effect, Fault, MAX_DEVICES, Op};
use simrun_sim_faults::Layer;

use crate::images::image;
use crate::rig::*;

#[test]
fn devices_are_as_configured() {
    let small = DeviceConfig::with_memory(1 << 20);
    let sim = plugin(Config { devices: vec![small, DeviceConfig::default()], ..Config::default() });
    let devices = sim.devices().unwrap();
    assert_eq!((devices.len(), devices[0].memory), (2, 1 << 20));
    assert!(devices[1].memory > 1 << 28 && devices[0].uid != devices[1].uid);
    assert!(sim.recognises(&image("serial")) && !sim.recognises(b"BC\xC0\xDE"));
    assert_fails(sim.start(2, Requirements::empty()), ErrorKind::InvalidArgument, &["device 2"]);
    assert_eq!(plugin(Config { devices: vec![], ..Config::default() }).devices().unwrap(), []);
}

#[test]
fn faults_strike_the_device_that_they_name() {
    let delay = Duration::from_millis(50);
    let faults = vec![
        Fault::new(Op::Init, Effect::Delay(delay)),
        Fault { device: Some(1), ..Fault::new(Op::Init, Effect::Fail) },
    ];
    let layer = Layer::if_needed(Config { faults, ..Config::default() }, |_| ()).unwrap().unwrap();
    let (sim, start) = (layer.wrap("sim", plugin(Config::default())), Instant::now());
    assert_fails(sim.start(1, Requirements::empty()), ErrorKind::Failed, &["injected", "init"]);
    assert!(start.elapsed() >= delay);
    Rig::start(&sim, 0);
}

#[test]
fn a_missing_executable_is_named() {
    let sim = simrun_plugin_sim::new(Config::default(), "/nowhere/simrun-device".into());
    let parts = ["/nowhere/simrun-device", "No such file"];
    assert_fails(sim.start(0, Requirements::empty()), ErrorKind::Failed, &parts);
}

#[test]
fn the_most_devices_run_at_once() {
    for isolation in BOTH {
        let devices = vec![DeviceConfig::default(); MAX_DEVICES];
        let sim = plugin(Config { isolation, devices, ..Config::default() });
        let rigs: Vec<_> = (0..MAX_DEVICES as u32).map(|index| Rig::start(&sim, index)).collect();
        assert!(rigs.iter().all(|rig| rig.load("serial").run("count", [0]) == [6]));
    }
}

#[test]
fn unified_memory_reaches_the_programs_own() {
    let (rig, byte) = (Rig::unified(), Box::new(77u8));
    let address = &raw const *byte as usize;
    assert_eq!(rig.load("serial").run("peek", [address as i64]), [77]);
    assert_eq!(rig.read(DeviceAddr(address), 1).unwrap(), [77]);
}

#[test]
fn the_device_executable_offers_its_kernels_no_symbol_of_the_plugin() {
    let bytes = std::fs::read(env!("CARGO_BIN_EXE_simrun-device")).unwrap();
    let names = goblin::elf::Elf::parse(&bytes).unwrap().dynstrtab.to_vec().unwrap();
    assert!(
        names.contains(&"malloc") && !names.iter().any(|it| it.contains("simrun")),
        "{names:?}"
    );
}
