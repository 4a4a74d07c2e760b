//! One loaded image: its mapping, its relocations, and its constructors and destructors.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mm::{self, MprotectFlags, MremapFlags};
use simrun_events::checker::Checker;
use simrun_sys::loaded::Handle;
use simrun_sys::stdio::flush_output;

use super::host::open_bytes;
use crate::executor::image::{Formula, Operand, ParsedImage, Routines, Symbol, SymbolKind};
use crate::executor::inlining::inline_checks;
use crate::executor::openmp::OpenMpUse;
use crate::executor::{builtins, stack};

/// What a symbol means in this process.
#[derive(Clone, Copy, Debug)]
pub enum Binding {
    Address(usize),
    ThreadLocal {
        block: usize,
        offset: usize,
    },
    /// Whatever the function at this address returns.
    Resolver(usize),
}

pub struct Module {
    pub object: MappedImage,
    pub openmp: OpenMpUse,
    symbols: HashMap<String, Symbol>,
    /// Words to fill in, each with its resolver. Resolvers are code, so they wait for `construct`.
    unresolved: Vec<(usize, usize)>,
    constructors: Routines,
    destructors: Routines,
    constructed: AtomicBool,
    _providers: Vec<Arc<Module>>,
}

impl Drop for Module {
    fn drop(&mut self) {
        // A later image may get the same addresses.
        while builtins::take_exit_handler(&self.object.span).is_some() {}
    }
}

impl Module {
    /// Fills in the relocations of an image that has been mapped as `object`.
    ///
    /// # Safety
    /// `shared_data` is as [`MappedImage::share_data`] requires.
    pub unsafe fn new(
        image: &ParsedImage<'_>,
        object: MappedImage,
        imports: &HashMap<usize, Binding>,
        shared_data: Option<usize>,
        openmp: OpenMpUse,
        providers: Vec<Arc<Module>>,
    ) -> Result<Self, String> {
        let fixups = image.fixups()?;
        let mut module = Self {
            constructors: image.constructors()?,
            destructors: image.destructors()?,
            object,
            openmp,
            symbols: image.linkable(),
            unresolved: Vec::new(),
            constructed: AtomicBool::new(false),
            _providers: providers,
        };
        if let Some(shared) = shared_data {
            // SAFETY: the caller's promise.
            unsafe { module.object.share_data(image, shared) }
                .map_err(|error| error.to_string())?;
        }
        for fixup in fixups {
            let binding = match fixup.operand {
                Operand::Own(symbol) => module.binding(symbol),
                Operand::Import(index) => imports[&index],
            };
            let at = module.address(fixup.address);
            let value = match (fixup.formula, binding) {
                (_, Binding::Resolver(resolver)) => {
                    module.unresolved.push((at, resolver));
                    continue;
                }
                (
                    Formula::Address(addend),
                    Binding::Address(value) | Binding::ThreadLocal { offset: value, .. },
                ) => value.wrapping_add_signed(addend),
                (Formula::ThreadLocalBlock, Binding::ThreadLocal { block, .. }) => block,
                (Formula::ThreadLocalBlock, Binding::Address(_)) => 0,
            };
            // SAFETY: a fixup lies in a writable segment.
            unsafe { (at as *mut usize).write_unaligned(value) };
        }
        Ok(module)
    }

    /// What this image offers to later ones under a name.
    pub fn definition(&self, name: &str) -> Option<Binding> {
        self.symbols.get(name).map(|symbol| self.binding(*symbol))
    }

    fn address(&self, in_image: usize) -> usize {
        self.object.base.wrapping_add(in_image)
    }

    fn binding(&self, symbol: Symbol) -> Binding {
        let address = self.address(symbol.address);
        match symbol.kind {
            SymbolKind::Function | SymbolKind::Variable => Binding::Address(address),
            SymbolKind::Resolver => Binding::Resolver(address),
            SymbolKind::ThreadLocal => Binding::ThreadLocal {
                block: self.object.thread_local_block,
                offset: symbol.address,
            },
        }
    }

    /// # Safety
    /// Runs the program's own code.
    pub unsafe fn construct(&self) -> io::Result<()> {
        if self.constructed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: the caller's promise; the words lie in writable segments.
        unsafe {
            for &(at, resolver) in &self.unresolved {
                (at as *mut u64).write_unaligned(stack::call(resolver, 0, &[])?);
            }
            for function in self.functions(&self.constructors) {
                stack::call(function, 0, &[0, 0])?;
            }
        }
        flush_output();
        Ok(())
    }

