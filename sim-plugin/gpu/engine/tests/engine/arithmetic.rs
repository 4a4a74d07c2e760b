//! Each arithmetic instruction, against a plain reference for one thread.
//!
//! The references follow the pseudocode of the PTX manual. Directed roundings come from the
//! processor, and half precision from another library than the engine's.

// The same references are compiled for every type, and are needlessly general for some.
#![allow(
    unused_comparisons,
    clippy::absurd_extreme_comparisons,
    clippy::unnecessary_cast,
    clippy::type_complexity
)]

use std::hint::black_box;

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use crate::bench::Bench;

/// Two warps, the second of them not full.
const THREADS: usize = 45;

/// The cases that the hardware bundle also runs on a real GPU.
const FOR_HARDWARE: &str = include_str!("../../../../../hardware/instructions.txt");

/// The type of a register.
trait Register: Copy + 'static {
    const TYPE: &str;
    fn from_word(word: u64) -> Self;
    /// All NaNs give the same word, since PTX does not say which one results.
    fn word(self) -> u64;
}

macro_rules! registers {
    ($($T:ty: $name:literal, |$it:ident| $from:expr, $word:expr;)*) => {$(
        impl Register for $T {
            const TYPE: &str = $name;
            fn from_word($it: u64) -> Self { $from }
            fn word(self) -> u64 { let $it = self; $word }
        }
    )*};
}

registers! {
    bool: "pred", |it| it & 1 != 0, it.into();
    u16: "b16", |it| it as _, it as u64;
    i16: "b16", |it| it as _, it as u64;
    u32: "b32", |it| it as _, it as u64;
    i32: "b32", |it| it as _, it as u64;
    u64: "b64", |it| it, it;
    i64: "b64", |it| it as _, it as u64;
    f16: "b16", |it| f16::from_bits(it as _), f64::from(it).word();
    bf16: "b16", |it| bf16::from_bits(it as _), f64::from(it).word();
    f32: "f32", |it| f32::from_bits(it as _), f64::from(it).word();
    f64: "f64", |it| f64::from_bits(it), if it.is_nan() { u64::MAX } else { it.to_bits() };
}

/// Words that are often special as an integer or a float of some size.
fn word() -> impl Strategy<Value = u64> {
    let special = [
        0.0,
        0.5,
        1.0,
        1.5,
        2.5,
        127.5,
        65504.0,
        2147483648.0,
        1e19,
        1e-40,
        1e-310,
        f64::INFINITY,
        f64::NAN,
    ];
    let number = prop_oneof![prop::sample::select(special.to_vec()), 0.0..300f64];
    let number = (number, any::<bool>())
        .prop_map(|(it, is_negative): (f64, bool)| if is_negative { -it } else { it });
    prop_oneof![
        2 => any::<u64>(),
        2 => (-3i64..70).prop_map(|it| it as u64),
        1 => (0..64u32, -1i64..2).prop_map(|(bit, near)| (1u64 << bit).wrapping_add_signed(near)),
        2 => number.clone().prop_map(f64::to_bits),
        2 => number.clone().prop_map(|it| (it as f32).to_bits().into()),
        1 => number.prop_map(|it| f16::from_f64(it).to_bits().into()),
    ]
}

