//! The commands that a client can send, and their encoding as 64-bit words.

use std::io;

use simrun_sys::{Access, Protection};

/// A request in a slot. The answer is one word: see [`status_of`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    /// Do nothing, to show that the server is up.
    Ping,
    /// Run a kernel to its end.
    Launch {
        /// The word of an [`executor::Kernel`](crate::executor::Kernel).
        kernel: u64,
        /// The number of teams, or zero to leave it to the device.
        teams: u32,
        /// The most threads in a team, or zero to leave it to the device.
        threads: u32,
        /// The size of each team's dynamic shared memory.
        shared_bytes: u32,
        /// The kernel's arguments, one word each.
        arguments: &'a [u64],
    },
    /// Change the access to device memory.
    Protect(Protection),
    /// Carry out the request in the channel's payload, and leave the reply there.
    Payload,
}

/// Encodes an outcome as an answer, which is zero or an error number.
pub fn status_of(outcome: io::Result<()>) -> u64 {
    outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO) as u64, |()| 0)
}

/// Decodes what [`status_of`] has encoded.
pub fn outcome_of(status: u64) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status as i32)) }
}

const PING: u64 = 0;
const LAUNCH: u64 = 1;
const PAYLOAD: u64 = 2;
const PROTECT: u64 = 3;
const UNPROTECT: u64 = 4;

/// The words of a launch that come before its arguments.
pub(crate) const LAUNCH_HEAD: usize = 3;

impl<'a> Command<'a> {
    /// Gives the command's words to `send`, in two parts.
    #[inline]
    pub(crate) fn encode<T>(self, send: impl FnOnce(&[u64], &[u64]) -> T) -> T {
        match self {
            Self::Ping => send(&[PING], &[]),
            Self::Payload => send(&[PAYLOAD], &[]),
            Self::Launch { kernel, teams, threads, shared_bytes, arguments } => {
                let size = u64::from(threads) << 32 | u64::from(shared_bytes);
                send(&[u64::from(teams) << 32 | LAUNCH, kernel, size], arguments)
            }
            Self::Protect(Protection { access, start, len, stride, count }) => {
                let tag = if access == Access::Full { UNPROTECT } else { PROTECT };
                send(&[tag], &[start, len, stride, count].map(|word| word as u64))
            }
        }
    }

    #[inline]
    pub(crate) fn decode(words: &'a [u64]) -> Option<Self> {
        Some(match *words {
            [PING] => Self::Ping,
            [PAYLOAD] => Self::Payload,
            [head, kernel, size, ref arguments @ ..] if head as u32 == LAUNCH as u32 => {
                let teams = (head >> 32) as u32;
                let (threads, shared_bytes) = ((size >> 32) as u32, size as u32);
                Self::Launch { kernel, teams, threads, shared_bytes, arguments }
            }
            [tag @ (PROTECT | UNPROTECT), start, len, stride, count] => {
                let access = if tag == UNPROTECT { Access::Full } else { Access::None };
                let [start, len, stride, count] = [start, len, stride, count].map(|w| w as usize);
                Self::Protect(Protection { access, start, len, stride, count })
            }
            _ => return None,
        })
    }
}
