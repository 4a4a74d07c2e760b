//! What kernels print goes where the program's streams lead at that moment.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::sandbox::Sandbox;

fn built(body: &str) -> Sandbox {
    let head = "#include <fcntl.h>\n#include <stdio.h>\n#include <unistd.h>";
    Sandbox::with_app(&format!("{head}\nint main(void) {{\n{body}\n}}"), "")
}

#[test]
fn output_follows_freopen_and_dup2_on_both_streams() {
    let sandbox = built(
        r#"for (int i = 0; i < 3; i++) {
  printf("host %d\n", i);
#pragma omp target
  printf("out %d\n", i), fprintf(stderr, "err %d\n", i), write(1, "raw\n", 4);
  if (i == 2) break;
  if (i == 0) freopen("out1", "w", stdout);
  if (i == 1) stdout = fopen("out2", "w");
  dup2(creat(i ? "err2" : "err1", 0600), 2);
}"#,
    );
    let ran = sandbox.run("./app");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("host 0\nout 0\nraw\n", "err 0\n"));
    assert_eq!(
        ["out1", "err1", "err2"].map(|it| sandbox.read(it)),
        ["host 1\nout 1\nraw\n", "err 1\n", "err 2\n"]
    );
    assert!(sandbox.read("out2").starts_with("host 2\nout 2\n"));
}

#[test]
fn much_output_stays_whole_even_after_the_program_has_closed_our_descriptors() {
    let sandbox = built(
        r#"for (int round = 0; round < 2; round++) {
#pragma omp target
  for (int i = 0; i < 30000; i++) printf("%d\n", i);
  puts("host");
  closefrom(3);
  for (int i = 0; i < 20; i++) open("app.c", O_RDONLY);
}"#,
    );
    let round: String = (0..30000).map(|line| format!("{line}\n")).collect();
    assert!(sandbox.run("./app").success() == format!("{round}host\n").repeat(2));
}

#[test]
fn output_shows_while_a_kernel_runs_and_before_its_crash() {
    let sandbox = built("#pragma omp target\nfor (puts(\"running\");;) sleep(1);");
    let mut run = sandbox.command("./app").stdout(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(run.stdout.take().unwrap()).lines().next();
    run.kill().and_then(|()| run.wait()).unwrap();
    assert_eq!(first.unwrap().unwrap(), "running");
    let ran = built("#pragma omp target\nprintf(\"last words\"), __builtin_trap();").run("./app");
    ran.assert_prints(66, "last words");
}
