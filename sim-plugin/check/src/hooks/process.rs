//! The program's start, its forks, and its input.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::pair::table;
use crate::thread::{self, IS_OFF};
use crate::{Access, board, host, notes, order, seen};

pub static IS_IN_FRONT: AtomicBool = AtomicBool::new(false);

type Main = unsafe extern "C-unwind" fn(c_int, usize, usize) -> c_int;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        // SAFETY: the names are C strings, the infos are zeros or filled, and the handler is safe.
        unsafe {
            let file_of = |address| {
                let mut info: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(address, &mut info);
                info.dli_fbase
            };
            let is_ours = |name: &std::ffi::CStr| {
                file_of(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
                    == file_of(construct as *const _)
            };
            // Once a search has failed, `dlsym` frees its message: `free` must be known by then.
            libc::free(std::hint::black_box(libc::malloc(1)));
            IS_IN_FRONT.store(is_ours(c"free") && is_ours(c"pthread_create"), Relaxed);
            simrun_sys::fork::in_child(in_child);
        }
    }
    construct
};

/// A forked child gets devices of its own, so it starts with no record of any. If another thread held
/// one of the checker's locks, the child cannot be checked, and stops if it offloads.
extern "C" fn in_child() {
    let is_whole = board::abandon()
        && table::forget_devices()
        && notes::forget_devices()
        && order::forget_other_threads()
        && host::heap::is_at_rest()
        && seen::is_at_rest();
    IS_OFF.fetch_or(!is_whole, Relaxed);
    thread::with(|thread| thread.strand = Default::default());
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __libc_start_main(
    main: usize,
    count: c_int,
    words: usize,
    init: usize,
    fini: usize,
    loader: usize,
    stack: usize,
) -> c_int {
    static MAIN: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C-unwind" fn start(count: c_int, words: usize, environment: usize) -> c_int {
        thread::keeping_errno(host::globals::redeclare_all);
        // SAFETY: it is the program's `main`.
        let status = unsafe {
            std::mem::transmute::<usize, Main>(MAIN.load(Relaxed))(count, words, environment)
        };
        // A race of the last statements has met no synchronisation that would show it.
        thread::with(|thread| thread.strand.submit(crate::race::Actor::Host, vec![]));
        status
    }
    type Start =
        unsafe extern "C-unwind" fn(Main, c_int, usize, usize, usize, usize, usize) -> c_int;
    MAIN.store(main, Relaxed);
    // SAFETY: these are the arguments of the program's entry point.
    unsafe { next!("__libc_start_main", Start)(start, count, words, init, fini, loader, stack) }
}

/// Input counts as a write even where it brings the bytes that were there.
macro_rules! inputs {
    ($($name:literal: |$($argument:ident),*; $result:ident| $start:expr, $len:expr;)*) => {$(
        const _: () = {
            unsafe extern "C-unwind" fn body($($argument: usize,)* caller: usize) -> isize {
                // SAFETY: the program asked for this.
                let result = unsafe { next!($name, unsafe extern "C-unwind" fn($($argument: usize),*) -> isize)($($argument),*) };
                let $result = result.max(0) as usize;
                host::access(Access::new($start, $len, true, caller));
                result
            }
            with_caller!($name, "r8", body);
        };
    )*};
}

inputs! {
    "fread": |to, size, count, stream; read| to, read * size;
    "read": |file, to, len, unused; read| to, read;
    "pread": |file, to, len, offset; read| to, read;
    "pread64": |file, to, len, offset; read| to, read;
    "recv": |socket, to, len, flags; read| to, read.min(len);
}
