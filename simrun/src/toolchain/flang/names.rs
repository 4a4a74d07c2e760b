//! Gives each mapped item its name.
//!
//! In flang's MLIR, an item has its name as an attribute, but the offload runtime is told the name
//! in the item's location. Only an item that a clause lists has one there. Implicitly mapped
//! variables do not, and nor does the data of an allocatable or a pointer.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::ir;

/// These print each operation on one line with its location, in the one form that loses nothing.
pub const PRINT_OPTIONS: [&str; 3] =
    ["-mlir-print-debuginfo", "-mlir-print-local-scope", "-mlir-print-op-generic"];

const ITEM: &str = " = \"omp.map.info\"(";

/// The data of an allocatable or a pointer is the only item with a second operand for its address.
const IS_DATA: &str = "operandSegmentSizes = array<i32: 1, 1,";

/// Whether IR has an item with no name.
pub fn are_missing(code: &str) -> bool {
    code.lines().any(|line| line.contains(" c\";/") && line.contains(";unknown;"))
}

/// MLIR with each item's name in its location.
pub fn add(mlir: &str) -> String {
    // Data comes just before its descriptor, which has the name and the same first operand.
    let mut descriptors = HashMap::new();
    let mut rename = |line: &str| {
        let operand = line.split_once(ITEM)?.1.split([',', ')']).next()?;
        let own = line.split_once(", name = \"")?.1.split_once("\", ")?.0;
        let name = match own {
            "" if line.contains(IS_DATA) => descriptors.get(operand).cloned()?,
            "" => return None,
            // This is how flang names a component that it maps by itself.
            _ => own.strip_suffix(".implicit_map").map_or(own.into(), |it| it.replace('.', "%")),
        };
        descriptors.insert(operand.to_owned(), name.clone());
        let (operation, location) = line.rsplit_once(" loc(\"/")?;
        Some(format!("{operation} loc(\"{name}\"(\"/{location})"))
    };
    let mut lines: Vec<_> =
        mlir.lines().rev().map(|line| rename(line).unwrap_or_else(|| line.into())).collect();
    lines.reverse();
    lines.join("\n")
}

/// IR that was compiled from the file called `mlir`, with `source` as the file of its debug
/// information instead.
pub fn restore_file(code: &str, mlir: &str, source: &Path) -> Option<String> {
    let is_its_file = |line: &&str| {
        line.contains(" = !DIFile(")
            && ir::field(line, "filename").is_some_and(|it| it.ends_with(mlir))
    };
    let [source, folder] =
        [source, &std::env::current_dir().ok()?].map(|it| ir::escape(it.as_os_str().as_bytes()));
    Some(code.lines().filter(is_its_file).fold(code.into(), |code: String, line| {
        let number = line.split(' ').next().unwrap_or_default();
        code.replace(
            line,
            &format!("{number} = !DIFile(filename: \"{source}\", directory: \"{folder}\")"),
        )
    }))
}
