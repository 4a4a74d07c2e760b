//! Modules and launches.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr::with_exposed_provenance;

use crate::state::{self, Function, Kind, Launch, Module, State, Work, bytes};
use crate::status::*;

const MAX_THREADS: u32 = 0;
const MAX_SHARED_BYTES: u32 = 8;
const SHARED_BYTES_ON_REQUEST: u32 = 227 << 10;
const ERROR_LOG_AND_ITS_SIZE: [u32; 2] = [5, 6];

impl State {
    fn module(&mut self, handle: usize) -> Outcome<&Module> {
        self.owns(self.modules.get(&handle).map(|module| module.gpu))?;
        Ok(&self.modules[&handle])
    }

    /// A function, and its module's handle.
    fn function(&mut self, handle: usize) -> Outcome<(usize, &mut Function)> {
        self.current()?;
        let found = self.modules.iter().find(|(_, module)| module.functions.contains_key(&handle));
        let module = found.map_or(0, |(&module, _)| module);
        self.module(module)?;
        let function = self.modules.get_mut(&module).and_then(|m| m.functions.get_mut(&handle));
        Ok((module, function.ok_or(INVALID_HANDLE)?))
    }
}

/// # Safety
/// The pointer must be to a C string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Outcome<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| INVALID_VALUE)
}

api! {
    fn cuModuleLoadDataEx(
        state, out: &mut usize, image: usize, count: u32, options: &[u32; 2], values: &[usize; 2]
    ) {
        let gpu = state.current()?;
        let modelled = count == 2 && *options == ERROR_LOG_AND_ITS_SIZE;
        state.require(modelled, INVALID_VALUE, "the options are not modelled")?;
        let sm = state.gpus[gpu].sm;
        // SAFETY: the caller gives a whole cubin or a C string, and a log of the size it states.
        let contents = unsafe {
            if bytes(image, 4) == b"\x7fELF" {
                let contents = state::cubin(image).ok_or(INVALID_IMAGE)?;
                Some(contents).filter(|contents| contents.sm / 10 == sm / 10)
            } else {
                let source = text(with_exposed_provenance(image))?;
                Some(state::ptx(source).ok_or(INVALID_PTX).inspect_err(|_| {
                    let log = b"ptxas fatal: syntax error\0";
                    bytes(values[0], values[1])[..log.len()].copy_from_slice(log);
                })?)
            }
        };
        let contents = contents.filter(|contents| contents.sm <= sm).ok_or(NO_BINARY_FOR_GPU)?;
        let mut variables = BTreeMap::new();
        for (name, mut data) in contents.variables {
            let at = state.allocate(gpu, Kind::Variable, data.len())?;
            if name.contains("_array_object_") {
                data = at.to_le_bytes().into();
            }
            // SAFETY: it has just been allocated.
            unsafe { bytes(at, data.len()) }.copy_from_slice(&data);
            variables.insert(name, (at, data.len()));
        }
        let functions = contents.functions.into_iter().map(|f| (state.new_handle(), f)).collect();
        *out = state.new_handle();
        state.modules.insert(*out, Module { gpu, functions, variables });
    }

    fn cuModuleUnload(state, module: usize) {
        for (at, _) in state.module(module)?.variables.clone().into_values() {
            state.regions.remove(&at);
        }
        state.modules.remove(&module);
    }

    fn cuModuleGetFunction(state, out: &mut usize, module: usize, name: *const c_char) {
        state.current()?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { text(name) }?;
        *out = *state.module(module)?.functions.iter().find(|(_, f)| f.name == name).ok_or(NOT_FOUND)?.0;
    }

    fn cuModuleGetGlobal_v2(
        state, at: &mut usize, size: &mut usize, module: usize, name: *const c_char
    ) {
        state.current()?;
        // SAFETY: the caller gives a C string.
        (*at, *size) = *state.module(module)?.variables.get(unsafe { text(name) }?).ok_or(NOT_FOUND)?;
    }

    fn cuFuncGetAttribute(state, out: &mut u32, which: u32, function: usize) {
        *out = match which {
            MAX_THREADS => state.function(function)?.1.max_threads,
            MAX_SHARED_BYTES => state.function(function)?.1.max_shared_bytes,
            _ => return state.require(false, INVALID_VALUE, "the attribute is not modelled"),
        };
    }

    fn cuFuncSetAttribute(state, function: usize, which: u32, value: u32) {
        state.require(which == MAX_SHARED_BYTES, INVALID_VALUE, "the attribute is not modelled")?;
        if value > SHARED_BYTES_ON_REQUEST {
            return Err(INVALID_VALUE);
        }
        state.function(function)?.1.max_shared_bytes = value;
    }

    fn cuLaunchKernel(
        state, function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        shared_bytes: u32, stream: usize, pointers: usize, extra: Option<&[usize; 5]>
    ) {
        state.stream_gpu(stream)?;
        let parameters: &[u8] = match extra {
            None => &[],
            // SAFETY: the caller gives a buffer, and a pointer to its size.
            Some(&[1, buffer, 2, size, 0]) if pointers == 0 => unsafe {
                bytes(buffer, *with_exposed_provenance(size))
            },
            Some(_) => return state.require(false, INVALID_VALUE, "the parameters are malformed"),
        };
        let (module, function) = state.function(function)?;
        let rules = [
            (parameters.len() == function.parameter_bytes, "the parameters have the wrong size"),
            ((1..=function.max_threads).contains(&(bx * by * bz)), "the block is out of range"),
            ((1..=i32::MAX as u32).contains(&gx), "the grid is out of range"),
            ([gy, gz].iter().all(|size| (1..=65535).contains(size)), "the grid is out of range"),
            (shared_bytes <= function.max_shared_bytes, "that much shared memory was not requested"),
        ];
        let kernel = function.name.clone();
        rules.iter().try_for_each(|(kept, breach)| state.require(*kept, INVALID_VALUE, breach))?;
        let arguments = parameters.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        let (teams, threads) = ([gx, gy, gz], [bx, by, bz]);
        let launch = Launch { kernel, module, stream, teams, threads, shared_bytes, arguments };
        state.enqueue(stream, Work::Kernel(launch));
    }
}
