//! Where a real GPU and the virtual one disagree.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

#[derive(Serialize)]
pub struct Difference {
    /// The program or the instruction.
    pub subject: String,
    pub real: String,
    #[serde(rename = "virtual")]
    pub simulated: String,
    /// Whether both are right, since nothing says what a GPU must do here.
    #[serde(rename = "allowed")]
    pub is_allowed: bool,
}

/// Prints and writes every difference, and returns whether all are allowed.
pub fn report(differences: &[Difference], path: &Path) -> Result<bool> {
    for Difference { subject, real, simulated, is_allowed } in differences {
        let word = if *is_allowed { "differs" } else { "DIFFERS" };
        println!("{word} {subject}: {real} on the real GPU, {simulated} on the virtual one");
    }
    let allowed = differences.iter().filter(|it| it.is_allowed).count();
    println!("differences: {} wrong, {allowed} allowed", differences.len() - allowed);
    std::fs::write(path, serde_json::to_string_pretty(differences)?)?;
    Ok(allowed == differences.len())
}
