//! Each target on its seeds, and on the inputs in `regressions` that once broke it.

use std::fs;

use simrun_fuzz::*;

fn regressions(target: &str) -> impl Iterator<Item = Vec<u8>> {
    let folder = format!("{}/regressions/{target}", env!("CARGO_MANIFEST_DIR"));
    fs::read_dir(folder).into_iter().flatten().map(|entry| {
        let path = entry.unwrap().path();
        println!("{}", path.display());
        fs::read(path).unwrap()
    })
}

/// A seed that was refused early would leave the fuzzer little to find.
#[test]
fn image_seeds_get_as_far_as_a_launch_or_a_driver() {
    for (index, seed) in register_image::seeds().iter().enumerate() {
        let outcomes = register_image::outcomes(seed);
        let is_far = |outcome: &simrun_core::Result<()>| {
            let text = outcome.as_ref().map_err(ToString::to_string);
            text.err()
                .is_none_or(|text| text.contains("INVALID_IMAGE") || text.contains("hsa_code"))
        };
        assert!(outcomes.len() > 1 && outcomes[..2].iter().all(is_far), "{index}: {outcomes:#?}");
    }
}

#[test]
fn past_images_are_handled() {
    regressions("register_image").for_each(|input| register_image::run(&input));
}

#[test]
fn map_arguments_are_handled() {
    let inputs = regressions("map_arguments").chain(map_arguments::seeds());
    inputs.for_each(|input| map_arguments::run(&input));
}

#[test]
fn scenarios_and_recordings_are_handled() {
    regressions("scenario").chain(scenario::seeds()).for_each(|input| scenario::run(&input));
}

/// Only the last seed has a loop, which keeps it from being run.
#[test]
fn ptx_seeds_run_and_past_modules_are_handled() {
    let ran: Vec<_> = ptx::seeds().iter().map(|seed| ptx::kernels_run(seed)).collect();
    assert_eq!(ran, [1, 1, 1, 1, 1, 0]);
    regressions("ptx").for_each(|input| ptx::run(&input));
}