    /// # Safety
    /// Runs the program's own code.
    pub unsafe fn destruct(&self) -> io::Result<()> {
        if !self.constructed.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            while let Some((function, argument)) = builtins::take_exit_handler(&self.object.span) {
                stack::call(function, argument, &[])?;
            }
            for function in self.functions(&self.destructors).rev() {
                stack::call(function, 0, &[])?;
            }
        }
        flush_output();
        Ok(())
    }

    fn functions(&self, routines: &Routines) -> impl DoubleEndedIterator<Item = usize> {
        // SAFETY: the array lies in a segment.
        let read = |at| unsafe { (self.address(at) as *const usize).read_unaligned() };
        let single = routines.function.map(|function| self.address(function));
        single.into_iter().chain(routines.array.clone().step_by(8).map(read))
    }
}

/// An image in memory, with nothing of it bound or run. Dropping it unmaps it.
pub struct MappedImage {
    object: Handle,
    pub base: usize,
    pub span: Range<usize>,
    /// The number of its block of thread-local storage.
    pub thread_local_block: usize,
    /// A debugger or a sanitizer reads symbols as it needs them, by the path that the image was opened with.
    _file_for_debugger: Option<File>,
}

impl MappedImage {
    /// Maps an image, which calls the hooks of `checker` if it has one.
    pub fn new(image: &ParsedImage<'_>, checker: Option<&Checker>) -> Result<Self, String> {
        let (mut copy, is_debugged) =
            (image.inert_copy()?, simrun_sys::process::tracer().is_some());
        // A debugger cannot step over an inline check, which has no source lines.
        if let Some(checker) = checker.filter(|_| !is_debugged) {
            inline_checks(image, &mut copy, checker);
        }
        let (object, file) = open_bytes(&copy)?;
        let (mut link_map, mut thread_local_block) = (std::ptr::null::<usize>(), 0usize);
        // SAFETY: each request fills a value of its type, and a link map begins with the base.
        let base = unsafe {
            libc::dlinfo(object.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            libc::dlinfo(
                object.as_ptr(),
                libc::RTLD_DI_TLS_MODID,
                (&raw mut thread_local_block).cast(),
            );
            *link_map
        };
        let ends = image.segments.iter().flat_map(|it| [it.memory.start, it.memory.end]);
        let [start, end] =
            [ends.clone().min(), ends.max()].map(|it| base.wrapping_add(it.unwrap_or(0)));
        let is_sanitized = image.needed().iter().any(|name| name.starts_with("libclang_rt."));
        let _file_for_debugger = (is_sanitized || is_debugged).then_some(file);
        Ok(Self { object, base, span: start..end, thread_local_block, _file_for_debugger })
    }

    /// Moves the writable segments onto shared memory.
    ///
    /// # Safety
    /// `shared` must be shared zeros, as many as the image's data pages, and used for nothing else.
    pub unsafe fn share_data(&self, image: &ParsedImage<'_>, shared: usize) -> io::Result<()> {
        let data_start = image.data_pages().start;
        for segment in image.segments.iter().filter(|segment| segment.writable) {
            let (pages, mut access) = (segment.pages(), MprotectFlags::READ | MprotectFlags::WRITE);
            access.set(MprotectFlags::EXEC, segment.executable);
            let from = (shared + (pages.start - data_start)) as *mut c_void;
            let to = self.base.wrapping_add(pages.start) as *mut c_void;
            let start = self.base.wrapping_add(segment.memory.start) as *const u8;
            // SAFETY: the segment is this value's, and no code of it has run. An old size of zero
            // asks for a second mapping of the same pages.
            unsafe {
                let contents = std::slice::from_raw_parts(start, segment.file.len()).to_vec();
                mm::mremap_fixed(from, 0, pages.len(), MremapFlags::MAYMOVE, to)?;
                mm::mprotect(to, pages.len(), access)?;
                start.cast_mut().copy_from_nonoverlapping(contents.as_ptr(), contents.len());
            }
        }
        Ok(())
    }
}

impl Drop for MappedImage {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        unsafe { libc::dlclose(self.object.as_ptr()) };
    }
}
