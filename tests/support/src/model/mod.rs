//! OpenMP's mapping rules over a few words of memory, with the choices in `docs/runtime.md`.
//!
//! It shares no code with the runtime. An address is the index of a word.

mod construct;
mod program;
mod rules;
mod state;

pub use construct::{Attach, Item, Modifiers, entering, leaving, range};
pub use program::{Statement, program, statement};
use proptest::test_runner::{Config, RngSeed, contextualize_config};
pub use rules::Mistake;
pub use state::{Mapping, Model, Value, WORDS, is_pointer};

/// So many cases from a fixed seed, unless `PROPTEST_CASES` or `PROPTEST_RNG_SEED` say otherwise.
pub fn config(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(1);
    contextualize_config(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}
