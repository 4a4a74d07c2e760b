//! The `__nv_` functions of NVIDIA's maths library, for modules that were built without it.
//!
//! Those that are one instruction are that instruction. The rest are computed in double precision.
//! Their last bit can differ from that of NVIDIA's, which are not correctly rounded either.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use super::Routine;

/// The function with a name that lacks its `__nv_`.
pub(super) fn routine(name: &str) -> Option<Routine> {
    let of_precision = |name, of| in_instructions(name, of).or_else(|| computed(name, of));
    let single = name.strip_prefix("fast_").unwrap_or(name).strip_suffix('f');
    (with_fixed_types(name).or_else(|| with_rounding(name)))
        .or_else(|| of_precision(name, "f64"))
        .or_else(|| of_precision(single?, "f32"))
}

/// A function that is one instruction.
fn instruction(opcode: &str, result: &'static str, parameters: &[&'static str]) -> Routine {
    let operands: String = ('a'..).take(parameters.len()).map(|name| format!(", {name}")).collect();
    Routine::new(Some(result), parameters, format!("{opcode} r{operands};"))
}

fn with_fixed_types(name: &str) -> Option<Routine> {
    let (word, long) = ("b32", "b64");
    let test =
        |test: &str, of| Routine::new(Some(word), &[of], format!("{test} selp.b32 r, 1, 0, p;"));
    let mean = |of: &str, half: u32| {
        let sum = format!(
            "cvt.s64.{of} x0, a; cvt.s64.{of} x1, b; add.s64 x0, x0, x1; add.s64 x0, x0, {half};"
        );
        Routine::new(Some(word), &[word; 2], sum + "shr.s64 x0, x0, 1; cvt.u32.u64 r, x0;")
    };
    let first_set = |of| {
        let body =
            format!(".reg .{of} t; brev.{of} t, a; bfind.shiftamt.{of} r, t; add.s32 r, r, 1;");
        Routine::new(Some(word), &[of], body)
    };
    Some(match name {
        "abs" => instruction("abs.s32", word, &[word]),
        "llabs" => instruction("abs.s64", long, &[long]),
        "min" | "max" => instruction(&format!("{name}.s32"), word, &[word; 2]),
        "umin" | "umax" => instruction(&format!("{}.u32", &name[1..]), word, &[word; 2]),
        "llmin" | "llmax" => instruction(&format!("{}.s64", &name[2..]), long, &[long; 2]),
        "ullmin" | "ullmax" => instruction(&format!("{}.u64", &name[3..]), long, &[long; 2]),
        "brev" | "clz" | "popc" => instruction(&format!("{name}.b32"), word, &[word]),
        "clzll" | "popcll" => instruction(&name.replace("ll", ".b64"), word, &[long]),
        "brevll" => instruction("brev.b64", long, &[long]),
        "ffs" => first_set(word),
        "ffsll" => first_set(long),
        "mul24" => instruction("mul24.lo.s32", word, &[word; 2]),
        "umul24" => instruction("mul24.lo.u32", word, &[word; 2]),
        "mulhi" => instruction("mul.hi.s32", word, &[word; 2]),
        "umulhi" => instruction("mul.hi.u32", word, &[word; 2]),
        "mul64hi" => instruction("mul.hi.s64", long, &[long; 2]),
        "umul64hi" => instruction("mul.hi.u64", long, &[long; 2]),
        "sad" => instruction("sad.s32", word, &[word; 3]),
        "usad" => instruction("sad.u32", word, &[word; 3]),
        "hadd" | "rhadd" => mean("s32", (name == "rhadd").into()),
        "uhadd" | "urhadd" => mean("u32", (name == "urhadd").into()),
        "byte_perm" => {
            Routine::new(Some(word), &[word; 3], "and.b32 c, c, 0x7777; prmt.b32 r, a, b, c;")
        }
        "float_as_int" | "float_as_uint" | "int_as_float" | "uint_as_float" => {
            instruction("mov.b32", word, &[word])
        }
        "double_as_longlong" | "longlong_as_double" => instruction("mov.b64", long, &[long]),
        "double2loint" => Routine::new(Some(word), &[long], "mov.b64 {r, _}, a;"),
        "double2hiint" => Routine::new(Some(word), &[long], "mov.b64 {_, r}, a;"),
        "hiloint2double" => Routine::new(Some(long), &[word; 2], "mov.b64 r, {b, a};"),
        "half2float" => instruction("cvt.f32.f16", word, &["b16"]),
        "saturatef" => instruction("cvt.sat.f32.f32", word, &[word]),
        "rcp64h" => instruction("rcp.approx.ftz.f64", long, &[long]),
        "frsqrt_rn" => instruction("rsqrt.approx.f32", word, &[word]),
        "isnanf" => test("testp.notanumber.f32 p, a;", word),
        "isnand" => test("testp.notanumber.f64 p, a;", long),
        "isinff" => test("testp.infinite.f32 p, a;", word),
        "isinfd" => test("testp.infinite.f64 p, a;", long),
        "finitef" => test("testp.finite.f32 p, a;", word),
        "isfinited" => test("testp.finite.f64 p, a;", long),
        "signbitf" => test("setp.lt.s32 p, a, 0;", word),
        "signbitd" => test("setp.lt.s64 p, a, 0;", long),
        _ => return None,
    })
}

