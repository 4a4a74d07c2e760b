//! Puts hooks in front of library functions, by changing the addresses that their callers have imported.
//!
//! Exporting functions of the same names would be simpler, but the linker would see those too. A
//! configure check would then find an MPI or a BLAS that is not there, and a static or `--as-needed`
//! library would be left out. This way a hook also stands only before the callers that it is meant for.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use rustix::mm::{MprotectFlags, mprotect};

use crate::loaded::{self, Handle, Object};
use crate::{PAGE, lock};

/// Runs in place of a function. Unless it forwards the call itself, the function runs after it.
pub type Hook = Box<dyn Fn(&mut Call) + Send + Sync>;

/// A call that a hook has intercepted, as the x86-64 calling convention lays it out.
///
/// Only arguments that are integers or pointers are numbered, since floating-point ones go elsewhere.
#[derive(Clone)]
#[repr(C)]
pub struct Call {
    // The first two fields are also the register save area of a `va_list`.
    integers: [usize; REGISTERS],
    vectors: [[u64; 2]; 8],
    /// How many vector registers a variadic call uses.
    vector_count: usize,
    stack: *mut usize,
    /// The function that was called, which a hook may replace before it forwards the call.
    pub function: usize,
    result: usize,
    vector_results: [[u64; 2]; 2],
    has_returned: bool,
}

/// How many integer arguments are passed in registers.
const REGISTERS: usize = 6;

impl Call {
    /// The address that the call returns to.
    pub fn caller(&self) -> usize {
        // SAFETY: the return address lies just below the arguments on the stack.
        unsafe { *self.stack.sub(1) }
    }

    /// An argument. The upper half of an `int` may hold anything.
    ///
    /// # Safety
    /// The function must have that many.
    pub unsafe fn argument(&self, index: usize) -> usize {
        // SAFETY: the caller's promise.
        self.integers
            .get(index)
            .copied()
            .unwrap_or_else(|| unsafe { *self.stack.add(index - REGISTERS) })
    }

    /// Replaces an argument.
    ///
    /// # Safety
    /// The function must have that many, or take it in a register, and must accept the value.
    pub unsafe fn set_argument(&mut self, index: usize, value: usize) {
        match self.integers.get_mut(index) {
            Some(register) => *register = value,
            // SAFETY: the caller's promise. Arguments on the stack belong to the function.
            None => unsafe { *self.stack.add(index - REGISTERS) = value },
        }
    }

    /// The bytes of one of the first eight floating-point arguments.
    pub fn float_bytes(&self, index: usize) -> [u8; 8] {
        self.vectors[index][0].to_ne_bytes()
    }

    /// The arguments of a variadic function that follow its `fixed` integers, which are six at most.
    pub fn variadic(&self, fixed: usize) -> VaList {
        let (integer_offset, vector_offset) = (8 * fixed as u32, offset_of!(Self, vectors) as u32);
        VaList {
            integer_offset,
            vector_offset,
            stack: self.stack,
            registers: std::ptr::from_ref(self).cast(),
        }
    }

    /// Calls the function, and returns its integer result. The caller gets all its results.
    ///
    /// # Safety
    /// It must have at most this many arguments, and no floating-point ones on the stack.
    pub unsafe fn forward(&mut self, arguments: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { call_function(self, arguments.saturating_sub(REGISTERS)) };
        self.has_returned = true;
        self.result
    }

    /// Forwards a call whose hook accounts for all that it does, so the hooks are off until it returns.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn forward_unhooked(&mut self, arguments: usize) -> usize {
        // SAFETY: the caller's promise.
        without_hooks(|| unsafe { self.forward(arguments) })
    }
}

/// C's `va_list`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct VaList {
    integer_offset: u32,
    vector_offset: u32,
    stack: *const usize,
    registers: *const u8,
}

impl VaList {
    /// Takes an integer or a pointer.
    ///
    /// # Safety
    /// The next argument must be one.
    pub unsafe fn next_integer(&mut self) -> usize {
        let place = if (self.integer_offset as usize) < offset_of!(Call, vectors) {
            self.integer_offset += 8;
            self.registers.wrapping_add(self.integer_offset as usize - 8).cast()
        } else {
            self.stack = self.stack.wrapping_add(1);
            self.stack.wrapping_sub(1)
        };
        // SAFETY: the caller's promise.
        unsafe { *place }
    }

    /// Passes over a `double`.
    pub fn skip_double(&mut self) {
        match (self.vector_offset as usize) < offset_of!(Call, vector_count) {
            true => self.vector_offset += 16,
            false => self.stack = self.stack.wrapping_add(1),
        }
    }

