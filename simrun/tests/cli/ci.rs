//! Findings for CI systems: SARIF, GitHub's annotations, and suppressions for today's findings.

use serde_json::{Value, json};

use crate::sandbox::{FORGOTTEN_MAP, Sandbox, eventually};

/// Frees twice on line 9 or 10, or on both, as its argument says. With `k`, it then kills its group.
const FREES: &str = r#"#include <omp.h>
#include <signal.h>
#include <string.h>
int main(int count, char **words) {
  const char *what = count > 1 ? words[1] : "a";
  void *d = omp_target_alloc(8, 0);
  omp_target_free(d, 0);
  for (int i = 0; i < 3; i++) {
    if (strchr(what, 'a')) omp_target_free(d, 0);
    if (strchr(what, 'b')) omp_target_free(d, 0);
  }
  if (strchr(what, 'k')) kill(0, SIGKILL);
}
"#;

/// Races on `sum`, on three lines.
const RACES: &str = "int main(void) {
  int sum = 0;
#pragma omp target teams distribute parallel for map(sum)
  for (int i = 0; i < 300; i++) {
    sum += i;
    sum += 2;
    sum += 3;
  }
}
";

const ODD_FILE: &str = "my src/a#1:*%.c";

/// A checkout in `folder`, whose `build/app` was built there from `source`, saved as [`ODD_FILE`].
fn check_out(sandbox: &Sandbox, folder: &str, source: &str) {
    sandbox.write(&format!("{folder}/.git"), "").write(&format!("{folder}/{ODD_FILE}"), source);
    let build =
        format!("mkdir {folder}/build; cd {folder}/build; simrun cc -g '../{ODD_FILE}' -o app");
    sandbox.shell(&build).success();
}

fn sarif_run(sandbox: &Sandbox, name: &str) -> Value {
    let mut log: Value = serde_json::from_str(&sandbox.read(name)).unwrap();
    assert_eq!(log["version"], "2.1.0");
    log["runs"][0].take()
}

