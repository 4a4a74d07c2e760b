//! The `printf` and `scanf` families, whose formats say which arguments point to the program's data.
//!
//! Nothing here allocates, since programs do call these functions in signal handlers.

use std::ffi::c_int;

use simrun_sys::intercept::{Call, Hook, VaList};
use simrun_sys::loaded::Handle;

use super::hook::{is_watching, plain_name, writes};
use super::strings::{read_string, write_string};

/// Arguments beyond this many are not looked at.
const MOST_ARGUMENTS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Print,
    PrintToString { is_limited: bool },
    Scan,
    ScanString,
}

/// The hook for a symbol, if it is one of these functions.
pub fn hook(symbol: &str) -> Option<Hook> {
    let (name, is_fortified) = plain_name(symbol);
    let (name, takes_list) = name.strip_prefix('v').map_or((name, false), |name| (name, true));
    // The numbers are the position of the format, and how many arguments a fortified form adds before it.
    let (action, format, added) = match name {
        "printf" => (Action::Print, 0, 1),
        "fprintf" | "dprintf" | "asprintf" => (Action::Print, 1, 1),
        "sprintf" => (Action::PrintToString { is_limited: false }, 1, 2),
        "snprintf" => (Action::PrintToString { is_limited: true }, 2, 2),
        "scanf" => (Action::Scan, 0, 0),
        "fscanf" => (Action::Scan, 1, 0),
        "sscanf" => (Action::ScanString, 1, 0),
        _ => return None,
    };
    let format = format + if is_fortified { added } else { 0 };
    // A call with an unknown number of arguments cannot be made again, so it goes to the form with a list.
    let with_list = std::sync::OnceLock::new();
    let name_with_list = symbol.replacen(name, &format!("v{name}"), 1);
    Some(Box::new(move |call| {
        if !is_watching() {
            return;
        }
        // SAFETY: the table follows the prototypes, and a function and its form with a list do the same.
        unsafe {
            let list = if takes_list {
                *(call.argument(format + 1) as *const VaList)
            } else {
                call.variadic(format + 1)
            };
            let text = call.argument(format);
            if text == 0 {
                return;
            }
            let text =
                std::slice::from_raw_parts(text as *const u8, read_string(text, usize::MAX, call));
            match action {
                Action::Print => return note_printed(text, list, call),
                Action::PrintToString { .. } => note_printed(text, list, call),
                Action::ScanString => _ = read_string(call.argument(0), usize::MAX, call),
                Action::Scan => {}
            }
            // The new argument may take the place of a variadic one, so the list reads a copy of the call.
            let original = call.clone();
            let list = if takes_list { list } else { original.variadic(format + 1) };
            let mut used_list = list;
            if !takes_list {
                let Some(function) =
                    *with_list.get_or_init(|| Handle::GLOBAL.find(&name_with_list, None))
                else {
                    return;
                };
                call.function = function;
                call.set_argument(format + 1, (&raw mut used_list).expose_provenance());
            }
            let Ok(count) = usize::try_from(call.forward(format + 2) as c_int) else { return };
            match action {
                Action::PrintToString { is_limited } => {
                    let room = if is_limited { call.argument(1) } else { usize::MAX };
                    writes(call.argument(0), room.min(count + 1), call.caller());
                }
                _ => note_scanned(text, list, count, call),
            }
        }
    }))
}

/// The part of a format that has yet to be read.
struct Format<'a> {
    rest: &'a [u8],
    /// The index of the next argument, for conversions that do not give one.
    next_argument: usize,
}

impl Format<'_> {
    fn take(&mut self, byte: u8) -> bool {
        self.rest.strip_prefix(&[byte]).inspect(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, is_taken: impl Fn(&u8) -> bool) -> &[u8] {
        self.rest
            .split_off(..self.rest.iter().take_while(|it| is_taken(it)).count())
            .unwrap_or_default()
    }

    /// Goes past the `%` of the next conversion, if there is one.
    fn find_conversion(&mut self) -> Option<()> {
        self.take_while(|it| *it != b'%');
        self.take(b'%').then_some(())
    }

    fn number(&mut self) -> Option<usize> {
        str::from_utf8(self.take_while(u8::is_ascii_digit)).ok()?.parse().ok()
    }

    /// The index that `2$` gives.
    fn given_index(&mut self) -> Option<usize> {
        let before = self.rest;
        let index = self.number().filter(|_| self.take(b'$'));
        if index.is_none() {
            self.rest = before;
        }
        index?.checked_sub(1)
    }

    fn index(&mut self, given: Option<usize>) -> usize {
        given.unwrap_or_else(|| {
            self.next_argument += 1;
            self.next_argument - 1
        })
    }

    /// Takes a length modifier, and gives the sizes of an integer and of a floating-point number with it.
    fn sizes(&mut self) -> (usize, usize) {
        match self.take_while(|it| b"hlLqjzZt".contains(it)) {
            b"" => (4, 4),
            b"hh" => (1, 4),
            b"h" => (2, 4),
            b"ll" | b"L" | b"q" => (8, 16),
            _ => (8, 8),
        }
    }
}

