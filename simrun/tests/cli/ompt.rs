//! A tool's callbacks.

use crate::sandbox::Sandbox;

const OBSERVED: &str = include_str!("../sources/observed.c");

const RACING: &str = "
int main(void) {
#pragma omp parallel for num_threads(8)
  for (int i = 0; i < 64; i++) {
    int x = i;
#pragma omp target map(x) device(i % 2)
    x++;
  }
}
";

/// Builds the program and the tool, and returns the command that runs them together.
fn build(sandbox: &Sandbox, clang: u32, program: &str) -> &'static str {
    sandbox.write("tool.c", include_str!("../sources/tool.c"));
    sandbox.write("observed.c", program);
    sandbox.run("clang-19 -fopenmp -shared -fPIC tool.c -o tool.so").success();
    sandbox.run(&format!("env SIMRUN_CC=clang-{clang} simrun cc -rdynamic observed.c")).success();
    "OMP_TOOL_LIBRARIES=./tool.so timeout 120 simrun exec --devices 2 ./a.out"
}

#[test]
fn a_tool_that_calls_the_api_hears_of_everything_in_either_form() {
    for clang in [19, 22] {
        let sandbox = Sandbox::new();
        let run = build(&sandbox, clang, OBSERVED);
        let plain = sandbox.run(&format!("env {run}")).success();
        let emi = sandbox.run(&format!("env EMI=1 {run}")).success();
        insta::allow_duplicates! {
            insta::assert_snapshot!("plain", plain);
            insta::assert_snapshot!("emi", emi);
        }
        let eager = sandbox.run(&format!("env LIBOMPTARGET_LAZY_DEVICE_INIT=0 {run}")).success();
        assert_eq!(eager, plain);
        assert_eq!(sandbox.run(&format!("env OMP_TOOL=disabled {run}")).success(), "");
    }
}

#[test]
fn racing_threads_hear_of_a_device_first_and_libomp_is_opened_by_no_other_name() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run(&format!("env EMI=1 LD_DEBUG=files {}", build(&sandbox, 19, RACING)));
    let heard = &ran.stdout;
    assert!(ran.status == Some(0) && !heard.contains("WRONG"), "{heard}");
    assert_eq!(heard.matches("end target").count(), 64);
    for device in 0..2 {
        let [started, loaded, used] = ["initialize", "load", "on"]
            .map(|word| heard.find(&format!("{word} {device} ")).expect(word));
        assert!(started < loaded && loaded < used, "{heard}");
    }
    assert_eq!(heard.matches("initialize").count(), 2);
    assert!(ran.stderr.contains("file=libomp.so.5 ") && !ran.stderr.contains("file=libomp.so "));
}
