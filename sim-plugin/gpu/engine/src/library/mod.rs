//! The functions that NVIDIA's driver and maths library supply to a module.
//!
//! They are written in PTX, for each program that needs them, and linked like any other module. What
//! PTX cannot do, they do with the instruction `library.NAME`, which only they may use.

mod maths;
mod printf;

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use simrun_ptx::{Error, Module};

use crate::access::Access;
use crate::block::Context;
use crate::fault::{AccessKind, Cause, StepResult, stop};
use crate::instructions::{B32, B64, F64, Result, Translator};
use crate::lanes::{Slot, Value, lanes_of};
use crate::memory::{Place, Usage};
use crate::warp::WarpState;

/// What `malloc` aligns to, and the least that an allocation takes from the heap.
const HEAP_UNIT: usize = 16;

/// How many turns the other warps get during a `malloc`. It is slow on a GPU, and GCC 12's barrier
/// relies on that: it gets stuck if tasks are ready while only some of the threads have come to wait.
const TURNS_FOR_MALLOC: u32 = 512;

/// A function, before it is written out. Its result is `r`, and its parameters are `a`, `b` and so on.
struct Routine {
    /// The types of its result, if it has one, and of its parameters.
    result: Option<&'static str>,
    parameters: Vec<&'static str>,
    /// Its instructions, which may use the registers `x0` to `x7`, `n` and `p`.
    body: String,
}

impl Routine {
    fn new(
        result: Option<&'static str>,
        parameters: &[&'static str],
        body: impl Into<String>,
    ) -> Self {
        Self { result, parameters: parameters.into(), body: body.into() }
    }

    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "vprintf" => Self::new(Some("b32"), &["b64"; 2], "library.printf r, a, b;"),
            "malloc" => Self::new(Some("b64"), &["b64"], "library.malloc r, a;"),
            "free" => Self::new(None, &["b64"], "library.free _, a;"),
            "__assertfail" => {
                Self::new(None, &["b64", "b64", "b32", "b64"], "library.assert _, a, b, c, d;")
            }
            _ => maths::routine(name.strip_prefix("__nv_")?)?,
        })
    }

    fn text(&self, name: &str) -> String {
        let result = self.result.map(|of| format!("(.reg .{of} r)")).unwrap_or_default();
        let parameters =
            self.parameters.iter().zip('a'..).map(|(of, name)| format!(".reg .{of} {name}"));
        let (parameters, body) = (parameters.collect::<Vec<_>>().join(", "), &self.body);
        format!(
            ".weak .func {result} {name}({parameters}) {{\n.reg .f64 x<8>; .reg .s32 n; .reg .pred p;\n{body}\n}}\n"
        )
    }
}

/// A module with the functions that these modules declare and the library has. Its definitions are
/// weak and it is linked last, so a program's own take their place.
pub(crate) fn module_for(modules: &[Module]) -> std::result::Result<Module, Error> {
    let missing = modules.iter().flat_map(|module| &module.symbols).filter(|it| !it.is_defined());
    let names: BTreeSet<_> = missing.map(|symbol| &symbol.name).collect();
    let routines = names.iter().filter_map(|name| Some(Routine::named(name)?.text(name)));
    let header = ".version 8.0\n.target sm_70\n.address_size 64\n".to_owned();
    simrun_ptx::parse(std::iter::once(header).chain(routines).collect::<String>())
}

