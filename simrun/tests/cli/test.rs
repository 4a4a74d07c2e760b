//! `simrun test`.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};

use crate::sandbox::{Sandbox, WHERE, eventually};

/// Writes a test that is a shell script, which needs no compiler.
fn script_test(sandbox: &Sandbox, name: &str, body: &str) {
    sandbox.write(&format!("{name}/build.sh"), "install \"$(dirname \"$0\")/run\" main");
    sandbox.write(&format!("{name}/run"), format!("#!/bin/sh\n{body}\n"));
}

/// Shell commands that start a child, write its number to `pid_file` and never end.
fn hang(sandbox: &Sandbox, pid_file: &str) -> String {
    format!("sleep 600 & echo $! > '{}'; wait", sandbox.path(pid_file).display())
}

/// Each JUnit test case: its name, then the tag and type of its verdict.
fn junit_cases(xml: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(xml).unwrap();
    let describe = |case: roxmltree::Node| {
        let verdict = case.first_element_child().filter(|tag| !tag.has_tag_name("system-out"));
        let words = verdict
            .into_iter()
            .flat_map(|tag| [Some(tag.tag_name().name()), tag.attribute("type")]);
        [case.attribute("name")].into_iter().chain(words).flatten().collect::<Vec<_>>().join(" ")
    };
    document.descendants().filter(|node| node.has_tag_name("testcase")).map(describe).collect()
}

#[test]
fn outcomes_are_told_apart() {
    let sandbox = Sandbox::new();
    sandbox
        .write("t/one/same.c", "int main(void) { return VALUE; }")
        .write("t/two/same.c", "#include <stdio.h>\nint main(void) { puts(\"no\"); return 3; }")
        .write("t/skip.cpp", "int main() { return SKIP; }")
        .write("t/unbuilt/build.sh", "echo cannot >&2; exit 1")
        .write("t/no_main/build.sh", "")
        .write("t/.hidden/a.c", "")
        .write("t/notes.txt", "");
    script_test(&sandbox, "t/crash", "ulimit -c 0; kill -SEGV $$");
    script_test(&sandbox, "t/mandatory", "test $OMP_TARGET_OFFLOAD = mandatory");
    let options = "--junit out/junit.xml --keep kept --cxxflags -DSKIP=77 -- -DVALUE=0";
    let ran =
        sandbox.run(&format!("env OMP_TARGET_OFFLOAD=disabled simrun test t t/one {options}"));
    insta::assert_snapshot!(ran.shown());
    assert_eq!(
        junit_cases(&sandbox.read("out/junit.xml")),
        [
            "t/crash error crash",
            "t/mandatory properties",
            "t/no_main error compile-error",
            "t/one/same.c properties",
            "t/skip.cpp skipped",
            "t/two/same.c failure fail",
            "t/unbuilt error compile-error",
        ]
    );
    assert_eq!(sandbox.run("simrun exec kept/one/same.c/main").status, Some(0));
    assert_eq!(sandbox.run("simrun exec kept/two/same.c/main").status, Some(3));
    sandbox.assert_no_temporary_files();
}

#[test]
fn a_build_script_gets_the_compilers_the_flags_and_the_devices() {
    let sandbox = Sandbox::new();
    let build = r#"set -e; src=$(dirname "$0")
        $CC -Werror $OFFLOAD_FLAGS -c "$src/where.c" -Dmain=where -o where.o
        $CXX -Werror $OFFLOAD_FLAGS "$src/main.cpp" where.o -o main"#;
    let main = "#include <greeting.h>\n#include <iostream>\nextern \"C\" int where();
        int main() { std::cout << GREETING << std::endl; return where(); }";
    sandbox.write("t/build.sh", build).write("t/where.c", WHERE).write("t/main.cpp", main);
    sandbox.write("include/greeting.h", "#define GREETING TEXT");
    sandbox
        .run(r#"simrun test t --devices 2 --junit j.xml -- -Iinclude '-DTEXT="a $b"'"#)
        .success();
    let output = format!("<system-out>a $b\n{}", sandbox.on_our_runtime(2));
    assert!(sandbox.read("j.xml").contains(&output), "{}", sandbox.read("j.xml"));
}

#[test]
fn time_outs_and_exits_end_the_whole_group() {
    let sandbox = Sandbox::new();
    sandbox.write("build/build.sh", format!("mktemp >/dev/null; {}", hang(&sandbox, "build.pid")));
    script_test(&sandbox, "t/run", &hang(&sandbox, "run.pid"));
    script_test(&sandbox, "leaves", hang(&sandbox, "left.pid").trim_end_matches("wait"));
    let builds = sandbox.run("simrun test build --compile-timeout 3s");
    let runs = sandbox.run("simrun test t --timeout 3");
    insta::assert_snapshot!(builds.shown() + &runs.shown());
    sandbox.run("simrun test leaves").success();
    for pid_file in ["build.pid", "run.pid", "left.pid"] {
        sandbox.await_death(pid_file);
    }
    sandbox.assert_no_temporary_files();
}

#[test]
fn tests_run_at_once_and_ctrl_c_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    sandbox.write("t/a/build.sh", hang(&sandbox, "a.pid"));
    script_test(&sandbox, "t/b", &hang(&sandbox, "b.pid"));
    script_test(&sandbox, "t/c", &hang(&sandbox, "c.pid"));
    // A test harness that runs in the background has SIGINT ignored.
    let mut simrun =
        sandbox.command("env --default-signal simrun test -j2 t --junit j.xml").spawn().unwrap();
    let has_started = |name| sandbox.path(name).exists() && sandbox.read(name).ends_with('\n');
    eventually(|| has_started("a.pid") && has_started("b.pid"));
    kill_process(Pid::from_child(&simrun), Signal::INT).unwrap();
    assert_eq!(simrun.wait().unwrap().signal(), Some(libc::SIGINT));
    sandbox.await_death("a.pid");
    sandbox.await_death("b.pid");
    assert!(!sandbox.path("c.pid").exists() && !sandbox.path("j.xml").exists());
    sandbox.assert_no_temporary_files();
}

