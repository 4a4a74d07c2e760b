//! The steps that a checked program has around each access, and at each fence.

use std::sync::Arc;

use simrun_ptx::{Operand, Type};

use super::{B64, Result, Translator, bits};
use crate::access::{Address, SHARED_WINDOW, StackAddress, uniform, window_at};
use crate::block::Context;
use crate::check::{Observed, Site};
use crate::fault::AccessKind;
use crate::lanes::{Mask, Row, Source, Value, lanes_where};
use crate::program::shared_slot;
use crate::warp::WarpState;

/// An access of a checked program, while it is translated.
pub(super) struct Checked {
    site: Arc<Site>,
    /// It stays the same until the instruction ends, whatever that writes.
    address: Address,
    of: Type,
}

impl Translator<'_> {
    /// Starts on an access, unless it needs no checks. `data` is the operand that is loaded or stored.
    pub(super) fn begin_checks(
        &mut self,
        kind: AccessKind,
        address: Address,
        of: Type,
        data: &Operand,
    ) -> Result<Option<Checked>> {
        let Some(analysis) = &self.analysis else { return Ok(None) };
        let is_runtime_state = |at: u64| {
            at >= SHARED_WINDOW && self.program.is_runtime_slot(shared_slot(at - SHARED_WINDOW))
        };
        if address.base.is_none() && is_runtime_state(address.offset) {
            return Ok(None);
        }
        let mut site = analysis.site(self.instruction, kind, data, of.bytes() as u64);
        // The rest of such a word may well be another thread's.
        site.is_runtime |= self.is_widened(kind, of);
        let site = self.program.sites.add(site);
        let address = if kind == AccessKind::Write { address } else { self.saved(address)? };
        Ok(Some(Checked { site, address, of }))
    }

    fn widened_source(&mut self, value: Value, of: Type) -> Result<Source<u64>> {
        Source::new(self.resized(value, bits(of.bits), B64)?)
    }

    /// Adds what comes before a store or an atomic operation. One that `replaces` the word by some
    /// value releases if that is zero, since that is how a lock is opened.
    pub(super) fn before_write(&mut self, checked: &Checked, replaces: Option<Value>) -> Result {
        let (site, address) = (checked.site.clone(), checked.address);
        if site.is_atomic {
            let value = self.widened_source(replaces.unwrap_or(Value::Constant(1)), checked.of)?;
            self.push(move |warp: &mut WarpState, context: &mut Context<'_>| {
                let value = value.read(&warp.registers);
                let lanes = match site.kind {
                    _ if site.releases => Mask::MAX,
                    AccessKind::Update => lanes_where(|lane| value.0[lane] == 0),
                    _ => 0,
                };
                context.release(warp, &site, &address.read(warp), lanes);
                Ok(())
            });
        }
        Ok(())
    }

    /// Adds what comes after an access that has loaded or stored a value. A compare-and-swap
    /// acquires only where it has loaded what it `expects`.
    pub(super) fn after_access(
        &mut self,
        Checked { site, address, of }: Checked,
        value: Value,
        expects: Option<Value>,
    ) -> Result {
        // GCC's runtime also learns from one that fails, and its warps are too few for that to cost much.
        let expects = expects
            .filter(|_| !site.is_lockstep)
            .map(|expected| self.widened_source(expected, of))
            .transpose()?;
        let (value, size) = (self.widened_source(value, of)?, of.bytes() as u64);
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                let bounded = address.read(warp);
                let addresses = &Row::from_fn(|lane| StackAddress::plain(bounded.0[lane]));
                let is_whole_row = warp.active == Mask::MAX
                    && window_at(addresses.0[0]) == 0
                    && addresses.is_in_line(addresses.0[0], size as u32);
                let values = &{ *value.read(&warp.registers) };
                // Any load of a GCC thread may be an atomic one.
                let is_atomic = site.is_atomic
                    || site.is_lockstep && size >= 4 && uniform(addresses, warp.active).is_some();
                if site.has_result && is_atomic {
                    let expected = expects.as_ref().map_or(values, |it| it.read(&warp.registers));
                    let lanes =
                        warp.active & lanes_where(|lane| expected.0[lane] == values.0[lane]);
                    context.acquire(warp, &site, addresses, lanes);
                }
                context
                    .check(warp, &Observed { site: &site, size, addresses, values, is_whole_row })
            },
        );
        Ok(())
    }

    pub(super) fn checked_fence(&mut self) {
        let Some(analysis) = &self.analysis else { return };
        // GCC's runtime has fences everywhere, and they must not turn the program's atomics into locks.
        let (is_lockstep, is_once) =
            (analysis.is_lockstep, analysis.is_lockstep && analysis.is_runtime);
        self.push(move |warp: &mut WarpState, _: &mut Context<'_>| {
            let lanes = if is_lockstep { Mask::MAX } else { warp.active };
            warp.order.iter_mut().for_each(|order| order.fence(lanes, is_once));
            Ok(())
        });
    }
}
