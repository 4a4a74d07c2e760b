//! `simrun explore` and `simrun replay`.

use crate::sandbox::Sandbox;

fn built(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("a.c", source);
    sandbox.run("simrun cc -g a.c -o broken").success();
    sandbox.run("simrun cc -g -DFIXED a.c -o fixed").success();
    sandbox
}

/// Explores both twins, and returns the command that replays the broken one's failure.
fn expose(sandbox: &Sandbox) -> String {
    let fixed = sandbox.run("simrun explore --seeds 8 ./fixed").success();
    assert_eq!(fixed, "8 seeds: one outcome, exit status 0\n");

    let ran = sandbox.run("simrun explore --save saved ./broken");
    assert_eq!(ran.status, Some(1), "{}", ran.shown());
    // Where the run with nothing varied falls is chance.
    let filters = vec![
        (r"(nothing varied, )?(seed \d+(, )?)+(and \d+ more)?", "SEEDS"),
        (r"seed\d+", "seedN"),
    ];
    insta::with_settings!({ filters => filters }, {
        insta::allow_duplicates!(insta::assert_snapshot!(ran.stdout, @r"
        OUTCOME exit status 0: SEEDS
        DIFFERS exit status 1: SEEDS
          reproduce: simrun replay saved/broken-seedN.json -- ./broken
          saved as saved/broken-seedN.toml

        20 seeds: 2 different outcomes
        "))
    });
    let command = ran.stdout.lines().find_map(|line| line.strip_prefix("  reproduce: ")).unwrap();
    for _ in 0..10 {
        let replayed = sandbox.run(command);
        assert_eq!((replayed.status, &*replayed.stderr), (Some(1), ""));
    }
    let saved = sandbox.run("simrun saved").stdout;
    assert!(
        saved.starts_with("FAIL") && saved.contains("ok       the run follows its recording"),
        "{saved}"
    );
    command.into()
}

#[test]
fn a_missing_taskwait_shows_and_replays() {
    expose(&built(include_str!("../../../tests/defects/no_taskwait.c")));
}

#[test]
fn the_order_of_threads_that_share_a_construct_shows_and_replays() {
    expose(&built(include_str!("../sources/last_writer.c")));
}

#[test]
fn a_missing_dependence_shows_and_replays_and_another_program_departs() {
    let sandbox = built(include_str!("../../../tests/defects/no_depend.c"));
    let command = expose(&sandbox);
    sandbox.run(&command.replace("./broken", "true")).assert_fails(2, "it did not take step 1 of");
    let fixed = sandbox.run(&command.replace("./broken", "./fixed"));
    fixed.assert_fails(2, "the run departs from its recording at step");
}

#[test]
fn a_recording_of_another_version_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("r.json", r#"{"format": "simrun-recording", "version": 9}"#);
    sandbox
        .run("simrun replay r.json true")
        .assert_fails(2, "r.json: it is a recording of version 9");
}

#[test]
fn timing_lines_are_told_from_output_that_depends_on_the_order() {
    let sandbox = built(include_str!("../sources/last_writer.c"));
    let timed = "-- sh -c './fixed; date +took%N'";
    let ran = sandbox.run(&format!("simrun explore {timed}"));
    ran.assert_fails(2, "leave them out with --ignore REGEX\n  expected \"took");
    assert!(!ran.stdout.contains("DIFFERS"), "{}", ran.shown());
    sandbox.run(&format!("simrun explore --seeds 4 --ignore ^took {timed}")).success();
    let ran = sandbox.run("simrun explore -- sh -c './broken; echo $?'");
    ran.assert_prints(1, "2 different outcomes");
}