impl Translator<'_> {
    /// Translates `library.NAME`.
    pub(crate) fn library(&mut self) -> Result {
        match self.take_with(Some).unwrap_or_default() {
            "printf" => {
                let (d, operands) = self.typed(B32, [B64; 2])?;
                self.for_each_lane(d, operands, printf::printf);
            }
            "malloc" => {
                let (d, operands) = self.typed(B64, [B64])?;
                self.for_each_lane(d, operands, |warp, context, _, [size]| {
                    warp.naps = if context.grid.program().soft_stacks.is_some() {
                        TURNS_FOR_MALLOC
                    } else {
                        0
                    };
                    Ok(malloc(context, size as usize))
                });
            }
            "free" => {
                let (d, operands) = self.typed(B64, [B64])?;
                self.for_each_lane(d, operands, free);
            }
            "assert" => {
                let (d, operands) = self.typed(B64, [B64, B64, B32, B64])?;
                self.for_each_lane(d, operands, fail_assertion);
            }
            name => {
                let function = maths::function(name).ok_or("the library has no such function")?.1;
                let (d, operands) = self.typed(F64, [F64; 4])?;
                self.each_lane(d, operands, move |operands| {
                    function(operands.map(f64::from_bits)).to_bits()
                })?;
            }
        }
        Ok(())
    }

    fn for_each_lane<const N: usize>(
        &mut self,
        d: Slot,
        operands: [Value; N],
        call: fn(&mut WarpState, &mut Context<'_>, usize, [u64; N]) -> StepResult<u64>,
    ) {
        self.push(move |warp: &mut WarpState, context: &mut Context<'_>| {
            // What these functions do cannot be undone, so it is never part of a circle.
            context.note_change(0, [0, 1]);
            for lane in lanes_of(warp.active) {
                let result =
                    call(warp, context, lane, operands.map(|it| warp.registers.get(it, lane)))?;
                warp.registers.set(d, lane, result);
            }
            Ok(())
        });
    }
}

fn heap_bytes_for(size: usize) -> usize {
    size.max(1).checked_next_multiple_of(HEAP_UNIT).unwrap_or(usize::MAX)
}

fn malloc(context: &Context<'_>, size: usize) -> u64 {
    let (grid, taken) = (context.grid, heap_bytes_for(size));
    let take =
        |in_use: usize| in_use.checked_add(taken).filter(|it| *it <= grid.settings.heap_bytes);
    if grid.gpu.heap_in_use.fetch_update(Relaxed, Relaxed, take).is_ok() {
        match grid.gpu.memory.allocate_for(Usage::Heap, Some(grid.gpu.index), size, HEAP_UNIT) {
            Ok(start) => return start as u64,
            Err(_) => _ = grid.gpu.heap_in_use.fetch_sub(taken, Relaxed),
        }
    }
    grid.has_exhausted_heap.store(true, Relaxed);
    0
}

fn free(
    _: &mut WarpState,
    context: &mut Context<'_>,
    lane: usize,
    [address]: [u64; 1],
) -> StepResult<u64> {
    let gpu = &context.grid.gpu;
    match context.locate(address) {
        _ if address == 0 => {}
        Place::Live(extent)
            if (extent.start as u64, extent.gpu, &extent.usage)
                == (address, Some(gpu.index), &Usage::Heap)
                && gpu.memory.free(extent.start).is_some() =>
        {
            gpu.heap_in_use.fetch_sub(heap_bytes_for(extent.size), Relaxed);
            let addresses = address..address + extent.size as u64;
            context.grid.checks.iter().for_each(|checks| checks.forget(addresses.clone()));
            context.regions.refresh(context.grid);
        }
        _ => return context.bad_access(lane, address, &Access::generic(AccessKind::Free, 0)),
    }
    Ok(0)
}

fn fail_assertion(
    warp: &mut WarpState,
    context: &mut Context<'_>,
    lane: usize,
    [condition, file, line, function]: [u64; 4],
) -> StepResult<u64> {
    let mut text = |address| -> StepResult<String> {
        Ok(printf::read_text(warp, context, lane, address, usize::MAX)?.to_string_lossy().into())
    };
    let (condition, file, function) = (text(condition)?, text(file)?, text(function)?);
    let ([a, b, c], [x, y, z]) = (context.block, warp.threads.map(|axis| axis.0[lane]));
    let place = format!("{file}:{line}: {function}: block: [{a},{b},{c}], thread: [{x},{y},{z}]");
    stop(lane, Cause::Assertion(format!("{place} Assertion `{condition}` failed.")))
}