#[test]
fn junit_stays_valid_and_small_whatever_a_test_prints() {
    let sandbox = Sandbox::new();
    let noise = r"printf '<a>]]>&\000\001\033[31m\377\357\277\276\033]0;\nsafe\n'";
    script_test(&sandbox, "t/<\"&\u{1}", &format!("{noise}; seq 1 2000000; echo the end; exit 1"));
    let ran = sandbox.run("simrun test t --junit j.xml");
    assert!(!ran.stdout.contains(|letter: char| letter.is_control() && letter != '\n'));
    let xml = sandbox.read("j.xml");
    assert!(xml.len() < 100_000, "{}", xml.len());
    let document = roxmltree::Document::parse(&xml).unwrap();
    let output = document.descendants().find(|node| node.has_tag_name("system-out")).unwrap();
    let output = output.text().unwrap();
    assert!(output.starts_with("<a>]]>&") && output.contains("\nsafe\n1\n"), "{:?}", &output[..60]);
    assert!(output.contains(" bytes left out]\n") && output.ends_with("the end\n"));
}

#[test]
fn shards_share_out_every_test_once() {
    let sandbox = Sandbox::new();
    for name in ["a", "b", "c"] {
        script_test(&sandbox, &format!("t/{name}"), "");
    }
    let shard = |part| {
        sandbox.run(&format!("simrun test t --shard {part} --junit j.xml")).success();
        junit_cases(&sandbox.read("j.xml")).join(" ").replace(" properties", "")
    };
    assert_eq!(["1/2", "2/2", "4/4"].map(shard), ["t/a t/c", "t/b", ""]);
}

#[test]
fn a_tree_laid_out_as_openmp_vv_is_built_and_judged_by_its_conventions() {
    let sandbox = Sandbox::new();
    let header = r#"#include <stdio.h>
        #define END(word, status) \
          int main(void) { puts("[OMPVV_RESULT: t.c] Test " word " on the device."); return status; }"#;
    sandbox.write("vv/ompvv/ompvv.h", header).write("vv/ompvv/libompvv.h", "int zero(void);");
    sandbox.write("vv/ompvv/libompvv.c", "int zero(void) { return 0; }");
    for (name, ending) in [
        ("4.5/skips.c", r#"END("skipped", -667)"#),
        ("4.5/wraps.c", r#"END("failed", 1024)"#),
        ("5.2/links.c", "#include \"libompvv.h\"\nEND(\"passed\", zero() + (_OPENMP != 202111))"),
    ] {
        sandbox.write(&format!("vv/tests/{name}"), format!("#include \"ompvv.h\"\n{ending}"));
    }
    insta::assert_snapshot!(sandbox.run("simrun test vv/tests").shown());
}

#[test]
fn an_openmp_vv_test_gets_the_variable_in_its_name() {
    let sandbox = Sandbox::new();
    let expects = |variable: &str, value: &str| {
        format!(
            "#include <stdlib.h>\n#include <string.h>\n\
             int main(void) {{ return !!strcmp(getenv(\"{variable}\") ?: \"\", \"{value}\"); }}"
        )
    };
    sandbox.write("vv/ompvv/ompvv.h", "");
    for (name, variable, value) in [
        ("vv/test_omp_target_offload_env_DISABLED.c", "OMP_TARGET_OFFLOAD", "DISABLED"),
        ("vv/test_my_places_env_ll_caches.c", "MY_PLACES", "ll_caches"),
        ("other/test_my_places_env_cores.c", "MY_PLACES", ""),
    ] {
        sandbox.write(name, expects(variable, value));
    }
    assert!(sandbox.run("simrun test vv other").success().contains("3 tests: 3 passed"));
}

#[test]
fn bad_input_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("a.c", "").write("notes.txt", "");
    for (line, message) in [
        ("simrun test tmp", "no tests found in tmp"),
        ("simrun test absent", "cannot read absent: No such file"),
        ("simrun test notes.txt", "notes.txt is not a C, C++ or Fortran file"),
        ("simrun test a.c --shard 0/2", "expected I/N with I from 1 to N"),
        ("simrun test a.c --timeout soon", "\"soon\" is not a time"),
        ("simrun test a.c --junit a.c/j.xml", "cannot write a.c/j.xml"),
    ] {
        sandbox.run(line).assert_fails(2, message);
    }
}
