//! Prepares flang's IR for `--check`.
//!
//! The sanitizers' passes instrument only functions that are marked for them. Fortran's runtime
//! library is not instrumented at all, so each call of it that reads or writes the program's data
//! gets a call of one of the checker's hooks before it. Those are in `sim-plugin/check`.

use std::fmt::Write;

use super::ir::{self, Call};

/// What clang's front end gives each function of a checked build. A hook must see its caller.
const ATTRIBUTES: &str = "sanitize_address sanitize_thread \"disable-tail-calls\"=\"true\"";

const DECLARATIONS: &str = "\
declare void @__simrun_load_array(ptr, ptr)
declare void @__simrun_store_array(ptr)
declare void @__simrun_copy_array(ptr, ptr)
declare void @__simrun_copy_back_array(ptr, ptr)
declare void @__simrun_load_namelist(ptr)
declare void @__simrun_loadN(i64, i64)
declare void @__simrun_storeN(i64, i64)
";

/// The start of the name of each routine of Fortran's runtime library.
const LIBRARY: &str = "_FortranA";

/// What a routine does with the program's data. The numbers are those of its arguments.
#[derive(Clone, Copy)]
enum Use {
    /// It uses the values of the array that a descriptor describes.
    Load(usize),
    /// The same, for the elements that its optional `mask` argument selects.
    Reduce(usize),
    /// The same, with a mask that is always there.
    LoadWhere(usize, usize),
    Store(usize),
    /// It assigns its second argument to its first.
    Assign,
    /// It copies an array into memory that it allocates, so some elements may be undefined.
    Duplicate(usize),
    /// It assigns to its first argument the contiguous copy of that which a procedure was given.
    CopyBack,
    LoadNamelist(usize),
    LoadBytes(usize, Len),
    StoreBytes(usize, Len),
}

#[derive(Clone, Copy)]
enum Len {
    Fixed(usize),
    Argument(usize),
}

/// What the routine with this name after [`LIBRARY`] does, as flang's headers in `flang/Runtime` say.
fn uses_of(routine: &str) -> Vec<Use> {
    use Len::*;
    use Use::*;
    let is = |starts: &[&str]| starts.iter().any(|start| routine.starts_with(start));
    // A routine whose result is an array, a string or a complex number takes that first.
    let has_result = is(&["Cpp", "Maxloc", "Minloc"])
        || ["Dim", "Character"].iter().any(|part| routine.contains(part));
    let first = usize::from(has_result);
    match routine {
        _ if is(&["Assign", "ShallowCopyDirect"]) => vec![Assign],
        "CopyOutAssign" => vec![CopyBack],
        "AllocatableAllocateSource" | "PointerAllocateSource" | "PushArrayConstructorValue" => {
            vec![Duplicate(1)]
        }
        "CopyInAssign" | "ShallowCopy" | "Reshape" | "Spread" | "Transpose" => vec![Duplicate(1)],
        _ if is(&["Cshift", "Transfer"]) => vec![Duplicate(1)],
        "Pack" => vec![LoadWhere(1, 2)],
        "Unpack" => vec![Load(2)],
        "RandomNumber" => vec![Store(0)],
        _ if is(&["Matmul"]) => vec![Load(1), Load(2)],
        _ if is(&["DotProduct", "CppDotProduct"]) => vec![Load(first), Load(first + 1)],
        _ if is(&["Sum", "CppSum", "Product", "CppProduct", "IAll", "IAny", "IParity"])
            || is(&["Maxval", "Minval", "Maxloc", "Minloc"]) =>
        {
            vec![Reduce(first)]
        }
        "Findloc" | "FindlocDim" => vec![Reduce(1)],
        "All" | "AllDim" | "Any" | "AnyDim" => vec![Load(first)],
        _ if is(&["Count", "Parity", "Norm2"]) => vec![Load(first)],
        "Trim" | "Adjustl" | "Adjustr" | "Repeat" => vec![Load(1)],
        "LenTrim1" | "Index1" | "Scan1" | "Verify1" => vec![LoadBytes(0, Argument(1))],
        "CharacterCompareScalar1" => vec![LoadBytes(0, Argument(2)), LoadBytes(1, Argument(3))],

        "ioOutputDescriptor" | "ioOutputDerivedType" => vec![Load(1)],
        "ioOutputAscii" => vec![LoadBytes(1, Argument(2))],
        "ioOutputNamelist" => vec![LoadNamelist(1)],
        "ioInputDescriptor" | "ioInputDerivedType" => vec![Store(1)],
        "ioInputAscii" | "ioInputInteger" => vec![StoreBytes(1, Argument(2))],
        "ioInputLogical" => vec![StoreBytes(1, Fixed(1))],
        "ioInputReal32" => vec![StoreBytes(1, Fixed(4))],
        "ioInputReal64" | "ioInputComplex32" => vec![StoreBytes(1, Fixed(8))],
        "ioInputComplex64" => vec![StoreBytes(1, Fixed(16))],
        "ioBeginInternalListInput" | "ioBeginInternalFormattedInput" => {
            vec![LoadBytes(0, Argument(1))]
        }
        "ioBeginInternalListOutput" | "ioBeginInternalFormattedOutput" => {
            vec![StoreBytes(0, Argument(1))]
        }
        _ => Vec::new(),
    }
}

