//! Random valid programs print what the model says, and give no finding.

use proptest::collection::vec;
use proptest::prelude::*;
use simrun_test_support::model::{config, program, statement};

use crate::sandbox::Sandbox;

proptest! {
    // Each attempt to shrink a failure runs the compilers.
    #![proptest_config(ProptestConfig { max_shrink_iters: 40, ..config(2) })]

    #[test]
    fn their_output_agrees_with_the_model(blocks in vec(vec(statement(), 1..20), 1..=10)) {
        let (sandbox, (source, output)) = (Sandbox::new(), program(&blocks));
        sandbox.write("main.c", &source);
        for (clang, isolation) in [(19, "process"), (22, "none")] {
            let compile = "simrun cc -g -fopenmp-version=51 main.c -o main";
            sandbox.run(&format!("env SIMRUN_CC=clang-{clang} {compile}")).success();
            let exec = format!("simrun exec --isolation {isolation} ./main");
            let printed = sandbox.run(&format!("env OMP_TARGET_OFFLOAD=mandatory {exec}")).success();
            prop_assert_eq!(&printed, &output, "clang {}:\n{}", clang, source);
        }
    }
}
