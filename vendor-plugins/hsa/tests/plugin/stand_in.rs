//! The other tests prove little unless the stand-in notices mistakes.

use std::process::Command;

use simrun_test_support::hsa::{LIBRARY_NAME, Report, install};

#[test]
fn the_stand_in_catches_a_careless_client() {
    let source = include_str!("../sources/careless.c");
    let client = simrun_test_support::build("clang-19", "-lhsa-runtime64", source);
    let folder = install();
    let file = folder.path().join("report.json");
    let mut command = Command::new(client);
    command.env("LD_PRELOAD", folder.path().join(LIBRARY_NAME));
    let output =
        command.env("HSA_STAND_IN", format!("report={}", file.display())).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = Report::parse(&std::fs::read_to_string(file).unwrap());
    let expected = [
        "before hsa_init",
        "address % 4 == 0",
        "reachable(src)",
        "!in_use",
        "a copy's memory went before it",
        "a slot that is not the writer's",
        "no valid header",
    ];
    assert_eq!(report.violations.len(), expected.len(), "{:?}", report.violations);
    for (violation, text) in report.violations.iter().zip(expected) {
        assert!(violation.contains(text), "{violation}");
    }
    let leaks = [("allocations", 1), ("queues", 1), ("signals", 1)];
    assert_eq!(report.live, leaks.map(|(kind, count)| (kind.into(), count)).into());
}