/// Checks code that computes `d` from `a`, `b`, `c` and `e`. Every third lane is left out by a
/// branch, and must keep the `d` that it had.
fn check_code(code: &str, types: &[&str], reference: &dyn Fn(&[u64]) -> u64, read: fn(u64) -> u64) {
    let case = format!("{}: {code}", types.join(" "));
    let is_listed = FOR_HARDWARE.lines().any(|line| line == case);
    assert!(is_listed, "add this line to hardware/instructions.txt:\n{case}");
    let mut body = String::from("mad.wide.u32 own, id, 40, data;\n");
    for ((name, of), offset) in ["d", "a", "b", "c", "e"].iter().zip(types).zip((0..).step_by(8)) {
        body += &match *of {
            "pred" => format!(
                ".reg .pred {name}; ld.u32 %r1, [own+{offset}]; and.b32 %r1, %r1, 1; setp.ne.u32 {name}, %r1, 0;\n"
            ),
            _ => format!(".reg .{of} {name}; ld.{of} {name}, [own+{offset}];\n"),
        };
    }
    body +=
        &format!("rem.u32 %r1, id, 3; setp.eq.u32 %p1, %r1, 2; @%p1 bra skip;\n{code}\nskip:\n");
    body += &match types[0] {
        "pred" => "selp.u32 %r1, 1, 0, d; st.u32 [own], %r1;".into(),
        of => format!("st.{of} [own], d;"),
    };
    let bench = Bench::new("", &body).sized(1, THREADS as u32);
    let config = Config {
        cases: Config::default().cases / 32,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let outcome =
        TestRunner::new(config).run(&prop::collection::vec(word(), 5 * THREADS), |words| {
            for (id, (before, after)) in
                words.chunks(5).zip(bench.run(&words).chunks(5)).enumerate()
            {
                let expected = if id % 3 == 2 { read(before[0]) } else { reference(&before[1..]) };
                prop_assert!(
                    read(after[0]) == expected,
                    "{:x?} gave {:x}, not {expected:x}",
                    &before[1..types.len()],
                    read(after[0])
                );
            }
            Ok(())
        });
    if let Err(proptest::test_runner::TestError::Fail(reason, _)) = outcome {
        panic!("{code} {reason}");
    }
}

/// `check!("add.s32", |a: i32, b: i32| -> i32 { … })`. The text is an opcode, or whole statements.
macro_rules! check {
    ($text:expr, |$($operand:ident: $T:ty),*| -> $D:ty $reference:block) => {{
        let text = format!("{}", $text);
        let code = if text.ends_with(';') { text } else { format!("{text} d{};", concat!($(", ", stringify!($operand)),*)) };
        let reference = |words: &[u64]| {
            let mut words = words.iter();
            $(let $operand = <$T>::from_word(*words.next().unwrap());)*
            let result: $D = $reference;
            result.word()
        };
        check_code(&code, &[<$D>::TYPE, $(<$T>::TYPE),*], &reference, |word| <$D>::from_word(word).word());
    }};
}

macro_rules! for_integers {
    (|$name:ident, $T:ident| $code:block) => {
        for_integers!(@ $name $T $code; "u16" u16, "s16" i16, "u32" u32, "s32" i32, "u64" u64, "s64" i64)
    };
    (@ $name:ident $T:ident $code:block; $($text:literal $type:ty),*) => {{
        $({ let $name = $text; type $T = $type; $code })*
    }};
}

#[test]
fn integer_arithmetic() {
    for_integers!(|t, T| {
        let high = |a: T, b: T| ((a as i128).wrapping_mul(b as i128) >> T::BITS) as T;
        check!(format!("add.{t}"), |a: T, b: T| -> T { a.wrapping_add(b) });
        check!(format!("sub.{t}"), |a: T, b: T| -> T { a.wrapping_sub(b) });
        check!(format!("mul.lo.{t}"), |a: T, b: T| -> T { a.wrapping_mul(b) });
        check!(format!("mul.hi.{t}"), |a: T, b: T| -> T { high(a, b) });
        check!(format!("mad.lo.{t}"), |a: T, b: T, c: T| -> T {
            a.wrapping_mul(b).wrapping_add(c)
        });
        check!(format!("mad.hi.{t}"), |a: T, b: T, c: T| -> T { high(a, b).wrapping_add(c) });
        check!(format!("sad.{t}"), |a: T, b: T, c: T| -> T { c.wrapping_add(a.abs_diff(b) as T) });
        check!(format!("div.{t}"), |a: T, b: T| -> T {
            if b == 0 { !0 } else { a.wrapping_div(b) }
        });
        check!(format!("rem.{t}"), |a: T, b: T| -> T {
            if b == 0 { !0 } else { a.wrapping_rem(b) }
        });
        check!(format!("min.{t}"), |a: T, b: T| -> T { a.min(b) });
        check!(format!("max.{t}"), |a: T, b: T| -> T { a.max(b) });
        check!(format!("shr.{t}"), |a: T, b: u32| -> T { ((a as i128) >> b.min(T::BITS)) as T });
        check!(format!("selp.{t}"), |a: T, b: T, c: bool| -> T { if c { a } else { b } });
        check!(format!("slct.{t}.s32"), |a: T, b: T, c: i32| -> T { if c >= 0 { a } else { b } });
        check!(format!("slct.{t}.f32"), |a: T, b: T, c: f32| -> T { if c >= 0.0 { a } else { b } });
        check!(format!("setp.eq.{t}"), |a: T, b: T| -> bool { a == b });
        check!(format!("setp.ne.{t}"), |a: T, b: T| -> bool { a != b });
        check!(format!("setp.lt.{t}"), |a: T, b: T| -> bool { a < b });
        check!(format!("setp.le.{t}"), |a: T, b: T| -> bool { a <= b });
        check!(format!("setp.gt.{t}"), |a: T, b: T| -> bool { a > b });
        check!(format!("setp.ge.{t}"), |a: T, b: T| -> bool { a >= b });
        check!(format!("set.lt.u32.{t}"), |a: T, b: T| -> i32 { -i32::from(a < b) });
        check!(format!("set.ge.or.f32.{t}"), |a: T, b: T, c: bool| -> f32 { (a >= b || c).into() });
        if T::MIN < 0 {
            check!(format!("abs.{t}"), |a: T| -> T { (a as i128).unsigned_abs() as T });
            check!(format!("neg.{t}"), |a: T| -> T { a.wrapping_neg() });
        } else {
            check!(format!("setp.lo.{t}"), |a: T, b: T| -> bool { a < b });
            check!(format!("setp.ls.{t}"), |a: T, b: T| -> bool { a <= b });
            check!(format!("setp.hi.{t}"), |a: T, b: T| -> bool { a > b });
            check!(format!("setp.hs.{t}"), |a: T, b: T| -> bool { a >= b });
        }
    });
    check!("add.sat.s32", |a: i32, b: i32| -> i32 { a.saturating_add(b) });
    check!("sub.sat.s32", |a: i32, b: i32| -> i32 { a.saturating_sub(b) });
    check!("mul.wide.s16", |a: i16, b: i16| -> i32 { a as i32 * b as i32 });
    check!("mul.wide.u16", |a: u16, b: u16| -> u32 { a as u32 * b as u32 });
    check!("mul.wide.s32", |a: i32, b: i32| -> i64 { a as i64 * b as i64 });
    check!("mad.wide.u32", |a: u32, b: u32, c: u64| -> u64 { c.wrapping_add(a as u64 * b as u64) });
    check!("mul24.lo.s32", |a: i32, b: i32| -> i32 { (a << 8 >> 8).wrapping_mul(b << 8 >> 8) });
    check!("mad24.hi.u32", |a: u32, b: u32, c: u32| -> u32 {
        c.wrapping_add((((a & 0xff_ffff) as u64 * (b & 0xff_ffff) as u64) >> 16) as u32)
    });
    check!("vsub.u32.u32.u32.add", |a: u32, b: u32, c: u32| -> u32 {
        a.wrapping_sub(b).wrapping_add(c)
    });
    check!("vadd.s32.s32.s32.sat", |a: i32, b: i32| -> i32 { a.saturating_add(b) });
    check!("dp4a.u32.s32", |a: u32, b: u32, c: i32| -> i32 {
        let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
        c.wrapping_add(pairs.map(|(a, b)| a as i32 * b as i8 as i32).sum())
    });
    check!("setp.lt.xor.s32 %p2|d, a, b, !c;", |a: i32, b: i32, c: bool| -> bool { (a >= b) ^ !c });
}

#[test]
fn carries_make_wider_arithmetic() {
    let halves = "mov.b64 {%r1, %r2}, a; mov.b64 {%r3, %r4}, b;";
    let wide = |code: &str| format!("{halves} {code} mov.b64 d, {{%r5, %r6}};");
    check!(wide("add.cc.u32 %r5, %r1, %r3; addc.u32 %r6, %r2, %r4;"), |a: u64, b: u64| -> u64 {
        a.wrapping_add(b)
    });
    check!(wide("sub.cc.s32 %r5, %r1, %r3; subc.s32 %r6, %r2, %r4;"), |a: u64, b: u64| -> u64 {
        a.wrapping_sub(b)
    });
    check!(wide("mad.lo.cc.u32 %r5, %r1, %r2, %r3; madc.hi.u32 %r6, %r1, %r2, %r4;"), |a: u64,
                                                                                       b: u64|
     -> u64 {
        b.wrapping_add((a >> 32) * (a & 0xffff_ffff))
    });
    check!("add.cc.u64 d, a, b; addc.cc.u64 d, c, e; addc.u64 d, 0, 0;", |a: u64,
                                                                          b: u64,
                                                                          c: u64,
                                                                          e: u64|
     -> u64 {
        c.carrying_add(e, a.overflowing_add(b).1).1.into()
    });
}

#[test]
fn logic_and_bits() {
    for_integers!(@ t T {
        check!(format!("and.{t}"), |a: T, b: T| -> T { a & b });
        check!(format!("or.{t}"), |a: T, b: T| -> T { a | b });
        check!(format!("xor.{t}"), |a: T, b: T| -> T { a ^ b });
        check!(format!("not.{t}"), |a: T| -> T { !a });
        check!(format!("mov.{t}"), |a: T| -> T { a });
    }; "pred" bool, "b16" u16, "b32" u32, "b64" u64);
    for_integers!(@ t T {
        check!(format!("shl.{t}"), |a: T, b: u32| -> T { a.checked_shl(b).unwrap_or(0) });
        check!(format!("cnot.{t}"), |a: T| -> T { (a == 0).into() });
    }; "b16" u16, "b32" u32, "b64" u64);
    for_integers!(@ t T {
        check!(format!("popc.{t}"), |a: T| -> u32 { a.count_ones() });
        check!(format!("clz.{t}"), |a: T| -> u32 { a.leading_zeros() });
        check!(format!("brev.{t}"), |a: T| -> T { a.reverse_bits() });
        check!(format!("bfi.{t}"), |a: T, b: T, c: u32, e: u32| -> T {
            let field = (0..e & 0xff).filter(|i| (c & 0xff) + i < T::BITS);
            field.fold(b, |f, i| f & !(1 << ((c & 0xff) + i)) | (a >> i & 1) << ((c & 0xff) + i))
        });
    }; "b32" u32, "b64" u64);
    for_integers!(@ t T {
        let top = T::BITS - 1;
        check!(format!("bfe.{t}"), |a: T, b: u32, c: u32| -> T {
            let (position, length) = (b & 0xff, c & 0xff);
            let sign = if T::MIN < 0 && length > 0 { a >> (position + length - 1).min(top) & 1 } else { 0 };
            let bit = |i| if i < length && position + i <= top { a >> (position + i) & 1 } else { sign };
            (0..=top).fold(0, |d, i| d | bit(i) << i)
        });
        let find = |a: T| (0..=top).rfind(|i| (if a < 0 { !a } else { a }) >> i & 1 != 0);
        check!(format!("bfind.{t}"), |a: T| -> u32 { find(a).unwrap_or(!0) });
        check!(format!("bfind.shiftamt.{t}"), |a: T| -> u32 { find(a).map_or(!0, |i| top - i) });
    }; "u32" u32, "s32" i32, "u64" u64, "s64" i64);
    check!("shf.l.wrap.b32", |a: u32, b: u32, c: u32| -> u32 {
        b << (c % 32) | a.unbounded_shr(32 - c % 32)
    });
    check!("shf.r.clamp.b32", |a: u32, b: u32, c: u32| -> u32 {
        if c >= 32 { b } else { b.unbounded_shl(32 - c) | a >> c }
    });
    check!("szext.wrap.s32", |a: i32, b: u32| -> i32 {
        if b % 32 == 0 { 0 } else { a << (32 - b % 32) >> (32 - b % 32) }
    });
    check!("bmsk.clamp.b32", |a: u32, b: u32| -> u32 {
        (0..32).filter(|i| *i >= a && i - a < b).map(|i| 1 << i).sum()
    });
    check!("lop3.b32 d, a, b, c, 0x1a;", |a: u32, b: u32, c: u32| -> u32 { (a & b | c) ^ a });
    check!("prmt.b32", |a: u32, b: u32, c: u32| -> u32 {
        let bytes = [a.to_le_bytes(), b.to_le_bytes()].concat();
        u32::from_le_bytes([0, 1, 2, 3].map(|i| {
            match (bytes[(c >> (4 * i) & 7) as usize], c >> (4 * i) & 8) {
                (byte, 0) => byte,
                (byte, _) => {
                    if byte >= 0x80 {
                        0xff
                    } else {
                        0
                    }
                }
            }
        }))
    });
    check!("mov.b64 {%h1, %h2, %h3, _}, a; mov.b32 d, {%h3, %h1};", |a: u64| -> u32 {
        (a as u32) << 16 | (a >> 32) as u16 as u32
    });
}

/// Computes something in one of the processor's rounding modes.
fn rounded<A: Copy, T>(mode: &str, operands: A, compute: impl Fn(A) -> T) -> T {
    unsafe extern "C" {
        safe fn fesetround(mode: i32) -> i32;
    }
    fesetround(0x400 * ROUNDINGS.iter().position(|it| *it == mode).unwrap() as i32);
    let result = black_box(compute(black_box(operands)));
    fesetround(0);
    result
}

/// In the order of the processor's numbers for them.
const ROUNDINGS: [&str; 4] = ["rn", "rm", "rp", "rz"];

fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

#[test]
#[allow(clippy::neg_cmp_op_on_partial_ord, clippy::double_comparisons)]
fn floating_point() {
    for_integers!(@ t T {
        for r in ROUNDINGS {
            check!(format!("add.{r}.{t}"), |a: T, b: T| -> T { rounded(r, (a, b), |(a, b)| a + b) });
            check!(format!("sub.{r}.{t}"), |a: T, b: T| -> T { rounded(r, (a, b), |(a, b)| a - b) });
            check!(format!("mul.{r}.{t}"), |a: T, b: T| -> T { rounded(r, (a, b), |(a, b)| a * b) });
            check!(format!("div.{r}.{t}"), |a: T, b: T| -> T { rounded(r, (a, b), |(a, b)| a / b) });
            check!(format!("rcp.{r}.{t}"), |a: T| -> T { rounded(r, a, T::recip) });
            check!(format!("sqrt.{r}.{t}"), |a: T| -> T { rounded(r, a, T::sqrt) });
            check!(format!("fma.{r}.{t}"), |a: T, b: T, c: T| -> T { rounded(r, (a, b, c), |(a, b, c)| a.mul_add(b, c)) });
        }
        check!(format!("abs.{t}"), |a: T| -> T { a.abs() });
        check!(format!("neg.{t}"), |a: T| -> T { -a });
        check!(format!("copysign.{t}"), |a: T, b: T| -> T { b.copysign(a) });
        let numbers = |a: T, b: T| [a, b].into_iter().filter(|it| !it.is_nan());
        check!(format!("min.{t}"), |a: T, b: T| -> T { numbers(a, b).min_by(T::total_cmp).unwrap_or(a) });
        check!(format!("max.{t}"), |a: T, b: T| -> T { numbers(a, b).max_by(T::total_cmp).unwrap_or(a) });
        check!(format!("testp.finite.{t}"), |a: T| -> bool { a.is_finite() });
        check!(format!("testp.infinite.{t}"), |a: T| -> bool { a.is_infinite() });
        check!(format!("testp.number.{t}"), |a: T| -> bool { !a.is_nan() });
        check!(format!("testp.notanumber.{t}"), |a: T| -> bool { a.is_nan() });
        check!(format!("testp.normal.{t}"), |a: T| -> bool { a.is_normal() || a == 0.0 });
        check!(format!("testp.subnormal.{t}"), |a: T| -> bool { a.is_subnormal() });
        let relations: [(&str, fn(T, T) -> bool); 6] = [
            ("eq", |a, b| a == b), ("ne", |a, b| a < b || a > b), ("lt", |a, b| a < b),
            ("le", |a, b| a <= b), ("gt", |a, b| a > b), ("ge", |a, b| a >= b),
        ];
        for (name, holds) in relations {
            check!(format!("setp.{name}.{t}"), |a: T, b: T| -> bool { holds(a, b) });
            check!(format!("setp.{name}u.{t}"), |a: T, b: T| -> bool { holds(a, b) || a.is_nan() || b.is_nan() });
        }
        check!(format!("setp.num.{t}"), |a: T, b: T| -> bool { !a.is_nan() && !b.is_nan() });
        check!(format!("setp.nan.{t}"), |a: T, b: T| -> bool { a.is_nan() || b.is_nan() });
    }; "f32" f32, "f64" f64);
    check!("max.NaN.f32", |a: f32, b: f32| -> f32 {
        if a.is_nan() || b.is_nan() { f32::NAN } else { std::cmp::max_by(a, b, f32::total_cmp) }
    });
    check!("mul.ftz.f32", |a: f32, b: f32| -> f32 { flushed(flushed(a) * flushed(b)) });
    check!("setp.eq.ftz.f32", |a: f32, b: f32| -> bool { flushed(a) == flushed(b) });
    check!("add.sat.f32", |a: f32, b: f32| -> f32 {
        if a + b > 0.0 { (a + b).min(1.0) } else { 0.0 }
    });
    check!("div.full.f32", |a: f32, b: f32| -> f32 { a / b });
    check!("sqrt.approx.f32", |a: f32| -> f32 { a.sqrt() });
    let approximations: [(&str, fn(f64) -> f64); 6] = [
        ("sin", f64::sin),
        ("cos", f64::cos),
        ("tanh", f64::tanh),
        ("lg2", f64::log2),
        ("ex2", f64::exp2),
        ("rsqrt", |x| x.sqrt().recip()),
    ];
    for (name, exact) in approximations {
        check!(format!("{name}.approx.f32"), |a: f32| -> f32 { exact(a.into()) as f32 });
    }
}

#[test]
fn half_precision() {
    for_integers!(@ t T {
        check!(format!("add.{t}"), |a: T, b: T| -> T { a + b });
        check!(format!("mul.rn.{t}"), |a: T, b: T| -> T { a * b });
        check!(format!("neg.{t}"), |a: T| -> T { -a });
        check!(format!("setp.lt.{t}"), |a: T, b: T| -> bool { a < b });
        check!(format!("cvt.f32.{t}"), |a: T| -> f32 { a.to_f32() });
        check!(format!("cvt.rn.{t}.f32"), |a: f32| -> T { T::from_f32(a) });
        check!(format!("cvt.rn.{t}.s16"), |a: i16| -> T { T::from_f32(a.into()) });
        check!(format!("cvt.rzi.s32.{t}"), |a: T| -> i32 { a.to_f32() as i32 });
        check!(format!("sub.{t}x2 %r2, a, b; mov.b32 {{_, d}}, %r2;"), |a: u32, b: u32| -> T {
            T::from_bits((a >> 16) as u16) - T::from_bits((b >> 16) as u16)
        });
        check!(format!("cvt.rn.{t}x2.f32 %r2, a, b; mov.b32 {{d, _}}, %r2;"), |_a: f32, b: f32| -> T { T::from_f32(b) });
    }; "f16" f16, "bf16" bf16);
}

#[test]
fn conversions() {
    for_integers!(|from, From| {
        for_integers!(|to, To| {
            check!(format!("cvt.{to}.{from}"), |a: From| -> To { a as To });
            check!(format!("cvt.sat.{to}.{from}"), |a: From| -> To {
                (a as i128).clamp(To::MIN as i128, To::MAX as i128) as To
            });
        });
        check!(format!("cvt.s8.{from}"), |a: From| -> i32 { (a as i8).into() });
        check!(format!("cvt.u16.{from}"), |a: From| -> u64 { (a as u16).into() });
        check!(format!("cvt.{from}.s8"), |a: u32| -> From { a as i8 as From });
        for_integers!(@ t T {
            let wholes: [fn(T) -> T; 4] = [T::round_ties_even, T::floor, T::ceil, T::trunc];
            for (r, whole) in ROUNDINGS.into_iter().zip(wholes) {
                let for_nan = if t == "f64" || From::BITS == 64 { 1 << (From::BITS - 1) } else { 0 };
                check!(format!("cvt.{r}i.{from}.{t}"), |a: T| -> From { if a.is_nan() { for_nan } else { whole(a) as From } });
                // The nearest number is moved if it lies on the wrong side.
                check!(format!("cvt.{r}.{t}.{from}"), |a: From| -> T {
                    match (r, (a as T as i128 - a as i128).signum(), (a as i128).signum()) {
                        ("rm", 1, _) | ("rz", 1, 1) => (a as T).next_down(),
                        ("rp", -1, _) | ("rz", -1, -1) => (a as T).next_up(),
                        _ => a as T,
                    }
                });
                check!(format!("cvt.{r}i.{t}.{t}"), |a: T| -> T { whole(a) });
            }
        }; "f32" f32, "f64" f64);
    });
    for r in ROUNDINGS {
        check!(format!("cvt.{r}.f32.f64"), |a: f64| -> f32 { rounded(r, a, |a| a as f32) });
    }
    check!("cvt.f64.f32", |a: f32| -> f64 { a.into() });
    check!("cvt.ftz.f64.f32", |a: f32| -> f64 { flushed(a).into() });
    check!("cvt.rn.ftz.f32.f64", |a: f64| -> f32 { flushed(a as f32) });
}

#[test]
fn atomic_operations() {
    // The word at `own` starts as `a`, and `d` becomes what the operation leaves there.
    let atomic = |operation: &str, t: &str, operands: &str| {
        format!("st.{t} [own], a; atom.{operation}.{t} _, [own], {operands}; ld.{t} d, [own];")
    };
    for_integers!(@ t T {
        check!(atomic("add", t, "b"), |a: T, b: T| -> T { a.wrapping_add(b) });
        check!(atomic("min", t, "b"), |a: T, b: T| -> T { a.min(b) });
        check!(atomic("max", t, "b"), |a: T, b: T| -> T { a.max(b) });
    }; "u32" u32, "s32" i32, "u64" u64, "s64" i64);
    for_integers!(@ t T {
        check!(atomic("and", t, "b"), |a: T, b: T| -> T { a & b });
        check!(atomic("or", t, "b"), |a: T, b: T| -> T { a | b });
        check!(atomic("xor", t, "b"), |a: T, b: T| -> T { a ^ b });
        check!(atomic("exch", t, "b"), |_a: T, b: T| -> T { b });
        check!(atomic("cas", t, "b, c"), |a: T, b: T, c: T| -> T { if a == b { c } else { a } });
    }; "b32" u32, "b64" u64);
    check!(atomic("cas", "b16", "a, b"), |_a: u16, b: u16| -> u16 { b });
    check!(atomic("inc", "u32", "b"), |a: u32, b: u32| -> u32 { if a >= b { 0 } else { a + 1 } });
    check!(atomic("dec", "u32", "b"), |a: u32, b: u32| -> u32 {
        if a == 0 || a > b { b } else { a - 1 }
    });
    check!(atomic("add", "f32", "b"), |a: f32, b: f32| -> f32 { flushed(flushed(a) + flushed(b)) });
    check!(atomic("add", "f64", "b"), |a: f64, b: f64| -> f64 { a + b });
}

#[test]
fn the_hosts_rounding_does_not_reach_a_kernel() {
    let bench = Bench::new("", "div.rn.f64 %rd1, 1.0, 10.0; st.f64 [data], %rd1;");
    assert_eq!(rounded("rz", (), |()| bench.run(&[0])), [0.1f64.to_bits()]);
}
