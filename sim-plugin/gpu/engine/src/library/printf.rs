//! A kernel's `printf`. As on a GPU, the host's C library formats each conversion.

use std::ffi::{CString, c_char};

use crate::access::Word;
use crate::block::Context;
use crate::fault::StepResult;
use crate::warp::WarpState;

/// The most that one call prints, which is the size of a GPU's whole buffer for output.
const MAX_OUTPUT: usize = 1 << 20;

/// Reads a C string, or its first `most` bytes.
pub(super) fn read_text(
    warp: &mut WarpState,
    context: &mut Context<'_>,
    lane: usize,
    address: u64,
    most: usize,
) -> StepResult<CString> {
    let mut bytes = Vec::new();
    while address != 0 && bytes.len() < most.min(MAX_OUTPUT) {
        match context.read::<u8>(warp, lane, address.wrapping_add(bytes.len() as u64))? {
            0 => break,
            byte => bytes.push(byte),
        }
    }
    Ok(CString::new(if address == 0 { b"(null)".into() } else { bytes }).unwrap_or_default())
}

/// The arguments of one call. Each lies at the next address that is a multiple of its size.
struct Arguments<'a, 'c> {
    warp: &'a mut WarpState,
    context: &'a mut Context<'c>,
    lane: usize,
    next: u64,
    taken: u64,
}

impl Arguments<'_, '_> {
    fn take<T: Word>(&mut self) -> StepResult<T> {
        let size = size_of::<T>() as u64;
        let address = self.next.wrapping_add(size - 1) & !(size - 1);
        (self.next, self.taken) = (address.wrapping_add(size), self.taken + 1);
        self.context.read(self.warp, self.lane, address)
    }

    /// Reads a width or a precision: digits, or a `*` that stands for an argument.
    fn number(&mut self, format: &mut &[u8]) -> StepResult<i32> {
        let most = MAX_OUTPUT as i32;
        if let [b'*', rest @ ..] = format {
            *format = rest;
            return Ok((self.take::<u32>()? as i32).clamp(-most, most));
        }
        let digits = take_while(format, u8::is_ascii_digit);
        Ok(digits.iter().fold(0, |number, digit| (number * 10 + i32::from(digit - b'0')).min(most)))
    }

    /// Formats the conversion that follows a `%`. Returns `None` if it is not one that a GPU knows.
    fn convert(&mut self, format: &mut &[u8]) -> StepResult<Option<Vec<u8>>> {
        let flags = take_while(format, |it| b"-+ #0".contains(it));
        let (width, mut precision) = (self.number(format)?, -1);
        if let [b'.', rest @ ..] = format {
            *format = rest;
            precision = self.number(format)?;
        }
        let length = take_while(format, |it| b"hlzjt".contains(it));
        let Some(&conversion) = format.split_off_first() else { return Ok(None) };
        // Only these parts reach the C library, so that no conversion can take more than it is given.
        let specification =
            |length: &[u8]| [b"%", flags, b"*.*", length, &[conversion, 0]].concat();
        macro_rules! print {
            ($length:expr, $value:expr) => {{
                let (specification, value) = (specification($length), $value);
                // SAFETY: the arguments are those of the specification, and the size is the buffer's.
                let print = |buffer: &mut [u8]| unsafe {
                    let (start, format) = (buffer.as_mut_ptr().cast(), specification.as_ptr().cast::<c_char>());
                    libc::snprintf(start, buffer.len(), format, width, precision, value).max(0) as usize
                };
                let mut text = vec![0; print(&mut []) + 1];
                print(&mut text);
                text.pop();
                text
            }};
        }
        let is_integer = b"diouxX".contains(&conversion);
        Ok(Some(match (conversion, length) {
            (b'%', []) => b"%".into(),
            (_, b"" | b"h" | b"hh") if is_integer => print!(length, self.take::<u32>()?),
            (_, b"l" | b"ll" | b"z" | b"j" | b"t") if is_integer => {
                print!(b"ll", self.take::<u64>()?)
            }
            (b'c', []) => print!(b"", self.take::<u32>()?),
            (b'p', []) => print!(b"", self.take::<u64>()?),
            (_, b"" | b"l") if b"fFeEgGaA".contains(&conversion) => {
                print!(b"", f64::from_bits(self.take()?))
            }
            (b's', []) => {
                let (address, most) = (self.take()?, precision.try_into().unwrap_or(usize::MAX));
                let text = read_text(self.warp, self.context, self.lane, address, most)?;
                print!(b"", text.as_ptr())
            }
            _ => return Ok(None),
        }))
    }
}

fn take_while<'t>(text: &mut &'t [u8], is_wanted: impl Fn(&u8) -> bool) -> &'t [u8] {
    let (taken, rest) = text.split_at(text.iter().take_while(|it| is_wanted(it)).count());
    *text = rest;
    taken
}

/// `vprintf` for one lane. As in CUDA, it returns the number of arguments, or -1 for a null format.
pub(super) fn printf(
    warp: &mut WarpState,
    context: &mut Context<'_>,
    lane: usize,
    [format, arguments]: [u64; 2],
) -> StepResult<u64> {
    if format == 0 {
        return Ok(u64::MAX);
    }
    let format = read_text(warp, context, lane, format, usize::MAX)?;
    let mut arguments = Arguments { warp, context, lane, next: arguments, taken: 0 };
    let (mut rest, mut output) = (format.as_bytes(), Vec::new());
    while output.len() < MAX_OUTPUT {
        output.extend(take_while(&mut rest, |it| *it != b'%'));
        let whole = rest;
        if rest.split_off_first().is_none() {
            break;
        }
        match arguments.convert(&mut rest)? {
            Some(text) => output.extend(text),
            None => output.extend(&whole[..whole.len() - rest.len()]),
        }
    }
    output.truncate(MAX_OUTPUT);
    (arguments.context.grid.launch.print)(&output);
    Ok(arguments.taken)
}
