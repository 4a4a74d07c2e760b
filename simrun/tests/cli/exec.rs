//! `simrun exec` and `simrun env`: what reaches the program, and what comes back.

use crate::sandbox::{Ran, Sandbox, WHERE};

#[test]
fn streams_arguments_and_status_pass_through() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "in\n").script("show", "cat; printf '<%s>' \"$@\" >&2; exit 42");
    let input = std::fs::File::open(sandbox.path("input")).unwrap();
    let ran = Ran::of(sandbox.command("simrun exec ./show --devices '' -- 'a b'").stdin(input));
    assert_eq!(ran.shown(), "status: 42\n--- stdout\nin\n--- stderr\n<--devices><><--><a b>");
}

#[test]
fn the_auditor_leaves_room_for_thread_local_storage_and_brings_no_second_libc() {
    let sandbox = Sandbox::new();
    sandbox.write("tls.c", "__thread char cache[6000]; char *mine(void) { return cache; }");
    sandbox.write("main.c", "char *mine(void); int main(void) { return *mine(); }");
    sandbox.run("cc -shared -fPIC -ftls-model=initial-exec tls.c -o libtls.so").success();
    sandbox.run("cc main.c ./libtls.so").success();
    sandbox.run("simrun exec ./a.out").success();
    assert_eq!(sandbox.run("simrun exec grep -c r-xp.*/libc.so /proc/self/maps").success(), "1\n");
}

#[test]
fn a_program_that_cannot_run_gets_a_shells_status() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "");
    sandbox.run("simrun exec -- ./absent").assert_fails(127, "cannot run ./absent: No such file");
    sandbox.run("simrun exec -- ./data").assert_fails(126, "cannot run ./data: Permission denied");
}

#[test]
fn options_choose_the_devices_with_exec_and_with_env() {
    let sandbox = Sandbox::new();
    sandbox.write("where.c", WHERE).write("three.toml", "[[device]]\n".repeat(3));
    sandbox.run("simrun cc where.c").success();
    for (line, devices) in [
        ("simrun exec ./a.out", 4),
        ("simrun exec --devices 2 --isolation none --plugin sim ./a.out", 2),
        ("simrun exec --scenario three.toml ./a.out", 3),
        ("simrun exec --scenario three.toml --devices 5 ./a.out", 5),
        ("simrun exec --devices 2 simrun exec --isolation none ./a.out", 2),
        (r#"sh -c 'eval "$(simrun env --devices 1)"; ./a.out'"#, 1),
    ] {
        assert_eq!(sandbox.run(line).success(), sandbox.on_our_runtime(devices), "{line}");
    }
    for line in ["simrun exec --devices 0 ./a.out", "simrun exec --plugin cuda ./a.out"] {
        assert!(sandbox.run(line).stdout.starts_with("host of 0\n"), "{line}");
    }
}

#[test]
fn env_keeps_text_as_text_and_can_be_repeated() {
    let sandbox = Sandbox::new();
    let text = "it's $(touch x) `touch y` \"!\"\n\\";
    sandbox.write("s.toml", format!("[program.env]\nTEXT = {text:?}")).script(
        "twice",
        r#"export LD_LIBRARY_PATH=/mine
        eval "$(simrun env --scenario s.toml)"; eval "$(simrun env)"
        printenv TEXT LD_LIBRARY_PATH LD_AUDIT"#,
    );
    let runtime = sandbox.runtime();
    assert_eq!(
        sandbox.run("sh twice").success(),
        format!("{text}\n{runtime}:/mine\n{runtime}/libsimrun_redirect.so\n")
    );
}

#[test]
fn bad_options_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "[[fault]]\ndevice = 3\nop = 'init'\neffect = 'fail'");
    for (line, message) in [
        ("simrun exec --devices 65 true", "65 is not in 0..=64"),
        ("simrun exec --plugin rocm true", "expected cuda, hsa, sim, sim-gpu or the path"),
        ("simrun exec --no-such -- true", "unexpected argument '--no-such'"),
        ("simrun exec --scenario absent.toml true", "absent.toml: No such file"),
        ("simrun env --scenario s.toml --devices 2", "--devices 2: a fault names device 3"),
        ("env SIMRUN_SIM=[ simrun exec true", "simrun: error: SIMRUN_SIM: "),
    ] {
        sandbox.run(line).assert_fails(2, message);
    }
}
