//! `simrun devices`.

use crate::sandbox::Sandbox;

#[test]
fn every_plugin_answers_with_devices_or_a_reason() {
    let listing = Sandbox::new().run("simrun devices").success();
    let headings: Vec<_> = listing.lines().filter(|line| !line.starts_with(' ')).collect();
    let [cuda, hsa, "sim: 4 devices", "sim-gpu: 4 devices"] = headings[..] else {
        panic!("{listing}")
    };
    assert!(cuda.starts_with("cuda: ") && hsa.starts_with("hsa: "), "{listing}");
    assert!(!listing.contains("cannot load the plugin"), "{listing}");
}

#[test]
fn a_bad_plugin_does_not_hide_a_scenarios_devices() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "[[device]]\nmemory = '256 MiB'\n[[device]]\nmemory = '2 GiB'");
    sandbox.run("cc -shared -x c /dev/null -o empty.so").success();
    let listing = sandbox.run("simrun devices --scenario s.toml --plugin empty.so,sim").success();
    insta::with_settings!({filters => [(r"(?m)^/.*/empty", "empty")]}, {
        insta::assert_snapshot!(listing);
    });
}
