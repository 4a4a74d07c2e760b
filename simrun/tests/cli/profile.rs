//! `simrun profile`.

use crate::sandbox::Sandbox;

/// A sandbox with `a.out` built from `wasteful.c`, which wastes nothing if it is given an argument.
pub fn wasteful(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("wasteful.c", include_str!("../sources/wasteful.c"));
    sandbox.run(&format!("simrun cc {flags} wasteful.c")).success();
    sandbox
}

/// The rows below a title, sorted, each without the cells at the positions `measured`.
fn rows(profile: &str, title: &str, measured: impl Fn(&str, usize) -> bool) -> String {
    let lines = profile.lines().skip_while(|line| !line.starts_with(title)).skip(2);
    let row = |line: &str| {
        let cells = line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).enumerate();
        let kept = cells.filter(|(position, _)| !measured(line, *position));
        kept.map(|(_, cell)| cell).collect::<Vec<_>>().join(" | ") + "\n"
    };
    let is_row = |line: &&str| line.trim_start().starts_with(|it: char| it.is_ascii_digit());
    let mut rows: Vec<_> = lines.take_while(is_row).map(row).collect();
    rows.sort();
    rows.concat()
}

fn constructs(profile: &str) -> String {
    rows(profile, "Offloading took", |_, position| (1..4).contains(&position))
}

fn waste(profile: &str) -> String {
    rows(profile, "Wasted work", |line, position| position == 0 && line.contains("allocation"))
}

#[test]
fn each_construct_has_its_bytes_and_each_kind_of_waste_its_line_and_saving() {
    let sandbox = wasteful("-g");
    let profile = sandbox.run("simrun profile ./a.out").success();
    insta::assert_snapshot!(format!("{}\n{}", constructs(&profile), waste(&profile)));
    assert!(profile.contains("for a link of 12 GB/s and 10 us"), "{profile}");
    sandbox.assert_no_temporary_files();

    let profile = sandbox.run("simrun profile ./a.out frugal").success();
    assert!(profile.ends_with("\nNo wasted work was found.\n"), "{profile}");
    assert!(constructs(&profile).contains("2 | 128 B | - | - | routine: to device"), "{profile}");
}

#[test]
fn savings_are_for_the_configured_link() {
    let sandbox = wasteful("-g");
    sandbox.write("slow.toml", "[[device]]\nbandwidth = '120 MB/s'\nlatency = '1ms'\n");
    let profile = sandbox.run("simrun profile --scenario slow.toml ./a.out").success();
    assert!(waste(&profile).contains("22.0 ms | 2 | 2.3 MiB | duplicate transfer"), "{profile}");
    assert!(!profile.contains("12 GB/s"), "{profile}");
}

#[test]
fn a_failed_copy_is_marked_and_moves_no_bytes() {
    let sandbox = wasteful("-g");
    sandbox.write("fail.toml", "[[fault]]\nop = 'to_device'\nnth = 3\neffect = 'fail'\n");
    let ran = sandbox.run("simrun profile --scenario fail.toml --trace run.json ./a.out");
    assert_eq!(ran.status, Some(1), "{}", ran.shown());
    let second_call = "2 | 1.1 MiB | - | 2.3 MiB | target at wasteful.c:10";
    assert!(constructs(&ran.stdout).contains(second_call), "{}", ran.stdout);
    assert!(sandbox.read("run.json").contains("to device input (failed)"));
}

#[test]
fn without_debug_information_a_kernels_name_gives_its_line() {
    let profile = wasteful("-g0").run("simrun profile ./a.out").success();
    assert!(waste(&profile).contains("memory to device | target at line 10 in wasteful"));
    assert!(profile.contains("Compile with -g"), "{profile}");
}

#[test]
fn a_program_that_does_not_offload_keeps_its_output_and_has_no_profile() {
    let ran = Sandbox::new().run("simrun profile sh -c 'echo hello; exit 3'");
    assert_eq!(ran.status, Some(2));
    assert!(ran.stdout.starts_with("hello\n\nThe program used no device."), "{}", ran.shown());
}

#[test]
fn a_scenario_sees_the_events_of_a_program_that_is_traced() {
    let sandbox = Sandbox::with_app(crate::sandbox::WHERE, "");
    let scenario = "[program]\ncommand = ['simrun', 'exec', '--trace', 't.json', './app']\n\
                    [expect]\nevents = [{ event = 'launch', count = 0 }]\n";
    sandbox.write("s.toml", scenario).run("simrun s.toml").assert_prints(1, "actual once");
    assert!(sandbox.read("t.json").contains("kernel"));
}
