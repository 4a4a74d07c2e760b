//! What scenario files mean, and what is said about bad ones.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use simrun_scenario::config::*;
use simrun_scenario::*;

const FULL: &str = include_str!("everything.toml");

fn parse(text: &str) -> Result<Scenario, Error> {
    Scenario::parse(text, Path::new("s.toml"))
}

#[test]
fn every_key_is_read() {
    insta::assert_debug_snapshot!(parse(FULL).unwrap());
}

#[test]
fn the_shipped_schema_is_current() {
    let shipped = include_str!("../../../docs/scenario.schema.json");
    assert!(shipped == schema(), "run `simrun schema > docs/scenario.schema.json`");
}

#[test]
fn a_written_scenario_or_fault_reads_back_the_same() {
    let Scenario { sim, env, .. } = parse(FULL).unwrap();
    let sim = Config { seed: u64::MAX, ..sim };
    let (command, stdout) = (["a b".into(), "'\"\\\n".into()], ["\u{1b}]".into()]);
    let timeout = Duration::from_millis(1500);
    let draft = Draft {
        description: "\n#",
        command: &command,
        directory: "/",
        env: &env,
        timeout,
        sim: &sim,
        status: 3,
        stdout: &stdout,
    };
    let read = parse(&draft.to_toml()).unwrap();
    let program = Program {
        code: Code::Command("a b".into()),
        args: command[1..].to_vec(),
        directory: Some("/".into()),
        timeout: Some(timeout),
    };
    assert_eq!((&read.sim, read.env, read.program), (&sim, env, Some(program)));
    assert_eq!((read.expect.exit, read.expect.stdout.contains), (Exit::Status(3), stdout.into()));
    for fault in sim.faults {
        assert_eq!(parse_fault(&describe_fault(&fault)), Ok(fault));
    }
}

#[test]
fn spellings_of_a_bandwidth_or_time_agree() {
    let link =
        |keys: String| parse(&format!("[[device]]\n{keys}")).unwrap().sim.devices[0].to_device;
    for rate in
        ["'12 GB/s'", "'12gb/s'", "'12 GB / sec'", "'12GBps'", "'12000 MB/s'", "12_000_000_000"]
    {
        assert_eq!(
            link(format!("bandwidth = {rate}")).time(6_000_000_000),
            Duration::from_millis(500),
            "{rate}"
        );
    }
    for time in ["10us", "10 µs", "10 μs", "10 US", "10\u{a0}us", "0.01ms", "10000 ns"] {
        assert_eq!(
            link(format!("latency = '{time}'")).latency,
            Duration::from_micros(10),
            "{time}"
        );
    }
}

#[test]
fn an_empty_file_has_the_default_devices_and_expects_success() {
    let scenario = parse("").unwrap();
    assert_eq!((scenario.sim, scenario.expect.exit), (Config::default(), Exit::Status(0)));
    assert_eq!(parse("device = []").unwrap().sim.devices, []);
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    assert_eq!(parse(&windows).unwrap(), parse(FULL).unwrap());
}

#[test]
fn capitals_and_quoted_numbers_mean_the_same() {
    let typed = [
        ("init", "Init"),
        ("none", "NONE"),
        ("failure", "Failure"),
        ("lose_device", "Lose Device"),
        ("= 0.25", "= '25 %'"),
        ("= 7", "= '7'"),
    ]
    .iter()
    .fold(FULL.to_owned(), |text, (clean, typed)| text.replace(clean, typed));
    assert_eq!(parse(&typed).unwrap(), parse(FULL).unwrap());
}

#[test]
fn spellings_of_a_size_agree() {
    let memory =
        |size| parse(&format!("[[device]]\nmemory = {size}")).unwrap().sim.devices[0].memory;
    for size in [
        "'16GiB'",
        "'16 GiB'",
        "' 16 gib '",
        "'16\u{a0}GiB'",
        "'16384 MiB'",
        "'16.0Gi'",
        "'17179869184'",
        "'17179869184 bytes'",
        "17_179_869_184",
    ] {
        assert_eq!(memory(size), Some(16 << 30), "{size}");
    }
    assert_eq!(memory("'1.5 GB'"), Some(1_500_000_000));
}