    /// Passes over a `long double`.
    pub fn skip_long_double(&mut self) {
        self.stack = self.stack.map_addr(|address| address.next_multiple_of(16) + 16);
    }
}

thread_local! {
    static HOOKS_ARE_OFF: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with this library's hooks turned off for the calling thread.
pub fn without_hooks<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOOKS_ARE_OFF.set(self.0);
        }
    }
    let _restore = Restore(HOOKS_ARE_OFF.replace(true));
    work()
}

/// The most functions that one library can hook. Each has a stub of [`STUB_BYTES`].
const CAPACITY: usize = 1024;
const STUB_BYTES: usize = 11;

struct Hooked {
    name: String,
    function: usize,
    hook: Hook,
}

static HOOKED: [OnceLock<Hooked>; CAPACITY] = [const { OnceLock::new() }; _];

/// Offers each function that a chosen object imports to `hook_for`, with the library that defines it.
/// `choose` gives the test for the names of an object's imports, or nothing to leave the object alone.
///
/// What is hooked already stays so. A function that the executable defines is never offered.
///
/// # Safety
/// Each hook must suit its function, and this library must never be unloaded.
pub unsafe fn install<F: Fn(&str) -> bool>(
    choose: impl Fn(Object) -> Option<F>,
    hook_for: impl Fn(&str, Object) -> Option<Hook>,
) {
    let mut wanted = Vec::new();
    loaded::find_map(|object| {
        let is_wanted = choose(object)?;
        let imports = object.imports().filter(|(name, _)| name.to_str().is_ok_and(&is_wanted));
        wanted.extend(imports.map(|(name, slot)| (name.to_owned(), slot)));
        None::<()>
    });
    for (name, slot) in wanted {
        // This also waits for another thread's `dlopen`, whose object may not have been relocated yet.
        let global = loaded::symbol(&name).map(|it| it.addr().get());
        let Some(object) = loaded::containing(slot) else { continue };
        // SAFETY: the slot is an aligned word of a loaded object.
        let bound = unsafe { AtomicUsize::from_ptr(slot as _) }.load(Ordering::Relaxed);
        // An import that has not been called yet still leads into its own object.
        let function = if object.holds(bound) {
            global.or_else(|| find_locally(object, &name))
        } else {
            Some(bound)
        };
        let Some((function, library)) = function.and_then(|it| Some((it, loaded::containing(it)?)))
        else {
            continue;
        };
        let is_other = [object, loaded::this_object()].iter().all(|it| it.base != library.base);
        if is_other
            && !library.name.is_empty()
            && let Some(stub) = stub_for(&name, function, |name| hook_for(name, library))
        {
            // SAFETY: the caller's promise.
            unsafe { rebind(object, slot, stub) };
        }
    }
}

/// Looks for a symbol among the libraries that a `dlopen` has brought along for an object.
fn find_locally(object: Object, name: &CStr) -> Option<usize> {
    let handle = Handle::of_loaded(object.name.to_str().ok()?)?;
    let found = name.to_str().ok().and_then(|name| handle.find(name, None));
    // SAFETY: this gives back the reference that was just taken, so the program can still unload the object.
    unsafe { libc::dlclose(handle.as_ptr()) };
    found
}

fn stub_for(name: &CStr, function: usize, create: impl Fn(&str) -> Option<Hook>) -> Option<usize> {
    let name = name.to_str().ok()?;
    let mut hooked = HOOKED.iter().map_while(OnceLock::get);
    let index = hooked.position(|it| it.function == function && it.name == name).or_else(|| {
        let mut new = Some(Hooked { name: name.into(), function, hook: create(name)? });
        HOOKED.iter().position(|entry| {
            new = new.take().and_then(|new| entry.set(new).err());
            new.is_none()
        })
    })?;
    Some((stubs as *const ()).addr() + index * STUB_BYTES)
}

/// # Safety
/// The code at `stub` must be able to take the place of the function in `slot`.
unsafe fn rebind(object: Object, slot: usize, stub: usize) {
    static PROTECTING: Mutex<()> = Mutex::new(());
    let (page, _protecting) = (slot / PAGE * PAGE, lock(&PROTECTING));
    // The loader has made the whole pages of this segment read-only.
    let is_read_only =
        object.segments.iter().filter(|it| it.p_type == libc::PT_GNU_RELRO).any(|it| {
            let start = object.base + it.p_vaddr as usize;
            (start / PAGE..(start + it.p_memsz as usize) / PAGE).contains(&(slot / PAGE))
        });
    // SAFETY: the caller's promise, and the page ends with the protection that it had.
    unsafe {
        let protect = |flags| !is_read_only || mprotect(page as _, PAGE, flags).is_ok();
        if protect(MprotectFlags::READ | MprotectFlags::WRITE) {
            AtomicUsize::from_ptr(slot as _).store(stub, Ordering::Release);
            protect(MprotectFlags::READ);
        }
    }
}

