//! A text as a scenario file, as a recording for `simrun replay`, and as a `--fault` option.
//!
//! An error must name the file. What is accepted must reach the plugin, and survive being saved.

use std::path::Path;
use std::time::Duration;

use simrun_scenario::config::*;
use simrun_scenario::{Draft, Scenario, parse_fault};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Panics if the input breaks a promise.
pub fn run(input: &[u8]) {
    // Beside the seeds, so that the sources which they name exist.
    let path = Path::new(ROOT).join("scenarios/fuzzed.toml");
    crate::in_proportion(input, || {
        match Scenario::from_bytes(input, &path) {
            Ok(Scenario { sim, .. }) => {
                assert_reaches_plugin(&sim);
                assert_eq!(saved_and_read(&sim, &path), sim);
            }
            Err(error) => assert!(error.to_string().contains("fuzzed.toml"), "{error}"),
        }
        match Recording::from_bytes(input) {
            Ok(recording) => {
                assert_reaches_plugin(&recording.config);
                let again = Recording::from_bytes(recording.to_json().as_bytes()).unwrap();
                assert_eq!((again.env, again.ranks), (recording.env, recording.ranks));
            }
            Err(error) => assert!(!error.to_string().is_empty()),
        }
        if let Ok(Err(cause)) = str::from_utf8(input).map(parse_fault) {
            assert!(!cause.is_empty());
        }
    });
}

fn assert_reaches_plugin(sim: &Config) {
    // JSON may change the last bit of a probability.
    let rounded = |mut sim: Config| {
        for fault in &mut sim.faults {
            if let When::Probability(chance) = &mut fault.when {
                *chance = f64::from(*chance as f32);
            }
        }
        sim
    };
    assert_eq!(rounded(Config::from_json(&sim.to_json()).unwrap()), rounded(sim.clone()));
}

fn saved_and_read(sim: &Config, path: &Path) -> Config {
    let draft = Draft {
        description: "saved",
        command: &["true".into()],
        directory: ".",
        env: &Default::default(),
        timeout: Duration::from_secs(1),
        sim,
        status: 0,
        stdout: &[],
    };
    let text = draft.to_toml();
    Scenario::parse(&text, path).unwrap_or_else(|error| panic!("{text}\n{error}")).sim
}

/// The project's scenarios, and a recording with the devices and faults of each.
pub fn seeds() -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(format!("{ROOT}/scenarios")).expect("the folder exists");
    let paths = files.map(|entry| entry.expect("it can be listed").path());
    let mut seeds = vec![b"device=1,op=alloc,nth=2,effect=delay,delay=2ms".to_vec()];
    for path in paths.filter(|path| path.extension() == Some("toml".as_ref())) {
        let Scenario { sim: config, env, .. } = Scenario::load(&path).expect("it is valid");
        let kind = StepKind::Op(Op::Launch);
        let action = Action { construct: Some(0), device: 0, kind, name: "main".into(), size: 8 };
        let ranks =
            [(0, vec![Step { action, thread: Default::default(), overlaps: false, gap: 1 }])]
                .into();
        seeds.push(Recording { config, env, ranks }.to_json().into_bytes());
        seeds.push(std::fs::read(path).expect("it was just read"));
    }
    seeds
}
