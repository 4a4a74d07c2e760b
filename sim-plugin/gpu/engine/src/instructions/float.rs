//! Floating-point arithmetic.
//!
//! The processor does what is rounded to nearest in single or double precision. Other roundings and
//! half precision are done in software. An approximate instruction gives the nearly exact result,
//! which is within its documented error.

use rustc_apfloat::ieee::{Double, Quad};
use rustc_apfloat::{Float, FloatConvert, Round};
use simrun_ptx::{Kind, Operand, Type};

use super::{B32, F32, F64, PRED, Result, Translator, unsupported_type};
use crate::lanes::{Slot, Value};

/// The instructions that this file has.
pub(super) const NAMES: [&str; 20] = [
    "add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "abs", "neg", "copysign", "min",
    "max", "testp", "rsqrt", "sin", "cos", "tanh", "lg2", "ex2",
];

/// Runs some code with `$T` as the processor's type for `.f32` or `.f64`.
macro_rules! by_precision {
    ($of:expr, |$T:ident| $code:expr) => {
        match $of {
            $crate::instructions::F32 => {
                type $T = f32;
                $code
            }
            $crate::instructions::F64 => {
                type $T = f64;
                $code
            }
            _ => $crate::instructions::unsupported_type(),
        }
    };
}
pub(super) use by_precision;

/// Runs some code with `$F` as the software's type for any floating-point type.
macro_rules! by_format {
    ($of:expr, |$F:ident| $code:expr) => {
        match ($of.kind, $of.bits) {
            (simrun_ptx::Kind::BrainFloat, _) => {
                type $F = rustc_apfloat::ieee::BFloat;
                $code
            }
            (_, 16) => {
                type $F = rustc_apfloat::ieee::Half;
                $code
            }
            (_, 32) => {
                type $F = rustc_apfloat::ieee::Single;
                $code
            }
            _ => {
                type $F = rustc_apfloat::ieee::Double;
                $code
            }
        }
    };
}
pub(super) use by_format;

/// The bits of a number in another format.
pub(super) fn reformat(bits: u64, from: Type, to: Type, round: Round) -> u64 {
    let exact: Double = by_format!(from, |F| F::from_bits(bits.into()).convert(&mut false).value);
    by_format!(to, |F| FloatConvert::<F>::convert_r(exact, round, &mut false).value.to_bits()
        as u64)
}

/// An operation of IEEE 754, which has one right result for each rounding.
#[derive(Clone, Copy)]
pub(super) enum Basic {
    Add,
    Subtract,
    Multiply,
    Divide,
    MultiplyAdd,
    Root,
}

impl Basic {
    pub(super) fn in_software(self, of: Type, operands: [u64; 3], round: Round) -> u64 {
        by_format!(of, |F| {
            let [a, b, c] =
                operands.map(|bits| F::from_bits((bits & u64::MAX >> (64 - of.bits)).into()));
            let result = match self {
                Self::Add => a.add_r(b, round).value,
                Self::Subtract => a.sub_r(b, round).value,
                Self::Multiply => a.mul_r(b, round).value,
                Self::Divide => a.div_r(b, round).value,
                Self::MultiplyAdd => a.mul_add_r(b, c, round).value,
                Self::Root => root(a, round),
            };
            result.to_bits() as u64
        })
    }
}

/// A square root with a directed rounding. The nearest root is moved if it is on the wrong side.
fn root<F>(square: F, round: Round) -> F
where
    F: Float + FloatConvert<Double> + FloatConvert<Quad>,
    Double: FloatConvert<F>,
{
    let double: Double = square.convert(&mut false).value;
    let nearest =
        Double::from_bits(f64::from_bits(double.to_bits() as u64).sqrt().to_bits().into());
    let nearest: F = nearest.convert(&mut false).value;
    // The square of a double fits a quadruple exactly.
    let [root, square]: [Quad; 2] = [nearest, square].map(|it| it.convert(&mut false).value);
    let squared = (root * root).value;
    match round {
        Round::TowardPositive if squared < square => nearest.next_up().value,
        Round::TowardZero | Round::TowardNegative if squared > square => nearest.next_down().value,
        _ => nearest,
    }
}

