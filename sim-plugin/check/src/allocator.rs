//! Stands in front of the program's allocator, and supplies the checker's own memory.
//!
//! The allocator tells the extent of each object on the heap, and when it is gone.
//!
//! It may call back into the program while it holds its lock: UCX, below MPI, takes over `sbrk` and
//! `munmap`, and uses locks there that the checker stands in front of. The checker would then allocate,
//! and wait for the lock of its own thread. So every hook does nothing while [`is_in_allocator`].

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::instance::{
    ENGINE, IS_INTERPOSING, IS_OFF, in_allocator, is_in_allocator, keeping_errno, with_thread,
};
use crate::interposers::next;

type Memory = *mut c_void;

unsafe extern "C" {
    fn __libc_memalign(align: usize, len: usize) -> Memory;
    fn __libc_calloc(count: usize, len: usize) -> Memory;
    fn __libc_free(memory: Memory);
}

/// The checker's own memory, which must not come through the functions below.
struct OwnAllocator;

#[global_allocator]
static ALLOCATOR: OwnAllocator = OwnAllocator;

// SAFETY: these are glibc's allocator, whose `calloc` aligns to 16 bytes.
unsafe impl GlobalAlloc for OwnAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout's alignment is a power of two.
        in_allocator(|| unsafe { __libc_memalign(layout.align(), layout.size()).cast() })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: what is filled has just been allocated.
        unsafe {
            if layout.align() <= 16 {
                return in_allocator(|| __libc_calloc(1, layout.size()).cast());
            }
            let memory = self.alloc(layout);
            memory.as_mut().inspect(|_| memory.write_bytes(0, layout.size()));
            memory
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: the caller's promise.
        in_allocator(|| unsafe { __libc_free(memory.cast()) })
    }
}

/// An object is followed only if its `free` will come here too.
fn is_followed(memory: Memory) -> bool {
    !memory.is_null() && IS_INTERPOSING.load(Relaxed) && !IS_OFF.load(Relaxed) && !is_in_allocator()
}

fn allocated(memory: Memory, len: usize) -> Memory {
    if is_followed(memory) {
        in_allocator(|| ENGINE.add_heap_object(memory.addr(), len));
    }
    memory
}

fn freed(memory: Memory) {
    is_followed(memory)
        .then(|| in_allocator(|| ENGINE.remove_heap_object(memory.addr())).map(release));
}

fn release(bytes: Range<usize>) {
    if ENGINE.watches(bytes.start, bytes.len()) && !is_in_allocator() {
        keeping_errno(|| with_thread(|thread| ENGINE.release(&mut thread.state, bytes)));
    }
}

macro_rules! allocators {
    ($($name:ident($($argument:ident),*) => $len:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> Memory {
            // SAFETY: the program asked for this.
            allocated(in_allocator(|| unsafe { next!(stringify!($name), unsafe extern "C" fn($($argument: usize),*) -> Memory)($($argument),*) }), $len)
        }
    )*};
}

allocators! {
    malloc(len) => len;
    calloc(count, len) => count.wrapping_mul(len);
    aligned_alloc(align, len) => len;
    memalign(align, len) => len;
    valloc(len) => len;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(memory: *mut Memory, align: usize, len: usize) -> c_int {
    // SAFETY: the program asked for this.
    unsafe {
        let error = in_allocator(|| {
            next!("posix_memalign", unsafe extern "C" fn(*mut Memory, usize, usize) -> c_int)(
                memory, align, len,
            )
        });
        if error == 0 {
            allocated(*memory, len);
        }
        error
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(memory: Memory, len: usize) -> Memory {
    freed(memory);
    // SAFETY: the program asked for this.
    allocated(
        in_allocator(|| unsafe {
            next!("realloc", unsafe extern "C" fn(Memory, usize) -> Memory)(memory, len)
        }),
        len,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(memory: Memory) {
    // `dlsym` itself frees null, and may be looking this function up.
    if !memory.is_null() {
        freed(memory);
        // SAFETY: the program asked for this.
        in_allocator(|| unsafe { next!("free", unsafe extern "C" fn(Memory))(memory) })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(memory: Memory, len: usize) -> c_int {
    release(memory.addr()..memory.addr().saturating_add(len));
    // SAFETY: the program asked for this.
    unsafe { next!("munmap", unsafe extern "C" fn(Memory, usize) -> c_int)(memory, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_trim(kept: usize) -> c_int {
    // SAFETY: the program asked for this.
    in_allocator(|| unsafe { next!("malloc_trim", unsafe extern "C" fn(usize) -> c_int)(kept) })
}
