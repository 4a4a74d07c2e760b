//! Linking, modules and launches.

use std::ffi::CStr;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use goblin::elf::header::{ELFMAG, header64::Header};
use goblin::elf::section_header::{SHT_NOBITS, section_header64::SectionHeader};
use simrun_gpu_engine::Kernel;
use simrun_sys::lock;

use super::{Out, Text, write_text};
use crate::cuda::status::*;
use crate::cuda::{Outcome, flag, function, jit};
use crate::device::REGISTERS;
use crate::driver::{Driver, Handle, State};
use crate::module::{LINKED_MAGIC, Link, Shape};

/// Gives the dynamic shared memory for a block of some size.
type SharedBytes = unsafe extern "C" fn(u32) -> usize;

/// The bytes of an image, of which the driver is told only the start.
///
/// # Safety
/// A whole cubin, a C string or the result of a link must lie there, and outlive the result.
unsafe fn image_at<'a>(start: *const u8) -> Outcome<&'a [u8]> {
    if start.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller's promise. The magic of either binary form has no zero in it.
    unsafe {
        let text_at = |offset: usize| CStr::from_ptr(start.add(offset).cast()).to_bytes();
        let mut len = text_at(0).len();
        if text_at(0).starts_with(LINKED_MAGIC) {
            while !text_at(len + 1).is_empty() {
                len += 1 + text_at(len + 1).len();
            }
        } else if text_at(0).starts_with(ELFMAG) {
            let header = start.cast::<Header>().read_unaligned();
            let sections = start.add(header.e_shoff as usize).cast::<SectionHeader>();
            let sections =
                (0..header.e_shnum.into()).map(|index| sections.add(index).read_unaligned());
            let ends =
                sections.filter(|it| it.sh_type != SHT_NOBITS).map(|it| it.sh_offset + it.sh_size);
            let tables = [
                header.e_shoff + u64::from(header.e_shnum) * u64::from(header.e_shentsize),
                header.e_phoff + u64::from(header.e_phnum) * u64::from(header.e_phentsize),
            ];
            len = ends.chain(tables).max().unwrap_or(0) as usize;
        }
        Ok(slice::from_raw_parts(start, len))
    }
}

/// The caller's buffer for errors, if its options give one.
struct ErrorLog(*mut u8, usize);

impl ErrorLog {
    const NONE: Self = Self(null_mut(), 0);

    /// Reads the options of a load or a link, and empties their logs.
    ///
    /// # Safety
    /// Both arrays must have `count` items, and each log the size that they state.
    unsafe fn among(
        state: &mut State,
        count: u32,
        options: *const u32,
        values: *const usize,
    ) -> Outcome<Self> {
        let (mut errors, mut information) = (Self::NONE, Self::NONE);
        for index in 0..count as usize {
            // SAFETY: the caller's promise.
            let (option, value) = unsafe { (*options.add(index), *values.add(index)) };
            match option {
                jit::ERROR_LOG_BUFFER => errors.0 = with_exposed_provenance_mut(value),
                jit::INFO_LOG_BUFFER => information.0 = with_exposed_provenance_mut(value),
                jit::ERROR_LOG_BUFFER_SIZE_BYTES => errors.1 = value as u32 as usize,
                jit::INFO_LOG_BUFFER_SIZE_BYTES => information.1 = value as u32 as usize,
                jit::WALL_TIME | jit::OPTIMIZATION_LEVEL | jit::LOG_VERBOSE => {}
                _ => {
                    return Err(
                        state.refuse(INVALID_VALUE, &format!("option {option} is not modelled"))
                    );
                }
            }
        }
        information.write("");
        errors.write("");
        Ok(errors)
    }

    fn write(&self, text: &str) {
        // SAFETY: it is null, or the caller of `among` has answered for it.
        unsafe { write_text(self.0, self.1, text) }
    }
}

fn load(driver: &mut Driver, image: &[u8], log: ErrorLog) -> Outcome<Handle> {
    let context = driver.current()?;
    driver.load(context, image).map_err(|refusal| {
        log.write(&refusal.cause);
        refusal.status
    })
}

