//! Follows `docs/tutorial.md` in a copy of `examples/tutorial`.
//!
//! In each `console` block, a line that starts with `$ ` is a command, and the lines below it are
//! all that it prints, on both streams. There, `...` stands for any text within a line, and for any
//! number of lines if it stands alone. A command must succeed unless `echo $?` follows it.

use std::fs;

use crate::sandbox::{Sandbox, in_repository};

const SHOW_STATUS: &str = "echo $?";

struct Step<'a> {
    command: &'a str,
    output: Vec<&'a str>,
    status: i32,
}

fn page() -> String {
    fs::read_to_string(in_repository("docs/tutorial.md")).unwrap()
}

/// The lines of each code block in `language`.
fn blocks<'a>(page: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    let blocks = page.split("```").skip(1).step_by(2);
    blocks.filter_map(move |block| block.strip_prefix(language)).flat_map(|it| it.lines().skip(1))
}

fn steps(page: &str) -> Vec<Step<'_>> {
    let mut steps: Vec<Step> = Vec::new();
    let mut lines = blocks(page, "console");
    while let Some(line) = lines.next() {
        match line.strip_prefix("$ ") {
            Some(SHOW_STATUS) => {
                steps.last_mut().unwrap().status = lines.next().unwrap().parse().unwrap();
            }
            Some(command) => steps.push(Step { command, output: Vec::new(), status: 0 }),
            None => steps.last_mut().unwrap().output.push(line),
        }
    }
    assert!(!steps.is_empty(), "the page has no commands");
    steps
}

fn line_matches(shown: &str, actual: &str) -> bool {
    let Some((start, shown)) = shown.split_once("...") else { return shown == actual };
    actual.strip_prefix(start).is_some_and(|rest| {
        (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| line_matches(shown, rest))
    })
}

fn lines_match(shown: &[&str], actual: &[&str]) -> bool {
    match (shown, actual) {
        (["...", shown @ ..], _) => (0..=actual.len()).any(|at| lines_match(shown, &actual[at..])),
        ([line, shown @ ..], [first, actual @ ..]) => {
            line_matches(line, first) && lines_match(shown, actual)
        }
        _ => shown.is_empty() && actual.is_empty(),
    }
}

/// Runs the page's commands in order, and describes the first one that differs from the page.
fn follow(page: &str) -> Result<(), String> {
    let sandbox = Sandbox::new();
    sandbox.copy("examples/tutorial");
    for Step { command, output, status } in steps(page) {
        let ran = sandbox.shell(&format!("cd tutorial && exec 2>&1 && {command}"));
        let actual: Vec<_> = ran.stdout.lines().map(str::trim_end).collect();
        if ran.status != Some(status) || !lines_match(&output, &actual) {
            let (output, ran) = (output.join("\n"), ran.shown());
            return Err(format!("$ {command}\nThe page has status {status} and:\n{output}\n{ran}"));
        }
    }
    Ok(())
}

#[test]
fn each_command_does_what_the_page_shows() {
    follow(&page()).unwrap_or_else(|difference| panic!("{difference}"));
}

#[test]
fn the_ci_job_runs_only_commands_that_the_page_shows_passing() {
    let page = page();
    let steps = steps(&page);
    let job: Vec<_> = blocks(&page, "yaml").filter_map(|line| line.split_once("run: ")).collect();
    assert!(!job.is_empty());
    for (_, command) in job {
        assert!(steps.iter().any(|step| step.command == command && step.status == 0), "{command}");
    }
}

#[test]
fn a_wrong_page_is_noticed() {
    let holds = |block: &str| follow(&format!("```console\n{block}\n```")).is_ok();
    assert!(holds("$ seq 100 103; false\n1...0\n...\n103\n$ echo $?\n1"));
    for wrong in [
        "$ echo one\ntwo",
        "$ echo one two\none",
        "$ echo one two\no...e",
        "$ seq 2\n1",
        "$ seq 1\n1\n2",
        "$ seq 3\n...\n2",
        "$ echo warning >&2",
        "$ false",
        "$ true\n$ echo $?\n66",
    ] {
        assert!(!holds(wrong), "{wrong}");
    }
}