/// A function such as `dadd_rz` or `float2int_ru`.
fn with_rounding(name: &str) -> Option<Routine> {
    let (operation, rounding) = name.rsplit_once('_')?;
    let rounding = [("rn", "rn"), ("rz", "rz"), ("rd", "rm"), ("ru", "rp")]
        .iter()
        .find(|it| it.0 == rounding)?
        .1;
    if let Some((from, to)) = operation.split_once('2') {
        let types = [
            ("double", "f64"),
            ("float", "f32"),
            ("half", "f16"),
            ("int", "s32"),
            ("uint", "u32"),
            ("ll", "s64"),
            ("ull", "u64"),
        ];
        let [from, to] = [from, to].map(|name| types.iter().find(|it| it.0 == name).map(|it| it.1));
        let (from, to) = from.zip(to)?;
        let to_whole = if to.starts_with('f') { "" } else { "i" };
        return Some(instruction(&format!("cvt.{rounding}{to_whole}.{to}.{from}"), to, &[from]));
    }
    let (operation, of) = match operation {
        "fma" => ("fma", "f64"),
        "fmaf" | "fmaf_ieee" => ("fma", "f32"),
        _ => operation
            .strip_prefix('d')
            .zip(Some("f64"))
            .or(operation.strip_prefix('f').zip(Some("f32")))?,
    };
    let operands = match operation {
        "rcp" | "sqrt" => 1,
        "add" | "sub" | "mul" | "div" => 2,
        "fma" => 3,
        _ => return None,
    };
    Some(instruction(&format!("{operation}.{rounding}.{of}"), of, &vec![of; operands]))
}

/// A function of either precision that a few instructions make exactly.
fn in_instructions(name: &str, of: &'static str) -> Option<Routine> {
    let simple =
        |opcode: &str, operands| instruction(&format!("{opcode}.{of}"), of, &vec![of; operands]);
    let whole = |rounding: &str| simple(&format!("cvt.{rounding}.{of}"), 1);
    Some(match name {
        "fabs" => simple("abs", 1),
        "sqrt" => simple("sqrt.rn", 1),
        "fmin" | "fmax" => simple(&name[1..], 2),
        "fdivide" => simple("div.rn", 2),
        "fma" => simple("fma.rn", 3),
        "floor" => whole("rmi"),
        "ceil" => whole("rpi"),
        "trunc" => whole("rzi"),
        "rint" | "nearbyint" => whole("rni"),
        "llrint" => instruction(&format!("cvt.rni.s64.{of}"), "s64", &[of]),
        "copysign" => Routine::new(Some(of), &[of; 2], format!("copysign.{of} r, b, a;")),
        "nan" => {
            Routine::new(Some(of), &["b64"], format!("cvt.rn.{of}.f64 r, 0d7FF8000000000000;"))
        }
        "norm" | "rnorm" => {
            let last = if name == "norm" { "" } else { "rcp.rn.f64 x0, x0;" };
            let body = format!(
                ".reg .{of} t; mov.f64 x0, 0.0;
                 next: setp.le.s32 p, a, 0; @p bra done;
                 ld.{of} t, [b]; cvt.f64.{of} x1, t; library.hypot x0, x0, x1, 0.0, 0.0;
                 add.s64 b, b, {}; sub.s32 a, a, 1; bra next;
                 done: {last} cvt.rn.{of}.f64 r, x0;",
                if of == "f32" { 4 } else { 8 },
            );
            Routine::new(Some(of), &["s32", "b64"], body)
        }
        _ => return None,
    })
}

