//! Tests of the engine as a whole. `machine` plays a program and its runtime, `findings` has one case
//! for each rule of the manual, and `properties` compares the engine with naive models. `summaries` runs the
//! inline checks.

mod findings;
mod machine;
mod properties;
mod summaries;
