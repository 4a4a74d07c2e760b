//! The files that simrun writes never replace one of the user's, or each other.

use crate::sandbox::{Sandbox, WHERE};

#[test]
fn an_option_that_has_lost_its_value_overwrites_nothing() {
    let sandbox = Sandbox::with_app(WHERE, "");
    sandbox
        .write("in.dat", "1 2 3")
        .write("in.json", "{}")
        .write("s.toml", "[program]\ncommand = ['true']");
    let contents = || {
        ["app", "app.c", "in.dat", "in.json", "s.toml"]
            .map(|it| std::fs::read(sandbox.path(it)).unwrap())
    };
    let before = contents();
    for line in [
        "simrun exec --report ./app in.dat",
        "simrun exec --trace ./app in.dat",
        "simrun profile --html in.dat ./app",
        "simrun exec --report in.json ./app in.json",
        "simrun test --junit app.c app.c",
        "simrun --junit s.toml s.toml",
    ] {
        sandbox.run(line).assert_fails(2, "would overwrite");
        assert!(contents() == before, "{line}");
    }
}

#[test]
fn its_own_files_are_replaced_whatever_their_names() {
    let sandbox = Sandbox::with_app(WHERE, "");
    for _ in 0..2 {
        sandbox.run("simrun exec --report a --trace b --html c ./app").success();
        sandbox.run("simrun test --junit d app.c").success();
    }
    assert_eq!(sandbox.report("a").kernels, 1);
}

#[test]
fn two_outputs_cannot_share_a_file() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink("x.json", sandbox.path("link.json")).unwrap();
    for options in [
        "--report x.json --trace x.json",
        "--trace x.json --html ./x.json",
        "--report link.json --trace x.json",
    ] {
        sandbox.run(&format!("simrun exec {options} true")).assert_fails(2, "cannot both write");
    }
    sandbox
        .run("env SIMRUN_REPORT=x.json simrun exec --trace x.json true")
        .assert_fails(2, "cannot both write");
    assert!(!sandbox.path("x.json").exists());
    sandbox.run("simrun exec --trace /dev/null --html /dev/null true").success();
}
