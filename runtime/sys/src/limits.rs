//! The limits on address space (`ulimit -v`) and on the size of a file (`ulimit -f`).
//!
//! A virtual device reserves far more addresses than it uses, in files that exist only in memory.
//! Clusters limit both, so each reservation takes only a share of what is allowed.

use std::io;

use rustix::process::{Resource, getrlimit};

use crate::PAGE;

/// Valgrind has room for about 60 GiB of a program's mappings, and sets no limit to say so.
const VALGRIND_ADDRESS_SPACE: usize = 32 << 30;

fn limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.map(|bytes| bytes as usize)
}

/// The bytes of address space that this process may map, if there is a limit.
pub fn address_space() -> Option<usize> {
    let valgrind = is_under_valgrind().then_some(VALGRIND_ADDRESS_SPACE);
    limit(Resource::As).into_iter().chain(valgrind).min()
}

/// The most bytes that a file may have, in whole pages.
pub fn file_size() -> usize {
    limit(Resource::Fsize).unwrap_or(usize::MAX) / PAGE * PAGE
}

/// `wanted` bytes, or fewer if that is more than `numerator / denominator` of the address space.
pub fn share_of_address_space(wanted: usize, (numerator, denominator): (usize, usize)) -> usize {
    let share = |all: usize| all / denominator * numerator / PAGE * PAGE;
    address_space().map_or(wanted, |all| wanted.min(share(all)))
}

/// Fails if a file may not have `len` bytes. Growing it that far would kill the process with SIGXFSZ.
pub fn check_file_size(len: usize) -> io::Result<()> {
    match limit(Resource::Fsize) {
        Some(limit) if limit < len => Err(io::Error::other(format!(
            "a file of {} KiB is needed, and the limit on file size (ulimit -f) is {} KiB",
            len.div_ceil(1024),
            limit / 1024
        ))),
        _ => Ok(()),
    }
}

/// Adds to an error the limit that may have caused it, with the command that changes it.
pub fn explain(error: io::Error) -> io::Error {
    let hint = match (error.raw_os_error(), limit(Resource::As)) {
        (Some(libc::ENOMEM), Some(bytes)) => {
            format!("the address space is limited to {} MiB (ulimit -v)", bytes >> 20)
        }
        (Some(libc::EAGAIN), Some(bytes)) => format!(
            "check the limits on processes (ulimit -u) and on address space (ulimit -v is {} MiB)",
            bytes >> 20
        ),
        (Some(libc::EAGAIN), None) => "check the limit on processes (ulimit -u)".into(),
        (Some(libc::EMFILE), _) => "check the limit on open files (ulimit -n)".into(),
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{error}; {hint}"))
}

/// Whether Valgrind is running this process, by the client request that its manual describes.
pub fn is_under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: usize = 0x1001;
    let (request, mut answer) = ([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0], 0usize);
    // SAFETY: on a real processor the rotations add up to two full turns and change nothing. Valgrind
    // recognises them, reads the request and writes its answer.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(), inout("rdx") answer, options(nostack, readonly)
        );
    }
    answer != 0
}

/// The bytes of the machine's RAM.
pub fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}