/// Each stub puts its index into `r11`, which no call uses for arguments, and jumps to [`enter`].
#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    naked_asm!(
        ".cfi_startproc",
        ".set .Lsimrun_stub_index, 0",
        ".rept {count}",
        "mov r11d, offset .Lsimrun_stub_index",
        // The jump is spelt out, so that the last stubs do not get a shorter one.
        ".byte 0xe9",
        ".long 2f - . - 4",
        ".set .Lsimrun_stub_index, .Lsimrun_stub_index + 1",
        ".endr",
        "2: jmp {enter}",
        ".cfi_endproc",
        count = const CAPACITY,
        enter = sym enter,
    )
}

/// Loads the argument registers from the [`Call`] that a register points to.
macro_rules! load_arguments {
    ($call:literal) => {
        concat!(
            "mov rdi, [",
            $call,
            "]; mov rsi, [",
            $call,
            " + 8]; mov rdx, [",
            $call,
            " + 16]\n",
            "mov rcx, [",
            $call,
            " + 24]; mov r8, [",
            $call,
            " + 32]; mov r9, [",
            $call,
            " + 40]\n",
            ".irp n, 0,1,2,3,4,5,6,7\n movups xmm\\n, [",
            $call,
            " + {vectors} + 16 * \\n]\n .endr\n",
            "mov rax, [",
            $call,
            " + {vector_count}]; mov r11, [",
            $call,
            " + {function}]",
        )
    };
}

/// Builds a [`Call`] for [`run_hook`], and then returns its results or jumps to its function.
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "sub rsp, {size}",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
        ".irp n, 0,1,2,3,4,5,6,7\n movups [rsp + {vectors} + 16 * \\n], xmm\\n\n .endr",
        "mov [rsp + {vector_count}], rax; lea rax, [rbp + 16]; mov [rsp + {stack}], rax",
        ".irp n, 0,1,2,3,4,5,6\n mov qword ptr [rsp + {function} + 8 * \\n], 0\n .endr",
        "mov rdi, rsp; mov esi, r11d; call {run_hook}",
        "test al, al; jz 2f",
        "mov rax, [rsp + {result}]; movups xmm0, [rsp + {results}]; movups xmm1, [rsp + {results} + 16]",
        ".cfi_remember_state",
        "leave; .cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_restore_state",
        "2:",
        load_arguments!("rsp"),
        "leave; .cfi_def_cfa rsp, 8",
        "jmp r11",
        ".cfi_endproc",
        size = const size_of::<Call>().next_multiple_of(16),
        vectors = const offset_of!(Call, vectors),
        vector_count = const offset_of!(Call, vector_count),
        stack = const offset_of!(Call, stack),
        function = const offset_of!(Call, function),
        result = const offset_of!(Call, result),
        results = const offset_of!(Call, vector_results),
        run_hook = sym run_hook,
    )
}

// `enter` clears this many words, from `function` on.
const _: () = assert!(size_of::<Call>() == offset_of!(Call, function) + 7 * 8);

/// Returns whether the hook has made the call. Exceptions and cancelled threads unwind through here.
extern "C-unwind" fn run_hook(call: &mut Call, index: usize) -> bool {
    let hooked = HOOKED[index].get().expect("a stub is used only once it has a hook");
    call.function = hooked.function;
    if !HOOKS_ARE_OFF.get() {
        (hooked.hook)(call);
    }
    call.has_returned
}

/// Calls a [`Call`]'s function with a copy of so many words of its stack, and stores the results.
#[unsafe(naked)]
unsafe extern "C-unwind" fn call_function(call: &mut Call, words: usize) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "push rdi; mov r10, rdi; mov rcx, rsi",
        "shl rsi, 3; sub rsp, rsi; and rsp, -16",
        "mov rsi, [r10 + {stack}]; mov rdi, rsp; rep movsq",
        load_arguments!("r10"),
        "call r11",
        "mov r10, [rbp - 8]; mov [r10 + {result}], rax",
        "movups [r10 + {results}], xmm0; movups [r10 + {results} + 16], xmm1",
        "leave; .cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        vectors = const offset_of!(Call, vectors),
        vector_count = const offset_of!(Call, vector_count),
        stack = const offset_of!(Call, stack),
        function = const offset_of!(Call, function),
        result = const offset_of!(Call, result),
        results = const offset_of!(Call, vector_results),
    )
}