/// A launch's parameters, which come either as one pointer for each or as one buffer in `extra`.
///
/// # Safety
/// Both must be null, or as `cuLaunchKernel` describes them.
unsafe fn parameters(
    kernel: &Kernel,
    pointers: *const *const u8,
    extra: *const usize,
) -> Option<Vec<u8>> {
    // SAFETY: the caller's promise.
    unsafe {
        if !pointers.is_null() {
            let mut bytes = vec![0; kernel.parameters().last().map_or(0, |last| last.end)];
            for (index, range) in kernel.parameters().iter().enumerate() {
                bytes[range.clone()]
                    .copy_from_slice(slice::from_raw_parts(*pointers.add(index), range.len()));
            }
            return extra.is_null().then_some(bytes);
        }
        let (mut buffer, mut len, mut next) = (0, 0, extra);
        while !next.is_null() && *next != flag::LAUNCH_PARAM_END_AS_INT as usize {
            match u32::try_from(*next).ok()? {
                flag::LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = *next.add(1),
                flag::LAUNCH_PARAM_BUFFER_SIZE_AS_INT => {
                    len = *with_exposed_provenance(*next.add(1))
                }
                _ => return None,
            }
            next = next.add(2);
        }
        match (buffer, len) {
            (_, 0) => Some(Vec::new()),
            (0, _) => None,
            _ => Some(slice::from_raw_parts(with_exposed_provenance(buffer), len).to_vec()),
        }
    }
}

impl State {
    fn link(&mut self, handle: Handle) -> Outcome<&mut Link> {
        self.require(self.links.contains_key(&handle), INVALID_HANDLE, "the link does not exist")?;
        self.links.get_mut(&handle).ok_or(INVALID_HANDLE)
    }
}

