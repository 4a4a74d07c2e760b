//! Reads and links PTX, the assembly language that compilers emit for NVIDIA's GPUs.
//!
//! [`parse`] turns text into a [`Module`], in which every name has been resolved to a register, a
//! label or a symbol. It checks the form of each instruction, and leaves the meaning to the engine.
//! [`link`] then joins the symbols of several modules.

#![forbid(unsafe_code)]

pub mod embedded;
mod frames;
mod link;
mod module;
mod parser;
mod shuffles;
#[cfg(test)]
mod tests;

pub use link::{Linked, SymbolId, link};
pub use module::*;
pub use parser::{MAX_MODULE_BYTES, MAX_NESTING, parse};

/// Why a text is not a module, or why modules cannot be linked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("PTX line {line}: {cause}, in `{text}`")]
pub struct Error {
    /// The line of the module, from 1.
    pub line: usize,
    /// That line's text, shortened if it is long.
    pub text: String,
    /// What is wrong with it.
    pub cause: String,
}

impl Error {
    /// An error about the line of `text` that holds the byte at `offset`.
    pub fn at(text: &str, offset: usize, cause: impl Into<String>) -> Self {
        const LONGEST: usize = 120;
        let before = &text[..text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or_default().trim();
        let words: Vec<_> = line[..line.floor_char_boundary(LONGEST)].split_whitespace().collect();
        Self { line: before.matches('\n').count() + 1, text: words.join(" "), cause: cause.into() }
    }
}
