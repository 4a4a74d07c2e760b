//! What a bundle holds, and what is expected of each program.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::instructions::Case;
use crate::toolchain::{Build, Compiler, Vendor};

/// The contents of a bundle.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub architecture: String,
    pub vendor: Vendor,
    /// By their folders below `programs`.
    pub programs: BTreeMap<String, Program>,
    pub instructions: Vec<Case>,
}

impl Manifest {
    pub const FILE: &str = "manifest.json";
}

/// What a program is there for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Correct,
    /// It has a mistake, for which the virtual GPU must give a finding of this kind.
    Mistake(String),
    /// It is such a program with its mistake corrected, and prints nothing in particular.
    Twin,
    Benchmark,
}

/// How one program is run and judged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub role: Role,
    /// Why it has not been built.
    pub left_out: Option<String>,
    pub env: BTreeMap<String, String>,
    /// All that it must print, if that is not `ok`.
    pub stdout: Option<String>,
    /// It must fail, with this text in its message.
    pub error: Option<String>,
    pub needs_unified_memory: bool,
    /// Whether it uses libgomp, and so no part of Simrun on a real GPU.
    pub is_from_gcc: bool,
    /// Whether LLVM 19's runtime can run it too.
    pub is_from_clang_19: bool,
}

impl Program {
    pub fn new(role: Role, build: Build) -> Self {
        Self {
            role,
            left_out: None,
            env: BTreeMap::new(),
            stdout: None,
            error: None,
            needs_unified_memory: false,
            is_from_gcc: build.compiler.is_gcc(),
            is_from_clang_19: build.compiler == Compiler::Clang19,
        }
    }
}