api! {
    fn cuLinkCreate_v2(driver, count: u32, options: *const u32, values: *const usize, out: Out<Handle>) {
        driver.current()?;
        // SAFETY: the caller gives that many options.
        unsafe { ErrorLog::among(driver, count, options, values) }?;
        let handle = driver.new_handle();
        out.set(handle)?;
        driver.links.insert(handle, Link { image: LINKED_MAGIC.into(), is_complete: false })
    }

    fn cuLinkAddData_v2(
        driver, link: Handle, input: u32, data: *const u8, len: usize, _name: Text, count: u32,
        options: *const u32, values: *const usize
    ) {
        // SAFETY: the caller gives that many options.
        unsafe { ErrorLog::among(driver, count, options, values) }?;
        driver.require(input == jit::INPUT_PTX && !data.is_null(), INVALID_VALUE, "only PTX can be linked")?;
        let is_open = !driver.link(link)?.is_complete;
        driver.require(is_open, INVALID_HANDLE, "the link is complete")?;
        // SAFETY: the caller gives that many bytes.
        let text = unsafe { slice::from_raw_parts(data, len) }.split(|byte| *byte == 0).next();
        let image = &mut driver.link(link)?.image;
        image.extend_from_slice(text.filter(|text| !text.is_empty()).ok_or(INVALID_PTX)?);
        image.push(0)
    }

    fn cuLinkComplete(driver, link: Handle, image: Out<*const u8>, len: Out<usize>) {
        let link = driver.link(link)?;
        if !std::mem::replace(&mut link.is_complete, true) {
            link.image.extend([0; 2]);
        }
        len.offer(link.image.len());
        image.set(link.image.as_ptr())?
    }

    fn cuLinkDestroy(driver, link: Handle) {
        driver.link(link)?;
        driver.links.remove(&link)
    }

    fn cuModuleLoad(driver, out: Out<Handle>, path: Text) {
        let image = std::fs::read(path.get()?).map_err(|_| FILE_NOT_FOUND)?;
        out.set(load(driver, &image, ErrorLog::NONE)?)?
    }

    fn cuModuleLoadData(driver, out: Out<Handle>, image: *const u8) {
        // SAFETY: the caller gives a whole image.
        out.set(load(driver, unsafe { image_at(image) }?, ErrorLog::NONE)?)?
    }

    fn cuModuleLoadDataEx(driver, out: Out<Handle>, image: *const u8, count: u32, options: *const u32, values: *const usize) {
        // SAFETY: the caller gives a whole image, and that many options.
        let (image, log) = unsafe { (image_at(image)?, ErrorLog::among(driver, count, options, values)?) };
        out.set(load(driver, image, log)?)?
    }

    fn cuModuleUnload(driver, module: Handle) {
        driver.unload(module)?
    }

    fn cuModuleGetFunction(driver, out: Out<Handle>, module: Handle, name: Text) {
        out.set(driver.find_function(module, name.get()?)?)?
    }

    fn cuModuleGetGlobal_v2(driver, at: Out<usize>, size: Out<usize>, module: Handle, name: Text) {
        driver.current()?;
        let variable = driver.module(module)?.program.variable(name.get()?).ok_or(NOT_FOUND)?;
        at.offer(variable.start);
        size.offer(variable.len())
    }

    fn cuFuncGetAttribute(driver, out: Out<u32>, which: u32, handle: Handle) {
        let found = driver.function(handle)?;
        out.set(match which {
            function::MAX_THREADS_PER_BLOCK => found.kernel.max_threads(),
            function::SHARED_SIZE_BYTES => found.kernel.static_shared_bytes() as u32,
            // PTX has any number of registers. This is the most that lets a block have all threads.
            function::NUM_REGS => REGISTERS / Kernel::MAX_THREADS,
            function::MAX_DYNAMIC_SHARED_SIZE_BYTES => found.allowed_shared_bytes,
            _ => return Err(driver.refuse(INVALID_VALUE, "the attribute is not modelled")),
        })?
    }

    fn cuFuncSetAttribute(driver, handle: Handle, which: u32, value: u32) {
        let is_modelled = which == function::MAX_DYNAMIC_SHARED_SIZE_BYTES;
        driver.require(is_modelled, INVALID_VALUE, "the attribute is not modelled")?;
        driver.allow_shared_memory(handle, value)?
    }

    /// Gives the largest block, and as many of them as the GPU keeps resident.
    fn cuOccupancyMaxPotentialBlockSize(
        driver, blocks: Out<u32>, threads: Out<u32>, handle: Handle, shared_for: Option<SharedBytes>,
        shared_bytes: usize, limit: u32
    ) {
        let kernel = driver.function(handle)?.kernel.clone();
        let size = if limit == 0 { kernel.max_threads() } else { limit.min(kernel.max_threads()) };
        // SAFETY: the caller has given the function for this.
        let dynamic = shared_for.map_or(shared_bytes, |ask| driver.unlocked(|| unsafe { ask(size) }));
        let settings = lock(&driver.current_context()?.engine.settings).clone();
        let resident = settings.occupancy(size, dynamic.saturating_add(kernel.static_shared_bytes()));
        blocks.set(resident * settings.multiprocessors).and(threads.set(size))?
    }

    fn cuLaunchKernel(
        driver, handle: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        shared_bytes: u32, stream: Handle, pointers: *const *const u8, extra: *const usize
    ) {
        crate::libgomp::before_launch(driver);
        driver.in_context_of(stream, |driver| {
            // SAFETY: the caller gives the kernel's parameters in one of the two ways.
            let parameters = unsafe { parameters(&driver.function(handle)?.kernel, pointers, extra) };
            let parameters =
                parameters.ok_or_else(|| driver.refuse(INVALID_VALUE, "the parameters are malformed"))?;
            let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes };
            driver.launch(stream, handle, shape, parameters)
        })?
    }
}

// libgomp refuses a driver that lacks the first versions of these two, which differ in nothing here.

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLinkCreate(
    count: u32,
    options: *const u32,
    values: *const usize,
    out: Out<Handle>,
) -> u32 {
    // SAFETY: the caller's promise is the same.
    unsafe { cuLinkCreate_v2(count, options, values, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLinkAddData(
    link: Handle,
    input: u32,
    data: *const u8,
    len: usize,
    name: Text,
    count: u32,
    options: *const u32,
    values: *const usize,
) -> u32 {
    // SAFETY: the caller's promise is the same.
    unsafe { cuLinkAddData_v2(link, input, data, len, name, count, options, values) }
}
