//! Integer arithmetic, logic and the handling of bits.

use simrun_ptx::{Kind, Type};

use super::{B32, PRED, Result, Translator, integer_of, saturate, unsupported_type};
use crate::code::Layout;
use crate::lanes::{Slot, Value};

/// Runs some code with `$T` as the unsigned integer of a type's size.
macro_rules! by_size {
    ($of:expr, |$T:ident| $code:expr) => {
        match $of.bits {
            16 => {
                type $T = u16;
                $code
            }
            32 => {
                type $T = u32;
                $code
            }
            64 => {
                type $T = u64;
                $code
            }
            _ => unsupported_type(),
        }
    };
}

/// The same with `$T` as the integer of its size and sign.
macro_rules! by_sign {
    ($of:expr, |$T:ident| $code:expr) => {
        match ($of.kind, $of.bits) {
            (Kind::Signed, 16) => {
                type $T = i16;
                $code
            }
            (Kind::Signed, 32) => {
                type $T = i32;
                $code
            }
            (Kind::Signed, 64) => {
                type $T = i64;
                $code
            }
            _ => by_size!($of, |$T| $code),
        }
    };
}

/// A word with its low bits set.
fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count.min(64) as u32)
}

impl Translator<'_> {
    pub(super) fn integer(&mut self) -> Result {
        let of = self.take_type()?;
        match self.name {
            _ if super::is_float(of) => self.unknown(),
            "and" | "or" | "xor" => {
                let (d, [a, b]) = self.typed(of, [of; 2])?;
                self.logic(self.name, of, d, a, b)
            }
            "not" => {
                let (d, [a]) = self.typed(of, [of])?;
                self.logic("xor", of, d, a, Value::Constant(u64::MAX))
            }
            _ if of.bits < 16 => unsupported_type(),
            "add" | "sub" | "addc" | "subc" => {
                let (d, [a, b]) = self.typed(of, [of; 2])?;
                self.sum(of, d, a, b)
            }
            "mul" | "mad" | "madc" | "mul24" | "mad24" => self.product(of),
            "neg" => {
                let (d, [a]) = self.typed(of, [of])?;
                self.subtract(of, d, Value::Constant(0), a)
            }
            "abs" => {
                let (d, [a]) = self.typed(of, [of])?;
                let zero = Value::Constant(0);
                let negated =
                    self.computed(of, |this, negated| this.subtract(of, negated, zero, a))?;
                self.extreme("max", of, d, a, negated)
            }
            "min" | "max" => {
                let (d, [a, b]) = self.typed(of, [of; 2])?;
                self.extreme(self.name, of, d, a, b)
            }
            "div" | "rem" => {
                let ((d, operands), is_rest) = (self.typed(of, [of; 2])?, self.name == "rem");
                // A GPU does not trap on a division by zero. PTX leaves the result open.
                by_sign!(of, |T| self.each_lane(d, operands, move |[a, b]| {
                    match (a as T, b as T) {
                        (_, 0) => u64::MAX,
                        (a, b) if is_rest => a.wrapping_rem(b) as _,
                        (a, b) => a.wrapping_div(b) as _,
                    }
                }))
            }
            "shl" => {
                let (d, [a, b]) = self.typed(of, [of, B32])?;
                by_size!(of, |T| self.binary(d, a, b, T::unbounded_shl))
            }
            "shr" => {
                let (d, [a, b]) = self.typed(of, [of, B32])?;
                by_sign!(of, |T| self.binary(d, a, b, T::unbounded_shr))
            }
            "vadd" | "vsub" | "vabsdiff" | "vmin" | "vmax" => self.video(of),
            _ => self.rare_integer(of),
        }
    }

    pub(super) fn logic(&mut self, name: &str, of: Type, d: Slot, a: Value, b: Value) -> Result {
        macro_rules! apply {
            ($operator:tt) => {
                match of.kind {
                    Kind::Predicate => self.binary(d, a, b, |a: bool, b: bool| a $operator b),
                    _ if of.bits == 64 => self.binary(d, a, b, |a: u64, b: u64| a $operator b),
                    _ => self.binary(d, a, b, |a: u32, b: u32| a $operator b),
                }
            };
        }
        match name {
            "and" => apply!(&),
            "or" => apply!(|),
            _ => apply!(^),
        }
    }

    pub(super) fn add(&mut self, of: Type, d: Slot, a: Value, b: Value) -> Result {
        by_size!(of, |T| self.binary(d, a, b, T::wrapping_add))
    }

    fn subtract(&mut self, of: Type, d: Slot, a: Value, b: Value) -> Result {
        by_size!(of, |T| self.binary(d, a, b, T::wrapping_sub))
    }

    fn extreme(&mut self, name: &str, of: Type, d: Slot, a: Value, b: Value) -> Result {
        match name {
            "min" => by_sign!(of, |T| self.binary(d, a, b, T::min)),
            _ => by_sign!(of, |T| self.binary(d, a, b, T::max)),
        }
    }

    /// `a + b`, or `a - b` for a subtraction, with any saturation or carry.
    fn sum(&mut self, of: Type, d: Slot, a: Value, b: Value) -> Result {
        let sign = if self.name.starts_with("sub") { -1 } else { 1 };
        let (takes_carry, gives_carry) = (self.name.ends_with('c'), self.take("cc"));
        if takes_carry || gives_carry {
            let carry = if takes_carry { Layout::CARRY.into() } else { Value::Constant(0) };
            let (operands, bits) = ([a, b, carry], Type { kind: Kind::Unsigned, ..of });
            let exact = move |[a, b, carry]: [u64; 3]| {
                integer_of(a, bits) + sign * (integer_of(b, bits) + i128::from(carry))
            };
            let sum = self.computed(of, |this, sum| {
                this.each_lane(sum, operands, move |it| exact(it) as u64)
            })?;
            if gives_carry {
                self.each_lane(Layout::CARRY, operands, move |it| {
                    (exact(it) >> of.bits != 0).into()
                })?;
            }
            self.copy(d, sum)
        } else if self.take("sat") {
            self.each_lane(d, [a, b], move |[a, b]| {
                saturate(integer_of(a, of) + sign * integer_of(b, of), of)
            })
        } else if sign < 0 {
            self.subtract(of, d, a, b)
        } else {
            self.add(of, d, a, b)
        }
    }

    fn product(&mut self, of: Type) -> Result {
        let Some(part) = self.take_any(&["lo", "hi", "wide"]) else { return self.unknown() };
        let result = match part {
            "wide" if of.bits == 64 => return unsupported_type(),
            "wide" => Type { bits: of.bits * 2, ..of },
            _ => of,
        };
        if self.name.starts_with("mul") {
            let (d, [a, b]) = self.typed(result, [of; 2])?;
            return self.multiply(part, of, d, a, b);
        }
        let (d, [a, b, c]) = self.typed(result, [of, of, result])?;
        let product =
            self.computed(result, |this, product| this.multiply(part, of, product, a, b))?;
        self.sum(result, d, product, c)
    }

    fn multiply(&mut self, part: &str, of: Type, d: Slot, a: Value, b: Value) -> Result {
        let is_short = self.name.ends_with("24");
        match (part, of.kind, of.bits) {
            ("lo", ..) if !is_short => by_size!(of, |T| self.binary(d, a, b, T::wrapping_mul)),
            ("wide", Kind::Signed, 32) => {
                self.binary(d, a, b, |a: i32, b: i32| a as i64 * b as i64)
            }
            ("wide", _, 32) => self.binary(d, a, b, |a: u32, b: u32| a as u64 * b as u64),
            ("hi", Kind::Signed, 32) if !is_short => {
                self.binary(d, a, b, |a: i32, b: i32| ((a as i64 * b as i64) >> 32) as i32)
            }
            ("hi", _, 32) if !is_short => {
                self.binary(d, a, b, |a: u32, b: u32| ((a as u64 * b as u64) >> 32) as u32)
            }
            _ => {
                // The high part of a 24-bit product is its upper 32 bits of 48.
                let (of, high) =
                    if is_short { (Type { bits: 24, ..of }, 16) } else { (of, of.bits) };
                let shift = if part == "hi" { high } else { 0 };
                self.each_lane(d, [a, b], move |[a, b]| {
                    (integer_of(a, of).wrapping_mul(integer_of(b, of)) >> shift) as u64
                })
            }
        }
    }

    /// The scalar video instructions, without selectors. GCC uses them to add three numbers.
    fn video(&mut self, result: Type) -> Result {
        let operation = |name: &str| -> fn(i128, i128) -> i128 {
            match name {
                "add" => |a, b| a + b,
                "sub" => |a, b| a - b,
                "absdiff" => |a, b| (a - b).abs(),
                "min" => i128::min,
                _ => i128::max,
            }
        };
        let (of_a, of_b) = (self.take_type()?, self.take_type()?);
        let (first, saturates) = (operation(&self.name[1..]), self.take("sat"));
        let inner = move |a, b| match first(integer_of(a, of_a), integer_of(b, of_b)) {
            exact if saturates => integer_of(saturate(exact, result), result),
            exact => exact,
        };
        let Some(second) = self.take_any(&["add", "min", "max"]).map(operation) else {
            let (d, operands) = self.typed(B32, [B32; 2])?;
            return self.each_lane(d, operands, move |[a, b]| inner(a, b) as u64);
        };
        let (d, operands) = self.typed(B32, [B32; 3])?;
        self.each_lane(d, operands, move |[a, b, c]| {
            second(inner(a, b), integer_of(c, result)) as u64
        })
    }

    /// Reads operands of some types, and applies a formula to each lane.
    fn apply<const N: usize>(
        &mut self,
        result: Type,
        sources: [Type; N],
        formula: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result {
        let (destination, sources) = self.typed(result, sources)?;
        self.each_lane(destination, sources, formula)
    }

    fn rare_integer(&mut self, of: Type) -> Result {
        let (width, unused) = (u64::from(of.bits), 64 - u32::from(of.bits));
        match self.name {
            "cnot" => self.apply(of, [of], move |[a]| (a << unused == 0).into()),
            "popc" => self.apply(B32, [of], move |[a]| (a << unused).count_ones().into()),
            "clz" => {
                self.apply(B32, [of], move |[a]| width.min((a << unused).leading_zeros().into()))
            }
            "brev" => self.apply(of, [of], move |[a]| a.reverse_bits() >> unused),
            "sad" => self.apply(of, [of; 3], move |[a, b, c]| {
                c.wrapping_add(integer_of(a, of).abs_diff(integer_of(b, of)) as u64)
            }),
            "bfind" => {
                let gives_shift = self.take("shiftamt");
                self.apply(B32, [of], move |[a]| {
                    let value = integer_of(a, of);
                    match if value < 0 { !value } else { value }.checked_ilog2() {
                        Some(bit) if gives_shift => width - 1 - u64::from(bit),
                        Some(bit) => bit.into(),
                        None => u64::MAX,
                    }
                })
            }
            "bfe" => self.apply(of, [of, B32, B32], move |[a, position, length]| {
                let field = (integer_of(a, of) >> (position & 0xff).min(127)) as u64;
                match length & 0xff {
                    0 => 0,
                    length => integer_of(field, Type { bits: length.min(64) as u8, ..of }) as u64,
                }
            }),
            "bfi" => self.apply(of, [of, of, B32, B32], |[a, b, position, length]| {
                let place = |bits: u64| bits.unbounded_shl(position as u32 & 0xff);
                let field = place(ones(length & 0xff));
                b & !field | place(a) & field
            }),
            "shf" => {
                let (is_left, limit) =
                    (self.take_any(&["l", "r"]) == Some("l"), self.shift_limit()?);
                self.apply(B32, [B32; 3], move |[low, high, count]| match high << 32 | low {
                    both if is_left => both << limit(count) >> 32,
                    both => both >> limit(count),
                })
            }
            "szext" => {
                let limit = self.shift_limit()?;
                self.apply(B32, [B32; 2], move |[a, count]| match limit(count) {
                    0 => 0,
                    bits => integer_of(a, Type { bits: bits as u8, ..of }) as u64,
                })
            }
            "bmsk" => {
                let limit = self.shift_limit()?;
                self.apply(B32, [B32; 2], move |[start, length]| {
                    ones(limit(length)) << limit(start)
                })
            }
            "lop3" => self.apply(B32, [B32; 4], |[a, b, c, table]| {
                let chosen = |row: u64, bit: u64, of: u64| if row & bit != 0 { of } else { !of };
                let rows = (0..8).filter(|row| table >> row & 1 != 0);
                rows.fold(0, |d, row| d | chosen(row, 4, a) & chosen(row, 2, b) & chosen(row, 1, c))
            }),
            "prmt" => self.apply(B32, [B32; 3], |[a, b, selectors]| {
                let byte = |selector: u64| match ((b << 32 | a) >> (8 * (selector & 7))) as u8 {
                    byte if selector & 8 != 0 => (byte as i8 >> 7) as u8,
                    byte => byte,
                };
                u32::from_le_bytes([0, 4, 8, 12].map(|at| byte(selectors >> at))).into()
            }),
            "dp4a" => {
                let [of_a, of_b] = [of, self.take_type()?].map(|of| Type { bits: 8, ..of });
                self.apply(B32, [B32; 3], move |[a, b, c]| {
                    let products = [0, 8, 16, 24]
                        .map(|at| integer_of(a >> at, of_a) * integer_of(b >> at, of_b));
                    c.wrapping_add(products.iter().sum::<i128>() as u64)
                })
            }
            _ => self.unknown(),
        }
    }

    /// What `.clamp` or `.wrap` does to a number of bits.
    fn shift_limit(&mut self) -> Result<fn(u64) -> u64> {
        match self.take_any(&["clamp", "wrap"]) {
            Some("clamp") => Ok(|count| count.min(32)),
            Some(_) => Ok(|count| count % 32),
            None => self.unknown(),
        }
    }

    /// `setp` and `set`.
    pub(super) fn compare(&mut self) -> Result {
        let result = if self.name == "set" { self.take_type()? } else { PRED };
        let (of, combination) = (self.take_type()?, self.take_any(&["and", "or", "xor"]));
        let (destination, a, b, other) = match (self.operands, combination) {
            ([destination, a, b], None) => (destination, a, b, None),
            ([destination, a, b, c], Some(how)) => {
                (destination, a, b, Some((how, self.source(c, PRED)?)))
            }
            _ => return self.unknown(),
        };
        let (a, b) = (self.source(a, of)?, self.source(b, of)?);
        let (first, second) = self.destinations(destination, result)?;
        let is_plain = result == PRED && second.is_none() && other.is_none();
        let holds = if is_plain { first } else { self.temporary(PRED) };
        match super::is_float(of) {
            true => self.compare_floats(of, holds, a, b)?,
            false => self.compare_integers(of, holds, a, b)?,
        }
        if is_plain {
            return Ok(());
        }
        // Both results are computed before either is written, since one may replace an operand.
        let (how, other) = other.unwrap_or(("and", Value::Constant(1)));
        let fails = self.computed(PRED, |this, d| {
            this.logic("xor", PRED, d, holds.into(), Value::Constant(1))
        })?;
        let fails = self.computed(PRED, |this, d| this.logic(how, PRED, d, fails, other))?;
        self.logic(how, PRED, holds, holds.into(), other)?;
        second.map_or(Ok(()), |second| self.copy(second, fails))?;
        let truth = if result == super::F32 { 1f32.to_bits().into() } else { u64::MAX };
        match result.kind {
            Kind::Predicate => self.copy(first, holds.into()),
            _ if result.bits != 32 => unsupported_type(),
            _ => {
                self.choose(result, first, Value::Constant(truth), Value::Constant(0), holds.into())
            }
        }
    }

    fn compare_integers(&mut self, mut of: Type, d: Slot, a: Value, b: Value) -> Result {
        const RELATIONS: [&str; 10] = ["eq", "ne", "lt", "ge", "gt", "le", "lo", "hs", "hi", "ls"];
        let Some(index) = self.take_with(|it| RELATIONS.iter().position(|known| *known == it))
        else {
            return self.unknown();
        };
        // Each odd relation is the opposite of the one before it, and the last four are unsigned.
        let is_opposite = index % 2 == 1;
        if index >= 6 {
            of.kind = Kind::Unsigned;
        }
        let (a, b) = match RELATIONS[index & !1] {
            "eq" => {
                return by_size!(of, |T| self
                    .binary(d, a, b, move |a: T, b: T| (a == b) ^ is_opposite));
            }
            "lt" | "lo" => (a, b),
            _ => (b, a),
        };
        by_sign!(of, |T| self.binary(d, a, b, move |a: T, b: T| (a < b) ^ is_opposite))
    }

    /// `selp` and `slct`.
    pub(super) fn select(&mut self) -> Result {
        let of = self.take_type()?;
        let of_test = if self.name == "selp" { PRED } else { self.take_type()? };
        let (d, [a, b, mut test]) = self.typed(of, [of, of, of_test])?;
        if of_test != PRED {
            self.modifiers.push("ge");
            let zero = Value::Constant(0);
            test = self.computed(PRED, |this, holds| match super::is_float(of_test) {
                true => this.compare_floats(of_test, holds, test, zero),
                false => this.compare_integers(of_test, holds, test, zero),
            })?;
        }
        self.choose(of, d, a, b, test)
    }

    fn choose(&mut self, of: Type, d: Slot, a: Value, b: Value, test: Value) -> Result {
        by_size!(of, |T| self.ternary(d, a, b, test, |a: T, b: T, test: bool| if test {
            a
        } else {
            b
        }))
    }
}