/// What one of `printf`'s conversions does with an argument.
#[derive(Clone, Copy)]
enum Printed {
    Integer,
    Double,
    LongDouble,
    String(Option<Precision>),
    /// `%n` stores an integer of this size.
    Count(usize),
}

#[derive(Clone, Copy)]
enum Precision {
    Fixed(usize),
    Argument(usize),
}

/// Visits the index and the use of each argument, as far as the format is understood.
fn for_each_printed(text: &[u8], mut visit: impl FnMut(usize, Printed)) -> Option<()> {
    let mut format = Format { rest: text, next_argument: 0 };
    loop {
        format.find_conversion()?;
        let given = format.given_index();
        format.take_while(|it| b"-+ #0'I".contains(it));
        let mut amount = |format: &mut Format<'_>| match format.take(b'*') {
            false => Precision::Fixed(format.number().unwrap_or(0)),
            true => {
                let given = format.given_index();
                let index = format.index(given);
                visit(index, Printed::Integer);
                Precision::Argument(index)
            }
        };
        amount(&mut format);
        let precision = format.take(b'.').then(|| amount(&mut format));
        let (integer, float) = format.sizes();
        let printed = match format.rest.split_off_first()? {
            b'%' | b'm' => continue,
            b's' if integer == 4 => Printed::String(precision),
            b'n' => Printed::Count(integer),
            it if b"aAeEfFgG".contains(it) && float == 16 => Printed::LongDouble,
            it if b"aAeEfFgG".contains(it) => Printed::Double,
            it if b"bBcCdiopsSuxX".contains(it) => Printed::Integer,
            _ => return None,
        };
        visit(format.index(given), printed);
    }
}

/// # Safety
/// The list must suit the format.
unsafe fn note_printed(text: &[u8], mut list: VaList, call: &Call) {
    let (mut kinds, mut values) = ([None; MOST_ARGUMENTS], [0; MOST_ARGUMENTS]);
    for_each_printed(text, |index, kind| {
        kinds.get_mut(index).into_iter().for_each(|it| *it = Some(kind))
    });
    for (kind, value) in kinds.into_iter().map_while(|kind| kind).zip(&mut values) {
        match kind {
            Printed::Double => list.skip_double(),
            Printed::LongDouble => list.skip_long_double(),
            // SAFETY: the caller's promise.
            _ => *value = unsafe { list.next_integer() },
        }
    }
    let value = |index: usize| values.get(index).copied().unwrap_or(0);
    for_each_printed(text, |index, kind| match kind {
        Printed::String(precision) => {
            let limit = precision.and_then(|precision| match precision {
                Precision::Fixed(limit) => Some(limit),
                Precision::Argument(index) => usize::try_from(value(index) as c_int).ok(),
            });
            // SAFETY: the caller's promise.
            unsafe { read_string(value(index), limit.unwrap_or(usize::MAX), call) };
        }
        Printed::Count(len) => writes(value(index), len, call.caller()),
        _ => {}
    });
}

/// Reports what a call of `scanf` has stored, given that it has assigned `count` items.
///
/// # Safety
/// The list must suit the format.
unsafe fn note_scanned(text: &[u8], list: VaList, mut count: usize, call: &Call) {
    let mut format = Format { rest: text, next_argument: 0 };
    while format.find_conversion().is_some() {
        let given = format.given_index();
        let is_skipped = format.take_while(|it| b"*'I".contains(it)).contains(&b'*');
        let (width, allocates, (integer, float)) =
            (format.number(), format.take(b'm'), format.sizes());
        let Some(&conversion) = format.rest.split_off_first() else { return };
        if conversion == b'[' {
            _ = (format.take(b'^'), format.take(b']'));
            format.take_while(|it| *it != b']');
        }
        if is_skipped || conversion == b'%' {
            continue;
        }
        if conversion != b'n' {
            let Some(left) = count.checked_sub(1) else { return };
            count = left;
        }
        let mut list = list;
        // SAFETY: the caller's promise. All of `scanf`'s arguments are pointers.
        let address = (0..=format.index(given)).fold(0, |_, _| unsafe { list.next_integer() });
        let len = match conversion {
            _ if allocates || conversion == b'p' => size_of::<usize>(),
            b'c' if integer == 4 => width.unwrap_or(1),
            b's' | b'[' if integer == 4 => {
                // SAFETY: the call has stored a string there.
                unsafe { write_string(address, call) };
                continue;
            }
            _ if b"aAeEfFgG".contains(&conversion) => float,
            _ if b"bdinouxX".contains(&conversion) => integer,
            // Wide characters are not followed.
            _ => continue,
        };
        writes(address, len, call.caller());
    }
}
