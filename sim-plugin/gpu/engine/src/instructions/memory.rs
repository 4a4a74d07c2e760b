//! Addresses, loads, stores and atomic operations.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst, fence};

use rustc_apfloat::Round;
use simrun_ptx::{Kind, Operand, Space, Type};

use super::float::Basic;
use super::{B32, B64, PRED, Result, Translator, bits, integer_of, is_float, unsupported_type};
use crate::access::{Access, Address, StackAddress, Word, window_at, window_of};
use crate::block::Context;
use crate::code::{Layout, has_independent_lanes, is_atomic_on_bytes, name_of};
use crate::fault::AccessKind;
use crate::lanes::{Class, Row, Slot, Source, Value, first_lane, index_of, lanes_of};
use crate::warp::WarpState;

/// Runs some code with `$T` as the word of an access's size.
macro_rules! by_word {
    ($access:expr, |$T:ident| $code:expr) => {
        match $access.size {
            1 => {
                type $T = u8;
                $code
            }
            2 => {
                type $T = u16;
                $code
            }
            4 => {
                type $T = u32;
                $code
            }
            _ => {
                type $T = u64;
                $code
            }
        }
    };
}

/// The new value of an atomic operation, from the old one and two operands.
type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

impl Translator<'_> {
    pub(super) fn memory(&mut self) -> Result {
        let space = self.take_with(Space::named);
        // The processor's own order is stricter than all of these, and its caches need no hints.
        let is_ordered = self
            .take_any(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"])
            .is_some();
        const SCOPES: [&str; 5] = ["cta", "cluster", "gpu", "gl", "sys"];
        const HINTS: [&str; 9] = ["weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"];
        self.modifiers
            .retain(|it| !SCOPES.contains(it) && !HINTS.contains(it) && !it.starts_with("L"));
        match self.name {
            "ld" | "ldu" | "st" => self.load_or_store(space, is_ordered),
            "atom" | "red" => self.atomic(space),
            "cvta" | "isspacep" => self.convert_address(space.ok_or("a state space is missing")?),
            "membar" | "fence" => {
                self.push(|_: &mut WarpState, _: &mut Context<'_>| {
                    fence(SeqCst);
                    Ok(())
                });
                self.checked_fence();
                Ok(())
            }
            "prefetch" | "prefetchu" => Ok(()),
            _ => self.stack_instruction(),
        }
    }

    /// What a register, a name or a number stands for as an address in its own state space.
    pub(super) fn address_in_own_space(&mut self, operand: &Operand) -> Result<Address> {
        match *operand {
            Operand::Sum(ref base, offset) | Operand::Address(ref base, offset) => {
                Ok(self.address_in_own_space(base)?.plus(offset as u64))
            }
            Operand::Integer(offset) => Ok(Address { base: None, offset }),
            Operand::Symbol(symbol) => {
                let symbol = self.program.linked.resolve(self.module_index, symbol);
                Ok(Address { base: None, offset: self.program.address_of(symbol) })
            }
            Operand::Local(local) => match self.layout.offsets[local as usize] {
                Some(offset) => Ok(Address { base: Some(Layout::FRAME.index), offset }),
                None => Err("this parameter has no address".into()),
            },
            _ if let Some((slot, own)) = self.register(operand)
                && own.bits >= 32
                && let Value::Register(wide) =
                    self.resized(slot.into(), bits(own.bits), B64)? =>
            {
                Ok(Address { base: Some(wide.index), offset: 0 })
            }
            _ => Err("an operand is no address".into()),
        }
    }

    /// The generic form of an address in brackets, for an instruction with or without a state space.
    fn generic_address(&mut self, operand: &Operand, space: Option<Space>) -> Result<Address> {
        let Operand::Address(base, _) = operand else {
            return Err("an address needs brackets".into());
        };
        let window = match (space, &**base) {
            (Some(space), _) => window_of(space),
            (None, Operand::Local(_)) => window_of(Space::Local),
            (None, &Operand::Symbol(symbol)) => {
                self.program.window_of(self.program.linked.resolve(self.module_index, symbol))
            }
            (None, _) => 0,
        };
        Ok(self.address_in_own_space(operand)?.plus(window))
    }

    pub(super) fn address_value(&mut self, address: Address, of: Type) -> Result<Value> {
        let sum = match address.base {
            None => Value::Constant(address.offset),
            Some(_) => self.computed(B64, |this, sum| this.write_address(sum, address))?,
        };
        self.resized(sum, B64, of)
    }

    fn write_address(&mut self, d: Slot, Address { base, offset }: Address) -> Result {
        match base.map(|index| Slot { class: Class::Wide, index }) {
            Some(base) => self.add(B64, d, base.into(), Value::Constant(offset)),
            None => self.copy(d, Value::Constant(offset)),
        }
    }

    /// The `add` that gives the address of a local variable of some size.
    pub(super) fn take_address(&mut self, size: u64) -> Result {
        let of = self.take_type()?;
        let (d, [frame, offset]) = self.typed(of, [of; 2])?;
        self.binary(d, frame, offset, move |frame: u64, offset: u64| {
            StackAddress(frame.wrapping_add(offset)).bounded(size)
        })
    }

    fn convert_address(&mut self, space: Space) -> Result {
        let window = window_of(space);
        if self.name == "isspacep" {
            let (d, [address]) = self.typed(PRED, [B64])?;
            let is_known = matches!(space, Space::Global | Space::Shared | Space::Local);
            return match is_known {
                true => self.unary(d, address, move |address: u64| window_at(address) == window),
                false => self.unknown(),
            };
        }
        let change = if self.take("to") { window.wrapping_neg() } else { window };
        let (of, [destination, source]) = (self.take_type()?, self.operands()?);
        let (d, address) = (self.destination(destination, of)?, self.address_in_own_space(source)?);
        self.write_address(d, address.plus(change))
    }

    pub(super) fn access(&self, kind: AccessKind, of: Type, space: Option<Space>) -> Access {
        // Instructions that are near each other get different hints.
        let hint = (self.instruction as usize + 61 * self.function.instructions.len()) as u8;
        let is_widened = kind != AccessKind::Write && self.is_widened(kind, of);
        Access {
            window: space.map(window_of),
            hint,
            is_widened,
            ..Access::generic(kind, of.bytes() as u64)
        }
    }

    /// Whether this load or atomic operation is one that correct code makes on a whole aligned word
    /// although it owns only a part. Atomics on one or two bytes are done so, and so are newlib's
    /// searches for the end of a string.
    pub(super) fn is_widened(&self, kind: AccessKind, of: Type) -> bool {
        /// How many instructions before the access LLVM may have rounded its address down.
        const REACH: usize = 48;
        let index = self.instruction as usize;
        let name = self.function_name;
        if is_atomic_on_bytes(name) {
            return true;
        }
        if ["str", "stp", "memchr", "rawmemchr"].iter().any(|it| name.starts_with(it)) {
            return kind == AccessKind::Read
                && self.module.files.values().any(|it| it.contains("/newlib/"));
        }
        let rounds_down = |base: &Operand| {
            self.function.instructions[index.saturating_sub(REACH)..index].iter().any(|it| {
                matches!(&it.operands[..], [result, _, Operand::Integer(mask)]
                    if *mask == !3 && result == base && name_of(self.module, it) == "and")
            })
        };
        of.bytes() == 4
            && self
                .operands
                .iter()
                .any(|it| matches!(it, Operand::Address(base, 0) if rounds_down(base)))
    }

    fn load_or_store(&mut self, space: Option<Space>, is_ordered: bool) -> Result {
        let (kind, data, address) = match (self.name, self.operands()?) {
            ("st", [address, data]) => (AccessKind::Write, data, address),
            (_, [data, address]) => (AccessKind::Read, data, address),
        };
        let (of, elements) = (self.take_type()?, self.elements(data)?);
        if of.kind == Kind::Predicate {
            return unsupported_type();
        }
        if let Operand::Address(base, offset) = address
            && let Operand::Local(local) = **base
            && self.layout.offsets[local as usize].is_none()
        {
            let offsets = (0..).map(|index| offset.wrapping_add(index * of.bytes() as i64));
            return (elements.iter().zip(offsets)).try_for_each(|(element, offset)| {
                self.parameter(kind, of, element, local, offset)
            });
        }
        let mut address = self.generic_address(address, space)?;
        if kind == AccessKind::Read && (elements.len() > 1 || is_ordered) {
            address = self.saved(address)?;
        }
        let mut access = self.access(kind, of, space);
        access.align *= elements.len() as u64;
        for element in elements {
            let checked = self.begin_checks(kind, address, of, element)?;
            if kind == AccessKind::Write {
                let value = self.loose_source(element, of)?;
                checked.iter().try_for_each(|it| self.before_write(it, Some(value)))?;
                self.watch_soft_stack(address, value);
                self.store(address, value, access)?;
                checked.into_iter().try_for_each(|it| self.after_access(it, value, None))?;
            } else {
                self.loose_destination(element, of, |this, d| {
                    this.load(d, address, access)?;
                    if is_ordered {
                        this.note_poll(address, d.into());
                    }
                    checked.into_iter().try_for_each(|it| this.after_access(it, d.into(), None))
                })?;
            }
            (address, access.align) = (address.plus(access.size), access.size);
        }
        Ok(())
    }

    /// An address that stays the same even if the instruction replaces the register that holds it.
    pub(super) fn saved(&mut self, address: Address) -> Result<Address> {
        let mut is_replaced = false;
        self.operands.iter().take(1).for_each(|destination| {
            destination.visit(&mut |it| {
                is_replaced |= self.register(it).is_some_and(|(slot, _)| {
                    slot.class == Class::Wide && Some(slot.index) == address.base
                });
            })
        });
        if !is_replaced {
            return Ok(address);
        }
        let copy = self.temporary(B64);
        self.write_address(copy, address)?;
        Ok(Address { base: Some(copy.index), offset: 0 })
    }

    /// Loads from or stores to a parameter that is kept in registers.
    fn parameter(
        &mut self,
        kind: AccessKind,
        of: Type,
        data: &Operand,
        local: u32,
        offset: i64,
    ) -> Result {
        let words = &self.layout.words[local as usize];
        let (word, position) = match usize::try_from(offset) {
            Ok(offset)
                if offset.is_multiple_of(of.bytes())
                    && let Some(&index) = words.get(offset / 8) =>
            {
                (Slot { class: Class::Wide, index }, offset as u32 % 8 * 8)
            }
            _ => return Err("the access is misaligned, or outside its parameter".into()),
        };
        if kind == AccessKind::Read {
            return self
                .loose_destination(data, of, |this, d| this.extract(d, word.into(), position, of));
        }
        let value = self.loose_source(data, of)?;
        if of.bits == 64 || position == 0 && self.function.locals[local as usize].size <= of.bytes()
        {
            self.extract(word, value, 0, of)
        } else {
            self.insert(word, word.into(), value, position, of)
        }
    }

    pub(super) fn load(&mut self, d: Slot, address: Address, access: Access) -> Result {
        by_word!(access, |T| self.load_words::<T>(d, address, access))
    }

    fn load_words<T: Word>(&mut self, d: Slot, address: Address, access: Access) -> Result {
        let d = index_of::<T::Cell>(d)?;
        self.push_vectorised::<T>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                context.load::<T>(warp, d, address, &access)
            },
        );
        Ok(())
    }

    pub(super) fn store(&mut self, address: Address, value: Value, access: Access) -> Result {
        by_word!(access, |T| self.store_words::<T>(address, value, access))
    }

    fn store_words<T: Word>(&mut self, address: Address, value: Value, access: Access) -> Result {
        let value = Source::<T::Cell>::new(value)?;
        self.push_vectorised::<T>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                context.store::<T>(warp, address, &value, &access)
            },
        );
        Ok(())
    }

    fn note_poll(&mut self, address: Address, value: Value) {
        self.push(move |warp: &mut WarpState, _: &mut Context<'_>| {
            let lane = first_lane(warp.active);
            warp.note_poll(address.read(warp).0[lane], warp.registers.get(value, lane));
            Ok(())
        });
    }

    fn atomic(&mut self, space: Option<Space>) -> Result {
        const OPERATIONS: [&str; 10] =
            ["and", "or", "xor", "cas", "exch", "add", "inc", "dec", "min", "max"];
        let Some(operation) = self.take_any(&OPERATIONS) else { return self.unknown() };
        let of = self.take_type()?;
        let update = self.update(operation, of, space)?;
        let (d, operands) = match self.operands {
            [d, operands @ ..] if self.name == "atom" => (self.destination(d, of)?, operands),
            operands => (self.temporary(of), operands),
        };
        let (address, b, c) = match (operands, operation) {
            ([address, b, c], "cas") => (address, self.source(b, of)?, self.source(c, of)?),
            ([address, b], _) if operation != "cas" => {
                (address, self.source(b, of)?, Value::Constant(0))
            }
            _ => return self.unknown(),
        };
        let address = self.generic_address(address, space)?;
        let access = self.access(AccessKind::Update, of, space);
        // Where a warp is one thread, it would otherwise take all the chunks of a dynamic schedule.
        let may_take_work =
            !has_independent_lanes(self.module) && self.register(&self.operands[0]).is_some();
        let checked = self.begin_checks(AccessKind::Update, address, of, &self.operands[0])?;
        let replaces = match operation {
            "exch" => Some(b),
            "cas" => Some(c),
            _ => None,
        };
        checked.iter().try_for_each(|it| self.before_write(it, replaces))?;
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                let addresses = address.read(warp);
                let bytes = context.translate(warp, &addresses, &access)?;
                let mut has_changed = false;
                for lane in lanes_of(warp.active) {
                    let [b, c] = [b, c].map(|operand| warp.registers.get(operand, lane));
                    // SAFETY: the lane has a valid address for this size.
                    let (old, is_changed) =
                        unsafe { modify(bytes.0[lane], of.bits, |old| update(old, b, c)) };
                    warp.registers.set(d, lane, old);
                    has_changed |= is_changed;
                    if is_changed && (context.journal.is_some() || context.checks.is_some()) {
                        let new = update(old, b, c) & u64::MAX >> (64 - of.bits);
                        context.note_change(addresses.0[lane], [old, new]);
                        context.note_update(addresses.0[lane], access.size, [old, new]);
                    }
                }
                let lane = first_lane(warp.active);
                match has_changed {
                    true => warp.note_progress(may_take_work),
                    false => warp.note_poll(addresses.0[lane], warp.registers.get(d.into(), lane)),
                }
                Ok(())
            },
        );
        let expects = (operation == "cas").then_some(b);
        checked.into_iter().try_for_each(|it| self.after_access(it, d.into(), expects))
    }

    fn update(&mut self, operation: &str, of: Type, space: Option<Space>) -> Result<Update> {
        let value = move |word| integer_of(word, of);
        Ok(match operation {
            _ if of.bits < 16 => return unsupported_type(),
            "add" if of == super::F32 => {
                // The unit that adds in global memory flushes subnormal numbers.
                let flush = move |x: f32| match x.is_subnormal() && space != Some(Space::Shared) {
                    true => 0f32.copysign(x),
                    false => x,
                };
                let number = move |bits: u64| flush(f32::from_bits(bits as u32));
                Box::new(move |a, b, _| flush(number(a) + number(b)).to_bits().into())
            }
            "add" if of == super::F64 => {
                Box::new(|a, b, _| (f64::from_bits(a) + f64::from_bits(b)).to_bits())
            }
            "add" if is_float(of) && self.take("noftz") => Box::new(move |a, b, _| {
                Basic::Add.in_software(of, [a, b, 0], Round::NearestTiesToEven)
            }),
            _ if is_float(of) => return unsupported_type(),
            "add" => Box::new(|a, b, _| a.wrapping_add(b)),
            "and" => Box::new(|a, b, _| a & b),
            "or" => Box::new(|a, b, _| a | b),
            "xor" => Box::new(|a, b, _| a ^ b),
            "exch" => Box::new(|_, b, _| b),
            "cas" => Box::new(move |a, b, c| if value(a) == value(b) { c } else { a }),
            "inc" => Box::new(|a, b, _| if a >= b { 0 } else { a + 1 }),
            "dec" => Box::new(|a, b, _| if a == 0 || a > b { b } else { a - 1 }),
            "min" => Box::new(move |a, b, _| value(a).min(value(b)) as u64),
            _ => Box::new(move |a, b, _| value(a).max(value(b)) as u64),
        })
    }

    /// `alloca`, `stacksave` and `stackrestore`.
    fn stack_instruction(&mut self) -> Result {
        let of = self.take_type()?;
        match (self.name, self.operands) {
            ("alloca", [d, size, align @ ..]) if align.len() <= 1 => {
                let align = match align {
                    [] => 8,
                    &[Operand::Integer(align)] if align.is_power_of_two() && align < 1 << 30 => {
                        align
                    }
                    _ => return Err("an alignment must be a power of two".into()),
                };
                let (d, size) = (self.destination(d, of)?, self.source(size, of)?);
                let size = self.resized(size, bits(of.bits), B64)?;
                let start =
                    self.computed(B64, |this, start| this.grow_stack(start, size, align))?;
                self.extract(d, start, 0, of)
            }
            ("stacksave", [d]) => {
                let (d, top) = (self.destination(d, of)?, self.temporary(B64));
                self.save_stack(top);
                self.extract(d, top.into(), 0, of)
            }
            ("stackrestore", [top]) if [B32.bits, B64.bits].contains(&of.bits) => {
                let top = self.source(top, of)?;
                let top = self.resized(top, bits(of.bits), B64)?;
                self.restore_stack(top)
            }
            _ => self.unknown(),
        }
    }

    pub(super) fn save_stack(&mut self, top: Slot) {
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, _: &mut Context<'_>| {
                warp.registers.row_mut(top.index).update(&warp.selection, &warp.stacks.tops);
                Ok(())
            },
        );
    }

    pub(super) fn restore_stack(&mut self, top: Value) -> Result {
        let top = Source::<u64>::new(top)?;
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                let tops = *top.read(&warp.registers);
                warp.set_stack_tops(&tops, context)
            },
        );
        Ok(())
    }

    /// Takes some bytes from the stack, and puts their local address in a wide register.
    pub(super) fn grow_stack(&mut self, start: Slot, size: Value, align: u64) -> Result {
        let size = Source::<u64>::new(size)?;
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                let starts = Row::from_fn(|lane| {
                    warp.stacks.tops.0[lane].wrapping_add(align - 1) & !(align - 1)
                });
                let size = size.read(&warp.registers);
                // A size that could wrap around is too large anyway.
                let tops =
                    Row::from_fn(|lane| starts.0[lane].wrapping_add(size.0[lane].min(1 << 40)));
                warp.registers.row_mut(start.index).update(&warp.selection, &starts);
                warp.set_stack_tops(&tops, context)?;
                if context.checks.is_some() {
                    warp.stacks.poison(warp.active, &starts);
                }
                Ok(())
            },
        );
        Ok(())
    }
}

/// Changes a word of memory atomically. Returns its old value, and whether the new one differs.
///
/// # Safety
/// The host address must be valid and aligned for a word of this many bits: 16, 32 or 64.
#[inline(always)]
unsafe fn modify(bytes: u64, bits: u8, update: impl Fn(u64) -> u64) -> (u64, bool) {
    macro_rules! modify {
        ($Atomic:ty) => {{
            // SAFETY: the caller's promise.
            let word = unsafe { <$Atomic>::from_ptr(bytes as _) };
            let change = |old| Some(update(u64::from(old)) as _).filter(|new| *new != old);
            let result = word.fetch_update(SeqCst, SeqCst, change);
            (u64::from(result.unwrap_or_else(|old| old)), result.is_ok())
        }};
    }
    match bits {
        16 => modify!(AtomicU16),
        32 => modify!(AtomicU32),
        _ => modify!(AtomicU64),
    }
}