#[test]
fn mistakes_show_their_place_and_cause() {
    let mut reports = String::new();
    for text in [
        "[program\nsource = 'a.c'",
        "descripton = 'x'",
        "isolation = 'thread'",
        "seed = -1",
        "seed =\u{a0}1",
        "description = “x”",
        "[device]\nmemory = '1 GiB'",
        "[[device]]\nmemory = '16 gigs'",
        "[[device]]\nmemory = '1,5 GiB'",
        "[[device]]\nmemory = '1 TiB'",
        "[[device]]\nbandwith = '12 GB/s'",
        "[[device]]\nbandwidth = '100 Gb/s'",
        "[[device]]\nbandwidth = 0",
        "[[device]]\nlatency = '10 usx'",
        "[[device]]\nprofile = 'mi250'",
        "[[device]]\ncount = 65",
        "replay = 'Cargo.tom'",
        "[program]\nsource = 'Cargo.toml'\n[[library]]\nsource = 'Cargo.toml'\nneeds = ['later']",
        "[[library]]\nsource = 'Cargo.toml'",
        "[expect]\nevents = [{ event = 'alloc', variable = 'x', count = 0 }]",
        "[expect]\nevents = [{ event = 'lunch' }]",
        "[expect]\norder = [{ event = 'load', count = 2 }]",
        "[[device]]\n[[fault]]\ndevice = 1\nop = 'init'\neffect = 'fail'",
        "[[fault]]\nop = 'todevice'\neffect = 'fail'",
        "[[fault]]\nop = 'init'\neffect = 'corrupt'",
        "[[fault]]\nop = 'init'\neffect = 'fail'\nnth = 0",
        "[[fault]]\nop = 'init'\neffect = 'fail'\nnth = 2\nprobability = 0.5",
        "[[fault]]\nop = 'init'\neffect = 'fail'\nprobability = 10",
        "[[fault]]\nop = 'sync'\neffect = 'fail'\nkernel = 'main'",
        "[[fault]]\nop = 'init'",
        "[[fault]]\nop = 'init'\neffect = 'delay'",
        "[[fault]]\nop = 'init'\neffect = 'delay'\ndelay = 2",
        "[[fault]]\nop = 'init'\neffect = 'fail'\ndelay = '2s'",
        "[program]\nsource = 'missing.c'",
        "[program]\nsource = 'a.c'\ncommand = ['a']",
        "[program]\ncommand = []",
        "[program]\ncommand = './a.out 100'",
        "[program]\ncommand = ['a']\nflags = ['-O2']",
        "[program]\ncommand = ['a']\ntimeout = '0s'",
        "[program]\nargs = ['1']",
        "[program]\nenv = { 'A;B' = '1' }",
        "[program]\nenv = { SIMRUN_SIM = '{}' }",
        "[expect]\nexit = 256",
        "[expect]\nfindings = ['out-of-bound']",
        "[expect]\nfindings = ['race at a.c']",
        "[expect]\nstdout_contains = ['']",
    ] {
        writeln!(reports, "{}\n", parse(text).expect_err(text)).unwrap();
    }
    insta::assert_snapshot!(reports);
}

#[test]
fn limits_are_enforced() {
    assert!(parse(&"[[device]]\n".repeat(64)).is_ok());
    let error = parse(&"[[device]]\n".repeat(65)).unwrap_err().to_string();
    assert!(error.contains("the limit is 64 devices") && error.contains("s.toml:65:1"), "{error}");

    let error = Scenario::load(Path::new("/dev/zero")).unwrap_err().to_string();
    assert_eq!(error, "error: /dev/zero: it is larger than the limit of 1 MiB");

    let nested = format!("seed = {}", "[".repeat(MAX_FILE_SIZE as usize / 2));
    assert!(parse(&nested).unwrap_err().to_string().contains("s.toml:1:"));
}

proptest! {
    #[test]
    fn a_damaged_file_is_read_or_reported_by_name(
        at in 0..FULL.chars().count(),
        cut in 0..8usize,
        insert in "[\"'\\[\\]{}=.,#\r\n µ€a0-]{0,4}",
    ) {
        let letters = FULL.chars();
        let text: String = letters.clone().take(at).chain(insert.chars()).chain(letters.skip(at + cut)).collect();
        if let Err(error) = parse(&text) {
            prop_assert!(error.to_string().contains("s.toml"));
        }
    }
}
