//! `examples/plugin`: a plugin written in C against the header.

use crate::sandbox::Sandbox;

const PROGRAM: &str = r#"
#include <omp.h>
#include <stdio.h>
int scale = 2;
#pragma omp declare target(scale)
int main(void) {
  int data[] = {1, 2, 3}, a = 1, b = 1, c = 1, d = 1, on_host = 1;
  scale = 10;
#pragma omp target update to(scale)
  scale = 0;
#pragma omp target map(data[1 : 2]) map(from : on_host)
  {
    on_host = omp_is_initial_device();
    data[2] = data[1] * scale + a + b + c + d;
  }
  printf("%d, on_host %d, of %d\n", data[2], on_host, omp_get_num_devices());
  return omp_target_alloc((size_t)1 << 60, 0) != NULL;
}
"#;

#[test]
fn the_example_plugin_lists_its_device_runs_kernels_and_explains_failures() {
    let sandbox = Sandbox::new();
    sandbox.copy("examples/plugin/host_plugin.c").copy("runtime/plugin-api/include");
    sandbox
        .run("cc -std=c11 -Wall -Werror -shared -fPIC -I include host_plugin.c -o p.so")
        .success();
    let listing = sandbox.run("simrun devices --plugin ./p.so").success();
    assert!(listing.contains("0: Example device (x86-64, "), "{listing}");

    sandbox.write("app.c", PROGRAM).run("simcc app.c -o app").success();
    let ran = sandbox.run("simrun exec --plugin ./p.so -- ./app");
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(0), "24, on_host 0, of 1\n"));
    assert!(ran.stderr.contains("(Example device): out of memory"), "{}", ran.stderr);

    let names = (0..33).map(|index| format!("v{index}")).collect::<Vec<_>>().join(", ");
    let many = format!("int {names};\nint main(void) {{\n#pragma omp target\n{names};\n}}");
    sandbox.write("many.c", many).run("simcc -w many.c -o many").success();
    sandbox
        .run("env OMP_TARGET_OFFLOAD=mandatory simrun exec --plugin ./p.so -- ./many")
        .assert_fails(1, "the example device takes at most 32 arguments");
}

/// Builds the example plugin as `p.so` with some of its text replaced, and [`PROGRAM`] as `app`.
fn with_example(changes: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy("examples/plugin/host_plugin.c").copy("runtime/plugin-api/include");
    let change = |source: String, (old, new): &(&str, &str)| {
        assert_eq!(source.matches(old).count(), 1, "{old}");
        source.replace(old, new)
    };
    let source = changes.iter().fold(sandbox.read("host_plugin.c"), change);
    sandbox.write("p.c", source).run("cc -shared -fPIC -I include p.c -o p.so").success();
    sandbox.write("app.c", PROGRAM).run("simcc app.c -o app").success();
    sandbox
}

#[test]
fn faults_strike_any_plugin() {
    let sandbox = with_example(&[]);
    let exec = "env OMP_TARGET_OFFLOAD=mandatory simrun exec --plugin ./p.so";
    let ran = sandbox.run(&format!("{exec} --fault op=launch -- ./app"));
    ran.assert_fails(1, "injected fault: the scenario makes `launch` fail");
    assert!(ran.stderr.contains("(Example device)"), "{}", ran.shown());
    sandbox
        .run(&format!("{exec} --fault op=launch,nth=99 -- ./app"))
        .assert_fails(2, "never fired");
}

#[test]
fn any_plugin_can_report_a_finding() {
    let functions = r#"
        static simrun_reporter report;
        static simrun_status connect_to(simrun_reporter reporter, simrun_text_sink cause) {
          report = reporter;
          return SIMRUN_OK;
        }
        static simrun_status checked_launch(simrun_handle device, simrun_queue *queue,
                                            const simrun_launch *kernel, simrun_text_sink cause) {
          report(SIMRUN_URGENCY_ON_RETURN, text(getenv("KIND")), text("the kernel went too far"),
                 text(getenv("DETAILS")));
          return launch(device, queue, kernel, cause);
        }
        const simrun_table *simrun_plugin_table(void) {"#;
    let sandbox = with_example(&[
        ("const simrun_table *simrun_plugin_table(void) {", functions),
        (".launch = launch,", ".launch = checked_launch, .connect = connect_to,"),
    ]);
    let run =
        |variables| sandbox.run(&format!("env {variables} simrun exec --plugin ./p.so -- ./app"));
    let ran = run(r#"KIND=out-of-bounds DETAILS='{"help": "go less far"}'"#);
    ran.assert_fails(66, "error[out-of-bounds]: the kernel went too far");
    assert!(
        ran.stderr.contains("app.c:") && ran.stderr.contains("help: go less far"),
        "{}",
        ran.shown()
    );

    // A plugin's own mistake must not lose the program's.
    let ran = run("KIND=mystery DETAILS=[");
    ran.assert_fails(66, "error[device-fault]: the kernel went too far");
    assert!(ran.stderr.contains("`mystery` is none of the kinds"), "{}", ran.shown());
}
