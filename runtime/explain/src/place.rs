//! Chooses the line of the user's own source that stands for a stack.

use std::path::Path;

use simrun_events::file_name;
use simrun_events::findings::{SourceFrame, SourcePlace};

/// A path with one of these in it is a header or a library of the system's or of the compiler's.
const SYSTEM_SOURCES: [&str; 11] = [
    "/usr/local/include/",
    "/boost/test/",
    "/libgomp/",
    "/usr/include/",
    "/include/c++/",
    "/lib/clang/",
    "/lib/gcc/",
    "/newlib/",
    "/libgcc/",
    "/libatomic/",
    "/libgfortran/",
];

/// The starts of the names of the files of test frameworks, which projects often keep beside their own.
const TEST_FRAMEWORKS: [&str; 10] = [
    "gtest.",
    "gtest-",
    "gmock.",
    "gmock-",
    "catch.hpp",
    "catch_amalgamated.",
    "doctest.h",
    "unity.c",
    "cmocka.",
    "CuTest.c",
];

pub fn is_users_source(file: &str) -> bool {
    let name = file_name(file);
    let is_framework = TEST_FRAMEWORKS.iter().any(|start| name.starts_with(start))
        || name.starts_with("catch_") && file.contains("/catch2/");
    !is_framework && !SYSTEM_SOURCES.iter().any(|part| file.contains(part))
}

/// The innermost line of the user's own source, with its column.
pub fn innermost_place(stack: &[SourceFrame]) -> Option<(SourcePlace, Option<u32>)> {
    stack.iter().find_map(|frame| {
        let file = frame.file.as_ref().filter(|file| is_users_source(file))?.clone();
        Some((SourcePlace { file, line: frame.line? }, frame.column))
    })
}

/// A construct's file is named as the compiler was given it. The stack may know its whole path.
pub fn locate<'a>(
    place: &SourcePlace,
    stack: impl Iterator<Item = &'a SourceFrame>,
) -> SourcePlace {
    let given = Path::new(place.file.trim_start_matches("./"));
    let whole = stack.filter_map(|it| it.file.as_ref()).find(|it| Path::new(it).ends_with(given));
    SourcePlace { file: whole.unwrap_or(&place.file).clone(), line: place.line }
}