fn sign_bit(of: Type) -> u64 {
    1 << (of.bits - 1)
}

impl Translator<'_> {
    /// Takes `.rn`, `.rz`, `.rm` or `.rp` with some suffix.
    pub(super) fn take_rounding(&mut self, suffix: &str) -> Option<Round> {
        self.take_with(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Round::NearestTiesToEven),
            "rz" => Some(Round::TowardZero),
            "rm" => Some(Round::TowardNegative),
            "rp" => Some(Round::TowardPositive),
            _ => None,
        })
    }

    /// Takes `.f16x2` or `.bf16x2`, and returns the type of its halves.
    pub(super) fn take_pair_type(&mut self) -> Option<Type> {
        self.take_with(|it| {
            Type::named(it.strip_suffix("x2")?).filter(|of| of.bits == 16 && super::is_float(*of))
        })
    }

    pub(super) fn float(&mut self) -> Result {
        let Some((destination, operands)) = self.operands.split_first() else {
            return self.unknown();
        };
        let sources = |this: &mut Self, of| -> Result<Vec<Value>> {
            operands.iter().map(|operand: &Operand| this.source(operand, of)).collect()
        };
        let Some(half) = self.take_pair_type() else {
            let of = self.take_type()?;
            let d = self.destination(destination, if self.name == "testp" { PRED } else { of })?;
            let sources = sources(self, of)?;
            return self.float_with_modifiers(of, d, sources);
        };
        let (pairs, modifiers) = (sources(self, B32)?, self.modifiers.clone());
        let mut results = Vec::new();
        for position in [0, 16] {
            let halve = |pair: &Value| {
                self.computed(half, |this, d| this.extract(d, *pair, position, half))
            };
            let sources = pairs.iter().map(halve).collect::<Result<_>>()?;
            self.modifiers = modifiers.clone();
            results
                .push(self.computed(half, |this, d| this.float_with_modifiers(half, d, sources))?);
        }
        let d = self.destination(destination, B32)?;
        self.pack(d, &results, half)
    }

    /// An operation with the flushing and saturation around it.
    fn float_with_modifiers(&mut self, of: Type, d: Slot, mut sources: Vec<Value>) -> Result {
        let (flushes, saturates) = (self.take("ftz"), self.take("sat"));
        if flushes {
            for source in &mut sources {
                *source = self.computed(of, |this, flushed| this.flush(of, flushed, *source))?;
            }
        }
        self.float_operation(of, d, &sources)?;
        self.limit(of, d, flushes, saturates)
    }

    /// Applies `.ftz` and `.sat` to a result.
    pub(super) fn limit(&mut self, of: Type, d: Slot, flushes: bool, saturates: bool) -> Result {
        if flushes {
            self.flush(of, d, d.into())?;
        }
        if saturates {
            self.in_processor_format(of, d, [d.into()], |this, of, d, [a]| {
                by_precision!(of, |T| this.unary(d, a, |a: T| if a > 0.0 {
                    a.min(1.0)
                } else {
                    0.0
                }))
            })?;
        }
        Ok(())
    }

    /// Replaces a subnormal number by a zero of its sign.
    pub(super) fn flush(&mut self, of: Type, d: Slot, a: Value) -> Result {
        let (exponent, sign) = (by_format!(of, |F| F::INFINITY.to_bits() as u64), sign_bit(of));
        match of.bits {
            64 => self.unary(d, a, move |a: u64| if a & exponent == 0 { a & sign } else { a }),
            _ => self.unary(
                d,
                a,
                move |a: u32| if a & exponent as u32 == 0 { a & sign as u32 } else { a },
            ),
        }
    }

    /// A value in a format that the processor has. Half precision becomes single, which is exact.
    pub(super) fn widened(&mut self, of: Type, a: Value) -> Result<(Type, Value)> {
        if of.bits > 16 {
            return Ok((of, a));
        }
        let widen =
            |this: &mut Self, d| this.convert_float(d, F32, a, of, Round::NearestTiesToEven);
        Ok((F32, self.computed(F32, widen)?))
    }

    /// Does an operation in such a format, and converts its result back.
    fn in_processor_format<const N: usize>(
        &mut self,
        of: Type,
        d: Slot,
        mut sources: [Value; N],
        operation: impl FnOnce(&mut Self, Type, Slot, [Value; N]) -> Result,
    ) -> Result {
        if of.bits > 16 {
            return operation(self, of, d, sources);
        }
        for source in &mut sources {
            *source = self.widened(of, *source)?.1;
        }
        let result = self.computed(F32, |this, result| operation(this, F32, result, sources))?;
        self.convert_float(d, of, result, F32, Round::NearestTiesToEven)
    }

    fn float_operation(&mut self, of: Type, d: Slot, sources: &[Value]) -> Result {
        let (zero, sign) = (Value::Constant(0), Value::Constant(sign_bit(of)));
        let magnitude = Value::Constant(sign_bit(of) - 1);
        let one = Value::Constant(reformat(1f64.to_bits(), F64, of, Round::TowardZero));
        match (self.name, sources) {
            ("add", &[a, b]) => self.basic(Basic::Add, of, d, [a, b, zero]),
            ("sub", &[a, b]) => self.basic(Basic::Subtract, of, d, [a, b, zero]),
            ("mul", &[a, b]) => self.basic(Basic::Multiply, of, d, [a, b, zero]),
            ("fma" | "mad", &[a, b, c]) => self.basic(Basic::MultiplyAdd, of, d, [a, b, c]),
            ("div", &[a, b]) => self.basic(Basic::Divide, of, d, [a, b, zero]),
            ("rcp", &[a]) => self.basic(Basic::Divide, of, d, [one, a, zero]),
            ("sqrt", &[a]) => self.basic(Basic::Root, of, d, [a, zero, zero]),
            ("abs", &[a]) => self.logic("and", of, d, a, magnitude),
            ("neg", &[a]) => self.logic("xor", of, d, a, sign),
            ("copysign", &[a, b]) => {
                let sign = self.computed(of, |this, d| this.logic("and", of, d, a, sign))?;
                self.logic("and", of, d, b, magnitude)?;
                self.logic("or", of, d, d.into(), sign)
            }
            ("min" | "max", &[a, b]) => {
                self.in_processor_format(of, d, [a, b], Self::float_extreme)
            }
            ("testp", &[a]) => self.classify(of, d, a),
            (name, &[a]) if self.take("approx") => {
                let function = match name {
                    "rsqrt" => |x: f64| 1.0 / x.sqrt(),
                    "sin" => libm::sin,
                    "cos" => libm::cos,
                    "tanh" => libm::tanh,
                    "lg2" => libm::log2,
                    "ex2" => libm::exp2,
                    _ => return self.unknown(),
                };
                self.in_processor_format(of, d, [a], |this, of, d, operands| {
                    by_precision!(of, |T| this.each_lane(d, operands, move |[a]| {
                        let a = T::from_bits(a as _);
                        (function(a as _) as T).to_bits() as _
                    }))
                })
            }
            _ => self.unknown(),
        }
    }

    fn basic(
        &mut self,
        operation: Basic,
        of: Type,
        d: Slot,
        operands @ [a, b, c]: [Value; 3],
    ) -> Result {
        if matches!(operation, Basic::Divide | Basic::Root) {
            self.take_any(&["approx", "full"]);
        }
        let round = self.take_rounding("").unwrap_or(Round::NearestTiesToEven);
        if round != Round::NearestTiesToEven || of.bits == 16 {
            return self.each_lane(d, operands, move |it| operation.in_software(of, it, round));
        }
        by_precision!(of, |T| match operation {
            Basic::Add => self.binary(d, a, b, |a: T, b: T| a + b),
            Basic::Subtract => self.binary(d, a, b, |a: T, b: T| a - b),
            Basic::Multiply => self.binary(d, a, b, |a: T, b: T| a * b),
            Basic::Divide => self.binary(d, a, b, |a: T, b: T| a / b),
            Basic::MultiplyAdd => self.ternary(d, a, b, c, T::mul_add),
            Basic::Root => self.unary(d, a, T::sqrt),
        })
    }

    /// A NaN loses to a number, unless `.NaN` is given, and -0 is less than +0.
    fn float_extreme(&mut self, of: Type, d: Slot, [a, b]: [Value; 2]) -> Result {
        let (is_max, keeps_nan) = (self.name == "max", self.take("NaN"));
        by_precision!(of, |T| self.binary(d, a, b, move |a: T, b: T| {
            let is_less = (a < b) | (a == b) & a.is_sign_negative();
            let takes_a =
                if a.is_nan() | b.is_nan() { a.is_nan() == keeps_nan } else { is_less != is_max };
            if takes_a { a } else { b }
        }))
    }

    fn classify(&mut self, of: Type, d: Slot, a: Value) -> Result {
        use std::num::FpCategory::*;
        let categories = self.take_with(|test| match test {
            "finite" => Some(&[Zero, Subnormal, Normal][..]),
            "infinite" => Some(&[Infinite][..]),
            "number" => Some(&[Zero, Subnormal, Normal, Infinite][..]),
            "notanumber" => Some(&[Nan][..]),
            // PTX counts zeros as normal.
            "normal" => Some(&[Zero, Normal][..]),
            "subnormal" => Some(&[Subnormal][..]),
            _ => None,
        });
        let Some(categories) = categories else { return self.unknown() };
        by_precision!(of, |T| self.each_lane(d, [a], |[a]| {
            categories.contains(&T::from_bits(a as _).classify()).into()
        }))
    }

    pub(super) fn compare_floats(&mut self, of: Type, d: Slot, a: Value, b: Value) -> Result {
        if !matches!(of.kind, Kind::Float | Kind::BrainFloat) {
            return unsupported_type();
        }
        let mut operands = [(of, a), (of, b)];
        let flushes = self.take("ftz");
        for (format, value) in &mut operands {
            if flushes {
                *value = self.computed(of, |this, flushed| this.flush(of, flushed, *value))?;
            }
            (*format, *value) = self.widened(of, *value)?;
        }
        let [(of, a), (_, b)] = operands;
        // A relation that holds for NaN is the opposite of one that does not.
        const OPPOSITES: [[&str; 2]; 7] = [
            ["eq", "neu"],
            ["ne", "equ"],
            ["lt", "geu"],
            ["le", "gtu"],
            ["gt", "leu"],
            ["ge", "ltu"],
            ["num", "nan"],
        ];
        let known = |it| {
            OPPOSITES.iter().find(|pair| pair.contains(&it)).map(|pair| (pair[0], it != pair[0]))
        };
        let Some((relation, is_opposite)) = self.take_with(known) else { return self.unknown() };
        let (a, b) = if relation.starts_with('g') { (b, a) } else { (a, b) };
        by_precision!(of, |T| match relation {
            "eq" => self.binary(d, a, b, move |a: T, b: T| (a == b) ^ is_opposite),
            "ne" => self.binary(d, a, b, move |a: T, b: T| ((a < b) | (a > b)) ^ is_opposite),
            "lt" | "gt" => self.binary(d, a, b, move |a: T, b: T| (a < b) ^ is_opposite),
            "le" | "ge" => self.binary(d, a, b, move |a: T, b: T| (a <= b) ^ is_opposite),
            _ => self.binary(d, a, b, move |a: T, b: T| (a.is_nan() | b.is_nan()) == is_opposite),
        })
    }
}
