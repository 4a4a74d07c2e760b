//! Moves, packing and conversions.

use rustc_apfloat::{Float, Round};
use simrun_ptx::{Kind, Operand, Type};

use super::float::{by_format, by_precision, reformat};
use super::{B32, B64, F32, F64, Result, Translator, bits, integer_of, is_float, saturate};
use crate::lanes::{Class, Slot, Value};

impl<'a> Translator<'a> {
    pub(super) fn copy(&mut self, d: Slot, a: Value) -> Result {
        match d.class {
            _ if a == d.into() => Ok(()),
            Class::Flag => self.unary(d, a, |a: bool| a),
            Class::Narrow => self.unary(d, a, |a: u32| a),
            Class::Wide => self.unary(d, a, |a: u64| a),
        }
    }

    /// Takes a field of some type from a bit position, and extends it to fill a register of any size.
    pub(super) fn extract(&mut self, d: Slot, a: Value, position: u32, of: Type) -> Result {
        let source = match a {
            Value::Register(source) => source,
            Value::Constant(word) => {
                return self.copy(d, Value::Constant(integer_of(word >> position, of) as u64));
            }
        };
        let width = if source.class == Class::Wide { 64u32 } else { 32 };
        let Some(above) = width.checked_sub(position + u32::from(of.bits)) else {
            return Err("a register is smaller than the instruction's type".into());
        };
        let (unused, is_signed) = (above + position, of.kind == Kind::Signed);
        macro_rules! shift {
            ($From:ty => $To:ty) => {
                self.unary(d, a, move |a: $From| a.wrapping_shl(above).wrapping_shr(unused) as $To)
            };
        }
        match (source.class, d.class) {
            (from, to) if from == to && unused == 0 => self.copy(d, a),
            (Class::Wide, Class::Narrow) if position == 0 && of.bits == 32 => {
                self.unary(d, a, |a: u64| a as u32)
            }
            (Class::Wide, Class::Wide) if is_signed => shift!(i64 => i64),
            (Class::Wide, Class::Wide) => shift!(u64 => u64),
            (Class::Wide, _) if is_signed => shift!(i64 => i32),
            (Class::Wide, _) => shift!(u64 => u32),
            (_, Class::Wide) if is_signed => shift!(i32 => i64),
            (_, Class::Wide) => shift!(u32 => u64),
            _ if is_signed => shift!(i32 => i32),
            _ => shift!(u32 => u32),
        }
    }

    /// Replaces a field of a wide register.
    pub(super) fn insert(
        &mut self,
        d: Slot,
        word: Value,
        field: Value,
        position: u32,
        of: Type,
    ) -> Result {
        let field = self.resized(field, bits(of.bits), B64)?;
        let kept = !(u64::MAX >> (64 - of.bits) << position);
        self.binary(d, word, field, move |word: u64, field: u64| {
            word & kept | field.wrapping_shl(position)
        })
    }

    /// Puts values of one type side by side, the first lowest.
    pub(super) fn pack(&mut self, d: Slot, parts: &[Value], of: Type) -> Result {
        let (packed, mut so_far) = (self.temporary(B64), Value::Constant(0));
        for (position, part) in (0..).step_by(of.bits.into()).zip(parts) {
            self.insert(packed, so_far, *part, position, of)?;
            so_far = packed.into();
        }
        self.extract(d, so_far, 0, if d.class == Class::Wide { B64 } else { B32 })
    }

    /// An integer as one of another size. It is copied only if it has to be.
    pub(super) fn resized(&mut self, a: Value, from: Type, to: Type) -> Result<Value> {
        match a {
            Value::Constant(word) => Ok(Value::Constant(integer_of(word, from) as u64)),
            Value::Register(slot) if slot.class == Class::of(to) && from.bits >= to.bits => Ok(a),
            _ => self.computed(to, |this, d| {
                this.extract(d, a, 0, if from.bits < to.bits { from } else { to })
            }),
        }
    }

    /// A source of `st` or `cvt`, which may be a register that is larger than its type.
    pub(super) fn loose_source(&mut self, operand: &Operand, of: Type) -> Result<Value> {
        match self.register(operand) {
            Some((slot, own)) if own.bits > of.bits => self.resized(slot.into(), own, of),
            _ => self.source(operand, of),
        }
    }