fn result_lines(sandbox: &Sandbox, name: &str) -> Vec<u64> {
    let line = |result: &Value| {
        result["locations"][0]["physicalLocation"]["region"]["startLine"].as_u64().unwrap()
    };
    sarif_run(sandbox, name)["results"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn sarif_names_places_from_the_root_and_its_fingerprints_survive_a_move() {
    let sandbox = Sandbox::new();
    let [run, moved] = [("one", ""), ("two", "// A new line.\n")].map(|(folder, first)| {
        check_out(&sandbox, folder, &format!("{first}{FORGOTTEN_MAP}"));
        let ran = sandbox.shell(&format!("cd {folder}/build; simrun exec --sarif ../out ./app"));
        assert_eq!(ran.status, Some(66), "{}", ran.shown());
        sarif_run(&sandbox, &format!("{folder}/out"))
    });
    let result = &run["results"][0];
    let rule = &run["tool"]["driver"]["rules"][result["ruleIndex"].as_u64().unwrap() as usize];
    assert_eq!([&result["ruleId"], &rule["id"]], ["host-pointer-on-device"; 2]);
    assert!(rule["shortDescription"]["text"].as_str().unwrap().ends_with("uses host memory."));
    assert!(result["message"]["text"].as_str().unwrap().contains("\nhelp: "));
    let file = json!({ "uri": "my%20src/a%231%3A%2A%25.c", "uriBaseId": "SRCROOT" });
    for (location, line) in [
        (&result["locations"][0], 5),
        (&result["relatedLocations"][0], 4),
        (&result["stacks"][0]["frames"][0]["location"], 5),
    ] {
        let place = &location["physicalLocation"];
        assert_eq!(
            (&place["artifactLocation"], &place["region"]["startLine"]),
            (&file, &json!(line))
        );
    }
    assert!(run["originalUriBaseIds"]["SRCROOT"]["uri"].as_str().unwrap().ends_with("/one/"));
    assert!(result["partialFingerprints"]["simrun/v1"].is_string());
    assert_eq!(result["partialFingerprints"], moved["results"][0]["partialFingerprints"]);
}

#[test]
fn sarif_is_written_however_the_run_ends_and_holds_only_that_run() {
    let sandbox = Sandbox::with_app(FREES, "-g");
    sandbox.run("setsid --wait simrun exec --sarif killed ./app bk");
    eventually(|| sandbox.read("killed").ends_with("}\n"));
    assert_eq!(result_lines(&sandbox, "killed"), [10]);
    sandbox.run("simrun exec --sarif killed ./app none").success();
    assert_eq!(result_lines(&sandbox, "killed"), [0; 0]);

    for choice in ["a", "b"] {
        sandbox.run(&format!("env SIMRUN_REPORT=all.json simrun exec --sarif last ./app {choice}"));
    }
    assert_eq!(result_lines(&sandbox, "last"), [10]);
    assert_eq!(sandbox.report("all.json").findings.len(), 2);

    sandbox.run("env PMI_RANK=3 simrun exec --report r.json --sarif r.sarif ./app ba");
    assert_eq!(result_lines(&sandbox, "r.rank3.sarif"), [9, 10]);
    sandbox.run("simrun exec --sarif app.c ./app").assert_fails(2, "would overwrite");
    sandbox.run("simrun test --sarif x --junit x app.c").assert_fails(2, "cannot both write");
}

#[test]
fn github_gets_an_annotation_for_each_finding_once() {
    let sandbox = Sandbox::new();
    check_out(&sandbox, "one", FREES);
    sandbox.write("one/build/s.toml", "[program]\ncommand = ['./app']");
    let annotations = |command: &str| {
        let ran = sandbox.shell(&format!("cd one/build; {command}"));
        assert!(!ran.stdout.contains("::error"), "{}", ran.shown());
        ran.stderr
            .lines()
            .filter(|line| line.starts_with("::"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    for command in [
        "exec -- sh -c './app; printf unfinished >&2'",
        "exec simrun exec ./app",
        "test ..",
        "explore --seeds 2 ./app",
        "s.toml",
    ] {
        let lines = annotations(&format!("GITHUB_ACTIONS=true simrun {command}"));
        let start = "::error file=my src/a#1%3A*%25.c,line=9,col=28,title=Simrun%3A invalid-free::";
        assert!(lines.len() == 1 && lines[0].starts_with(start), "{command}: {lines:?}");
    }
    assert_eq!(annotations("simrun exec ./app"), [""; 0]);
    sandbox.run("env GITHUB_ACTIONS=true TMPDIR=/none simrun exec true").success();
    sandbox.assert_no_temporary_files();
}

#[test]
fn written_suppressions_pass_the_same_run_in_another_checkout_and_no_other() {
    let sandbox = Sandbox::new();
    let old = "# Ours.\nrace:halo";
    sandbox.write("rules", old).write("other", "stale-read:io.c  # on purpose\n");
    check_out(&sandbox, "one", FREES);
    check_out(&sandbox, "two", FREES);
    let exec =
        |folder: &str, rest: &str| sandbox.shell(&format!("cd {folder}/build; simrun exec {rest}"));
    for _ in 0..2 {
        let ran = exec("one", "--suppress ../../other --write-suppressions ../../rules ./app a");
        assert_eq!(ran.status, Some(66));
    }
    let written = sandbox.read("rules");
    let new = written.strip_prefix(old).unwrap().lines();
    let new: Vec<_> = new.map(|line| line.split("  #").next().unwrap()).collect();
    assert_eq!(new, ["", "stale-read:io.c", "invalid-free:my src/a*1:*%.c:9"]);
    assert_eq!(exec("two", "--suppress ../../rules ./app a").status, Some(0));
    assert_eq!(exec("two", "--suppress ../../rules ./app b").status, Some(66));

    exec("one", "--write-suppressions empty ./app none").success();
    assert_eq!(sandbox.read("one/build/empty"), "");
    exec("one", "--write-suppressions ./app a").assert_fails(2, "cannot add to ./app");
}

#[test]
fn written_suppressions_cover_every_line_of_a_race_with_or_without_debug_information() {
    for flags in ["", "-g0"] {
        let sandbox = Sandbox::with_app(RACES, &format!("--gpu --check {flags}"));
        let ran = sandbox.run("simrun exec --write-suppressions rules ./app");
        assert_eq!(ran.stderr.matches("error[race]").count(), 1, "{}", ran.shown());
        assert!(!sandbox.read("rules").contains(":*"), "{}", sandbox.read("rules"));
        sandbox.run("simrun exec --suppress rules ./app").success();
    }
}

#[test]
fn test_exports_the_findings_of_all_tests_and_says_which_cannot_be_suppressed() {
    let sandbox = Sandbox::new();
    sandbox.write(".git", "").write("t/frees.c", FREES).write("t/crash.c", FORGOTTEN_MAP);
    let ran = sandbox.run("simrun test t --sarif out --write-suppressions rules");
    ran.assert_fails(1, "could not go on after its finding");
    assert_eq!(result_lines(&sandbox, "out"), [5, 9]);
    sandbox.run("simrun test t --suppress rules").assert_prints(1, "1 passed, 1 failed");
}
