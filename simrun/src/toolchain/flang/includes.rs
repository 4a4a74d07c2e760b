//! Gives the code of an included file its own file and lines.
//!
//! flang's MLIR has such code at a chain of places, from the included file outwards. On the way to IR,
//! the chain becomes no line at all, or the included file's line in the including file. So each chain
//! is replaced by its first place, with the number of that file in the high bits of the column, which
//! do reach the IR.

use std::fs;
use std::path::Path;

use memchr::memmem;
use regex_lite::{Captures, Regex};

use super::ir;

/// LLVM keeps 16 bits of a column. The low ones stay the real column.
const COLUMN_BITS: u32 = 10;
const COLUMN_MASK: usize = (1 << COLUMN_BITS) - 1;
const MAX_FILES: usize = (1 << (16 - COLUMN_BITS)) - 1;

const CHAIN: &str =
    r#"fused<#fir<loc_kind_array\[[^\]]*\]>>\["([^"]*)":(\d+):(\d+)(?:, "[^"]*":\d+:\d+)*\]"#;

/// Whether a source file may have an `include` line or an `#include` directive.
pub fn may_be_in(source: &Path) -> bool {
    // Reading a pipe would take the source away from flang.
    let text = source.is_file().then(|| fs::read(source).ok()).flatten().unwrap_or_default();
    memmem::find(&text.to_ascii_lowercase(), b"include").is_some()
}

/// The included files that have code, in the order of their numbers, which start at 1.
#[derive(Default)]
pub struct Includes(Vec<String>);

impl Includes {
    /// MLIR with each chain of places replaced.
    pub fn encode(&mut self, mlir: &str) -> String {
        let chain = Regex::new(CHAIN).expect("the pattern is valid");
        let mut first_place = |found: &Captures<'_>| {
            let (file, line) = (&found[1], &found[2]);
            let index = self.0.iter().position(|known| known == file).unwrap_or(self.0.len());
            if index == MAX_FILES {
                return found[0].to_owned();
            } else if index == self.0.len() {
                self.0.push(file.into());
            }
            let column = found[3].parse().unwrap_or(0).min(COLUMN_MASK);
            format!("\"{file}\":{line}:{}", (index + 1) << COLUMN_BITS | column)
        };
        let mut encoded = String::new();
        for line in mlir.split_inclusive('\n') {
            // The pattern is slow, and a line is mostly types.
            let (before, rest) = line.split_at(line.find("fused<#fir<").unwrap_or(line.len()));
            encoded.extend([before, &chain.replace_all(rest, &mut first_place)]);
        }
        encoded
    }

    /// IR from that MLIR, with each location in its right file.
    pub fn decode(&self, code: &str) -> String {
        let moved = |line: &str| {
            let location = line.split_once(" = ")?.1.trim_start_matches("distinct ");
            let is_location = location.starts_with("!DILocation(");
            let column: usize = is_location.then(|| ir::field(line, "column"))??.parse().ok()?;
            let file = self.0.get((column >> COLUMN_BITS).checked_sub(1)?)?;
            let scope = ir::field(line, "scope")?;
            let block = ir::scope_in_file(scope, file);
            Some(line.replacen(
                &format!("column: {column}, scope: {scope}"),
                &format!("column: {}, scope: {block}", column & COLUMN_MASK),
                1,
            ))
        };
        code.split_inclusive('\n').map(|line| moved(line).unwrap_or_else(|| line.into())).collect()
    }
}