/// A function whose arguments are converted to double precision, and its results back.
fn computed(name: &str, of: &'static str) -> Option<Routine> {
    // Some have further results, which they store through their last parameters.
    let (returned, stored) = match name {
        "sincos" => (None, &["sin", "cos"][..]),
        "sincospi" => (None, &["sinpi", "cospi"][..]),
        "frexp" => (Some("mantissa"), &["exponent"][..]),
        "modf" => (Some("fraction"), &["whole"][..]),
        "remquo" => (Some("remainder"), &["quotient"][..]),
        "nextafter" if of == "f32" => (Some("nextafter_single"), &[][..]),
        _ => (Some(name), &[][..]),
    };
    let type_of = |letter: char| match letter {
        'i' => "s32",
        'l' => "s64",
        _ => of,
    };
    let signature = function(returned.or(stored.first().copied())?)?.0;
    let mut parameters: Vec<_> = signature[2..].chars().map(type_of).collect();
    let (mut body, mut operands) = (String::new(), ["0.0"; 4].map(String::from));
    for ((index, name), from) in ('a'..).enumerate().zip(&parameters) {
        body += &format!("cvt.rn.f64.{from} x{index}, {name};\n");
        operands[index] = format!("x{index}");
    }
    // The instructions that leave one result in `t`, and the type of that.
    let compute = |name: &str| {
        let to = type_of(function(name)?.0.chars().next()?);
        let (operands, rounding) =
            (operands.join(", "), if to.starts_with('f') { "rn" } else { "rzi" });
        Some((
            format!(".reg .{to} t; library.{name} x4, {operands}; cvt.{rounding}.{to}.f64 t, x4;"),
            to,
        ))
    };
    for (name, pointer) in stored.iter().zip(('a'..).skip(parameters.len())) {
        let (code, to) = compute(name)?;
        body += &format!("{{ {code} st.{to} [{pointer}], t; }}\n");
        parameters.push("b64");
    }
    let result = returned.and_then(compute).map(|(code, to)| {
        body += &format!("{{ {code} mov.{to} r, t; }}");
        to
    });
    Some(Routine { result, parameters, body })
}

type Function = fn([f64; 4]) -> f64;

/// A function in double precision, with its signature in C. There, `x` is a number of either
/// precision, `i` an `int` and `l` a `long long`, and the result comes first.
pub(super) fn function(name: &str) -> Option<(&'static str, Function)> {
    macro_rules! from_libm {
        ($signature:literal, $operands:tt: $($function:ident)*) => {$(
            if name == stringify!($function) {
                return Some(($signature, from_libm!(@call $function $operands)));
            }
        )*};
        (@call $function:ident ($($operand:ident),*)) => { |[$($operand,)* ..]| libm::$function($($operand),*) };
    }
    from_libm!("x:x", (x): acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp10 exp2 expm1);
    from_libm!("x:x", (x): j0 j1 lgamma log log10 log1p log2 round sin sinh tan tanh tgamma y0 y1);
    from_libm!("x:xx", (x, y): atan2 fdim fmod hypot nextafter pow remainder);
    Some(match name {
        "rsqrt" => ("x:x", |[x, ..]| 1.0 / x.sqrt()),
        "rcbrt" => ("x:x", |[x, ..]| 1.0 / libm::cbrt(x)),
        "rhypot" => ("x:xx", |[x, y, ..]| 1.0 / libm::hypot(x, y)),
        "norm3d" => ("x:xxx", norm),
        "norm4d" => ("x:xxxx", norm),
        "rnorm3d" => ("x:xxx", |it| 1.0 / norm(it)),
        "rnorm4d" => ("x:xxxx", |it| 1.0 / norm(it)),
        "sinpi" => ("x:x", |[x, ..]| sin_pi(x)),
        "cospi" => ("x:x", |[x, ..]| cos_pi(x)),
        "erfcx" => ("x:x", |[x, ..]| erfcx(x)),
        "erfinv" => ("x:x", |[x, ..]| erfinv(x)),
        "erfcinv" => ("x:x", |[x, ..]| erfcinv(x)),
        "normcdf" => ("x:x", |[x, ..]| libm::erfc(-x * FRAC_1_SQRT_2) / 2.0),
        "normcdfinv" => ("x:x", |[x, ..]| 0.0 - SQRT_2 * erfcinv(2.0 * x)),
        "cyl_bessel_i0" => ("x:x", |[x, ..]| modified_bessel(0.0, x)),
        "cyl_bessel_i1" => ("x:x", |[x, ..]| modified_bessel(1.0, x)),
        // Unlike C, CUDA has no Bessel functions of negative order.
        "jn" => ("x:ix", |[n, x, ..]| if n < 0.0 { f64::NAN } else { libm::jn(n as i32, x) }),
        "yn" => ("x:ix", |[n, x, ..]| if n < 0.0 { f64::NAN } else { libm::yn(n as i32, x) }),
        "powi" => ("x:xi", |[x, n, ..]| libm::pow(x, n)),
        "ldexp" | "scalbn" => ("x:xi", |[x, n, ..]| libm::scalbn(x, n as i32)),
        "llround" => ("l:x", |[x, ..]| libm::round(x)),
        "ilogb" => ("i:x", |[x, ..]| libm::ilogb(x).into()),
        "logb" => ("x:x", |[x, ..]| match x {
            0.0 => f64::NEG_INFINITY,
            _ if x.is_finite() => libm::ilogb(x).into(),
            _ => x.abs(),
        }),
        "mantissa" => ("x:x", |[x, ..]| libm::frexp(x).0),
        "exponent" => ("i:x", |[x, ..]| libm::frexp(x).1.into()),
        "fraction" => ("x:x", |[x, ..]| libm::modf(x).0),
        "whole" => ("x:x", |[x, ..]| libm::modf(x).1),
        "quotient" => ("i:xx", |[x, y, ..]| (libm::remquo(x, y).1 % 8).into()),
        "nextafter_single" => ("x:xx", |[x, y, ..]| libm::nextafterf(x as f32, y as f32).into()),
        _ => return None,
    })
}