    /// Writes a destination of `ld` or `cvt`. If its register is larger than its type, the value is
    /// extended. `compute` need not set the bits above the type's.
    pub(super) fn loose_destination(
        &mut self,
        operand: &Operand,
        of: Type,
        compute: impl FnOnce(&mut Self, Slot) -> Result,
    ) -> Result {
        match self.register(operand) {
            Some((d, own)) if own.bits > of.bits => {
                let value = self.computed(of, compute)?;
                self.extract(d, value, 0, of)
            }
            _ => {
                let d = self.destination(operand, of)?;
                compute(self, d)
            }
        }
    }

    /// Takes `.v2` or `.v4`, and returns the elements of an operand that has that length or none.
    pub(super) fn elements(&mut self, operand: &'a Operand) -> Result<&'a [Operand]> {
        let length = self
            .take_with(|it| it.strip_prefix('v')?.parse().ok().filter(|it| [2, 4].contains(it)));
        match operand {
            Operand::List(elements) if elements.len() == length.unwrap_or(1) => Ok(elements),
            _ if length.is_none() => Ok(std::slice::from_ref(operand)),
            _ => Err("an operand is not a vector of the instruction's length".into()),
        }
    }

    pub(super) fn mov(&mut self) -> Result {
        let (of, [destination, source]) = (self.take_type()?, self.operands()?);
        let part = |count: usize| match count {
            2 | 4 if usize::from(of.bits) >= 8 * count => Ok(bits(of.bits / count as u8)),
            _ => Err("a value can be made of two or four parts"),
        };
        match (destination, source) {
            (Operand::List(_), Operand::List(sources)) => {
                let destinations = self.elements(destination)?;
                if destinations.len() != sources.len() {
                    return self.unknown();
                }
                // All are read before any is written, since they may change places.
                let read = |source| {
                    let value = self.source(source, of)?;
                    self.computed(of, |this, d| this.copy(d, value))
                };
                let values: Vec<_> = sources.iter().map(read).collect::<Result<_>>()?;
                destinations.iter().zip(values).try_for_each(|(destination, value)| {
                    let d = self.destination(destination, of)?;
                    self.copy(d, value)
                })
            }
            (Operand::List(destinations), _) => {
                let (part, whole) = (part(destinations.len())?, self.source(source, of)?);
                (0..).step_by(part.bits.into()).zip(destinations).try_for_each(
                    |(position, destination)| {
                        let d = self.destination(destination, part)?;
                        self.extract(d, whole, position, part)
                    },
                )
            }
            (_, Operand::List(sources)) => {
                let (part, d) = (part(sources.len())?, self.destination(destination, of)?);
                let parts: Vec<_> =
                    sources.iter().map(|it| self.source(it, part)).collect::<Result<_>>()?;
                self.pack(d, &parts, part)
            }
            _ => {
                let (d, [a]) = self.typed(of, [of])?;
                self.copy(d, a)
            }
        }
    }

    pub(super) fn cvt(&mut self) -> Result {
        if let Some(half) = self.take_pair_type() {
            let (from, round) =
                (self.take_type()?, self.take_rounding("").ok_or("a rounding is missing")?);
            let (d, [high, low]) = self.typed(B32, [from; 2])?;
            let mut narrow =
                |a| self.computed(half, |this, d| this.convert_float(d, half, a, from, round));
            let parts = [narrow(low)?, narrow(high)?];
            return self.pack(d, &parts, half);
        }
        let (to, from, [destination, source]) =
            (self.take_type()?, self.take_type()?, self.operands()?);
        if [to.kind, from.kind].contains(&Kind::Predicate) {
            return super::unsupported_type();
        }
        let (flushes, saturates) = (self.take("ftz"), self.take("sat"));
        let mut a = self.loose_source(source, from)?;
        if flushes && from == F32 {
            a = self.computed(F32, |this, flushed| this.flush(F32, flushed, a))?;
        }
        self.loose_destination(destination, to, |this, d| match (is_float(from), is_float(to)) {
            (false, false) if saturates => {
                this.each_lane(d, [a], move |[a]| saturate(integer_of(a, from), to))
            }
            (false, false) if from.bits < to.bits => this.extract(d, a, 0, from),
            (false, false) => this.extract(d, a, 0, Type { bits: to.bits.max(32), ..to }),
            (true, false) => this.float_to_integer(d, to, a, from),
            (is_from_float, true) => {
                let round = this.take_rounding("").unwrap_or(Round::NearestTiesToEven);
                if !is_from_float {
                    this.integer_to_float(d, to, a, from, round)?;
                } else if let Some(round) = this.take_rounding("i") {
                    let (from, whole) = this.whole_number(from, a, round)?;
                    this.convert_float(d, to, whole, from, round)?;
                } else {
                    this.convert_float(d, to, a, from, round)?;
                }
                this.limit(to, d, flushes && to == F32, saturates)
            }
        })
    }

    pub(super) fn convert_float(
        &mut self,
        d: Slot,
        to: Type,
        a: Value,
        from: Type,
        round: Round,
    ) -> Result {
        match (from, to) {
            _ if from == to => self.copy(d, a),
            (F32, F64) => self.unary(d, a, |a: f32| f64::from(a)),
            (F64, F32) if round == Round::NearestTiesToEven => self.unary(d, a, |a: f64| a as f32),
            _ => self.each_lane(d, [a], move |[a]| {
                reformat(integer_of(a, from) as u64, from, to, round)
            }),
        }
    }

    /// Rounds to a whole number, and returns that with the format that it is in.
    fn whole_number(&mut self, of: Type, a: Value, round: Round) -> Result<(Type, Value)> {
        let (of, a) = self.widened(of, a)?;
        let whole = self.computed(of, |this, d| {
            by_precision!(of, |T| match round {
                Round::TowardZero => this.unary(d, a, T::trunc),
                Round::TowardNegative => this.unary(d, a, T::floor),
                Round::TowardPositive => this.unary(d, a, T::ceil),
                _ => this.unary(d, a, T::round_ties_even),
            })
        })?;
        Ok((of, whole))
    }

    fn float_to_integer(&mut self, d: Slot, to: Type, a: Value, from: Type) -> Result {
        let round = self.take_rounding("i").ok_or("a rounding to a whole number is missing")?;
        let (of, whole) = match round {
            Round::TowardZero => self.widened(from, a)?,
            _ => self.whole_number(from, a, round)?,
        };
        let whole = self.computed(F64, |this, d| this.convert_float(d, F64, whole, of, round))?;
        let for_nan = if from.bits == 64 || to.bits == 64 { 1 << (to.bits - 1) } else { 0 };
        if to.bits == 64 {
            return self.each_lane(d, [whole], move |[a]| match f64::from_bits(a) {
                a if a.is_nan() => for_nan,
                a if to.kind == Kind::Signed => a as i64 as u64,
                a => a as u64,
            });
        }
        // The sum has the whole number in its low bits, since its last place is worth exactly one.
        const SHIFTER: f64 = (3u64 << 51) as f64;
        let [least, most] = [i128::MIN, i128::MAX].map(|bound| saturate(bound, to) as i64 as f64);
        self.unary(d, whole, move |a: f64| match a.is_nan() {
            true => for_nan as u32,
            false => (a.trunc().max(least).min(most) + SHIFTER).to_bits() as u32,
        })
    }

    fn integer_to_float(
        &mut self,
        d: Slot,
        to: Type,
        a: Value,
        from: Type,
        round: Round,
    ) -> Result {
        if round != Round::NearestTiesToEven || to.bits == 16 {
            return self.each_lane(d, [a], move |[a]| {
                by_format!(to, |F| F::from_i128_r(integer_of(a, from), round).value.to_bits()
                    as u64)
            });
        }
        let size = Type { bits: from.bits.max(32), ..from };
        let a = self.resized(a, from, size)?;
        by_precision!(to, |T| match (size.kind, size.bits) {
            (Kind::Signed, 32) => self.unary(d, a, |a: i32| a as T),
            (Kind::Signed, _) => self.unary(d, a, |a: i64| a as T),
            (_, 32) => self.unary(d, a, |a: u32| a as T),
            _ => self.unary(d, a, |a: u64| a as T),
        })
    }
}