/// Unoptimised IR with its functions marked, and with hooks before its calls of the library.
pub fn add(code: &str) -> String {
    let mut changed = String::new();
    // `inquire (iolength=…)` passes its list to the routines for output, which then read nothing.
    let mut inquiry = None;
    let lines: Vec<_> = code.lines().collect();
    for (number, line) in lines.iter().enumerate() {
        if line.starts_with("define ") {
            inquiry = None;
        } else if let Some(call) = Call::parse(line, LIBRARY) {
            let routine = &call.function[LIBRARY.len()..];
            if routine == "ioBeginInquireIoLength" {
                inquiry = line.split_whitespace().next();
            } else if inquiry != call.arguments.first().copied()
                && !is_copied_back(&call, &lines[number..])
            {
                for (index, used) in uses_of(routine).into_iter().enumerate() {
                    changed.extend(hook(&call, used, &format!("%simrun.{number}.{index}")));
                }
            }
        }
        _ = writeln!(changed, "{}", marked(line).as_deref().unwrap_or(line));
    }
    changed + DECLARATIONS
}

/// Whether a call makes a contiguous copy of an argument that is not `intent(in)`. The procedure may
/// only write to that copy, so nothing is known of its use until it is copied back.
fn is_copied_back(call: &Call<'_>, later_lines: &[&str]) -> bool {
    let mut ends =
        later_lines.iter().filter_map(|line| Call::parse(line, "_FortranACopyOutAssign"));
    call.function == "_FortranACopyInAssign"
        && ends
            .find(|end| end.arguments[1] == call.arguments[0])
            .is_none_or(|end| end.arguments[0] != "null")
}

/// The first line of a function with [`ATTRIBUTES`], if that is what `line` is.
fn marked(line: &str) -> Option<String> {
    let name = line.strip_prefix("define ")?.split_once('@')?.1;
    let (_, rest) = ir::split_list(name.split_once('(')?.1)?;
    let rest = [" unnamed_addr", " local_unnamed_addr"]
        .into_iter()
        .find_map(|word| rest.strip_prefix(word))
        .unwrap_or(rest);
    Some(format!("{} {ATTRIBUTES}{rest}", &line[..line.len() - rest.len()]))
}

/// The lines that tell the checker of one use. `temporary` is a free name for a value.
fn hook(call: &Call<'_>, used: Use, temporary: &str) -> Option<String> {
    let argument = |index: usize| call.arguments.get(index).copied();
    let location = call.location.map(|it| format!(", !dbg {it}")).unwrap_or_default();
    let with_pointers = |hook: &str, pointers: &[&str]| {
        format!("  call void @__simrun_{hook}(ptr {}){location}\n", pointers.join(", ptr "))
    };
    let with_bytes = |hook: &str, start: usize, len: Len| {
        let len = match len {
            Len::Fixed(len) => len.to_string(),
            Len::Argument(index) => argument(index)?.into(),
        };
        Some(format!(
            "  {temporary} = ptrtoint ptr {} to i64\n  \
             call void @__simrun_{hook}(i64 {temporary}, i64 {len}){location}\n",
            argument(start)?
        ))
    };
    Some(match used {
        Use::Load(array) => with_pointers("load_array", &[argument(array)?, "null"]),
        Use::Reduce(array) => with_pointers("load_array", &[argument(array)?, mask_of(call)?]),
        Use::LoadWhere(array, mask) => {
            with_pointers("load_array", &[argument(array)?, argument(mask)?])
        }
        Use::Store(array) => with_pointers("store_array", &[argument(array)?]),
        Use::Assign => with_pointers("copy_array", &[argument(0)?, argument(1)?]),
        Use::CopyBack => with_pointers("copy_back_array", &[argument(0)?, argument(1)?]),
        Use::Duplicate(array) => with_pointers("copy_array", &["null", argument(array)?]),
        Use::LoadNamelist(group) => with_pointers("load_namelist", &[argument(group)?]),
        Use::LoadBytes(start, len) => with_bytes("loadN", start, len)?,
        Use::StoreBytes(start, len) => with_bytes("storeN", start, len)?,
    })
}

/// A reduction's mask is its last argument, unless it finds a location and so ends in `back`.
fn mask_of<'a>(call: &Call<'a>) -> Option<&'a str> {
    call.arguments.iter().rev().nth(usize::from(call.function.contains("loc"))).copied()
}