fn norm(coordinates: [f64; 4]) -> f64 {
    coordinates.into_iter().fold(0.0, libm::hypot)
}

/// The argument is reduced exactly, so that the result is exact where it is 0 or 1.
fn sin_pi(x: f64) -> f64 {
    let reduced = libm::remainder(x, 2.0);
    let near_zero = reduced.abs().min(1.0 - reduced.abs());
    if near_zero == 0.0 { 0f64.copysign(x) } else { libm::sin(PI * near_zero).copysign(reduced) }
}

fn cos_pi(x: f64) -> f64 {
    let reduced = libm::remainder(x, 2.0).abs();
    if reduced < 0.25 { libm::cos(PI * reduced) } else { libm::sin(PI * (0.5 - reduced)) }
}

/// `exp(x²) erfc(x)`. Before the factors leave the range of a double, its asymptotic series takes over.
fn erfcx(x: f64) -> f64 {
    if x > 25.0 {
        let series =
            (1..10).rev().fold(1.0, |rest, k| 1.0 - rest * f64::from(2 * k - 1) / (2.0 * x * x));
        return series * FRAC_2_SQRT_PI / 2.0 / x;
    }
    // The error of the rounded square would be magnified by `exp`.
    let (square, error) = (x * x, if x > -27.0 { x.mul_add(x, -(x * x)) } else { 0.0 });
    libm::exp(square) * libm::erfc(x) * (1.0 + error)
}

/// Enough of Newton's steps for the inverses below to settle, from their first guesses.
const NEWTON_STEPS: usize = 8;

fn erfinv(y: f64) -> f64 {
    if y.abs() > 0.5 {
        return erfcinv(1.0 - y.abs()).copysign(y);
    }
    let step = |x: f64, _| x - (libm::erf(x) - y) * libm::exp(x * x) / FRAC_2_SQRT_PI;
    (0..NEWTON_STEPS).fold(y, step).copysign(y)
}

fn erfcinv(y: f64) -> f64 {
    match y {
        0.0 => f64::INFINITY,
        0.5..=1.5 => erfinv(1.0 - y),
        _ if y > 1.5 => -erfcinv(2.0 - y),
        // It solves `log erfc(x) = log y`, which stays well conditioned in the far tail.
        _ => (0..NEWTON_STEPS).fold((-libm::log(y)).sqrt(), |x, _| {
            x + (libm::log(erfcx(x)) - x * x - libm::log(y)) * erfcx(x) / FRAC_2_SQRT_PI
        }),
    }
}

/// The modified Bessel function of the first kind, of order 0 or 1, by its power series.
fn modified_bessel(order: f64, x: f64) -> f64 {
    let mut term = if order == 0.0 { 1.0 } else { x / 2.0 };
    let (mut sum, mut k) = (term, 0.0);
    while term.abs() > sum.abs() * f64::EPSILON / 4.0 {
        k += 1.0;
        term *= x * x / (4.0 * k * (k + order));
        sum += term;
    }
    sum
}
