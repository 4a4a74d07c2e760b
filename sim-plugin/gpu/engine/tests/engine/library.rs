//! `printf`, `malloc`, `assert` and the maths functions.

use simrun_gpu_engine::*;

use crate::bench::Bench;

fn text(name: &str, text: &str) -> String {
    let bytes: Vec<_> = text.bytes().chain([0]).map(|byte| byte.to_string()).collect();
    format!(".global .u8 {name}[] = {{{}}};\n", bytes.join(", "))
}

#[test]
fn printf_takes_each_argument_at_its_own_alignment() {
    let format = "%3d|%-6.2s|%lld|%hhx|%*.1f|%c%%|%n|%s|%";
    let declarations =
        text("format", format) + &text("word", "abc") + ".extern .func (.param .b32 r) vprintf;";
    let body = ".local .align 8 .b8 list[56]; st.local.u32 [list], id; st.local.u64 [list+8], word;
        st.local.u64 [list+16], -5000000000; st.local.v2.u32 [list+24], {511, 6}; st.local.f64 [list+32], 2.25;
        st.local.u32 [list+40], 65; st.local.u64 [list+48], 0; cvta.local.u64 %rd1, list;
        { .param .b32 r; call (r), vprintf, (format, %rd1); ld.param.s32 %rd1, [r]; } st.u64 [own], %rd1;";
    let bench = Bench::new(&declarations, body).sized(1, 2);
    assert_eq!(bench.run(&[0; 2]), [8; 2]);
    let rest = "|ab    |-5000000000|ff|   2.2|A%|%n|(null)|%";
    assert_eq!(bench.printed(), format!("  0{rest}  1{rest}"));
}

#[test]
fn the_heap_is_small_and_checked() {
    let bench = |then: &str| {
        let body = "ld.u64 %rd1, [data]; { .param .b64 r; call (r), malloc, (%rd1); ld.param.u64 %rd1, [r]; }";
        Bench::new(
            ".extern .func malloc; .extern .func free;",
            &format!("{body} st.u8 [%rd1], 1; {then}"),
        )
        .sized(1, 1)
    };
    let tidy = bench("call free, (%rd1);");
    (0..3).for_each(|_| _ = tidy.run(&[5 << 20]));
    let fault = tidy.fault(&[9 << 20]);
    assert!(
        matches!(fault.cause, Cause::BadAccess { address: 0, .. })
            && fault.exhausted_heap == Some(8 << 20)
    );
    for (then, expected) in
        [("call free, (%rd1);", AccessKind::Free), ("ld.u8 %r1, [%rd1];", AccessKind::Read)]
    {
        let cause = bench(&format!("call free, (%rd1); {then}")).fault(&[16]).cause;
        assert!(
            matches!(cause, Cause::BadAccess { kind, place: Place::Freed(_), .. } if kind == expected)
        );
    }
    assert!(matches!(
        bench("call free, (data);").fault(&[16]).cause,
        Cause::BadAccess { kind: AccessKind::Free, .. }
    ));
}

#[test]
fn a_failed_assertion_reads_as_it_does_in_cuda() {
    let declarations =
        text("condition", "id < 35") + &text("file", "k.c") + &text("function", "k()");
    let body =
        "setp.ge.u32 %p1, id, 35; @%p1 call __assertfail, (condition, file, 7, function, 1);";
    let fault =
        Bench::new(&(declarations + ".extern .func __assertfail;"), body).sized(1, 64).fault(&[0]);
    let expected = "k.c:7: k(): block: [0,0,0], thread: [35,0,0] Assertion `id < 35` failed.";
    assert_eq!((fault.cause, fault.stack.len()), (Cause::Assertion(expected.into()), 1));
}

/// Calls a maths function on the bits of its arguments. Returns its result, and the word that it has
/// stored through a further argument.
fn call(name: &str, arguments: &[u64]) -> [u64; 2] {
    let arguments: String = arguments.iter().map(|bits| format!("{bits}, ")).collect();
    let body = format!(
        "{{ .param .b64 r; add.u64 %rd2, data, 8; call (r), __nv_{name}, ({arguments} %rd2, data);
            ld.param.u64 %rd1, [r]; }} {}",
        if name.starts_with("sincos") { "" } else { "st.u64 [data], %rd1;" }
    );
    Bench::new(&format!(".extern .func __nv_{name};"), &body).run(&[0; 2]).try_into().unwrap()
}

fn double(name: &str, arguments: &[f64]) -> f64 {
    f64::from_bits(call(name, &arguments.iter().map(|it| it.to_bits()).collect::<Vec<_>>())[0])
}

#[test]
fn functions_that_c_has_agree_with_the_hosts() {
    // SAFETY: loading the C library's maths runs nothing unusual.
    let host = unsafe { libloading::Library::new("libm.so.6") }.unwrap();
    let names = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs floor j0 j1 \
        lgamma log log10 log1p log2 logb nearbyint rint round sin sinh sqrt tan tanh tgamma trunc y0 y1 \
        atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder fma";
    for name in names.split_whitespace() {
        for x @ [a, b, c] in
            [[0.3, -2.0, 1.0], [2.5, 0.7, -3.0], [-7.25, 3.0, 0.5], [0.0, 0.0, 0.0]]
        {
            let is_close = |ours: f64, theirs: f64, error: f64| {
                ours == theirs
                    || ours.is_nan() && theirs.is_nan()
                    || (ours / theirs - 1.0).abs() < error
            };
            // SAFETY: each takes at most three numbers of its precision, and ignores any others.
            let (theirs, theirs_single) = unsafe {
                let double = host.get::<extern "C" fn(f64, f64, f64) -> f64>(name).unwrap();
                let single =
                    host.get::<extern "C" fn(f32, f32, f32) -> f32>(format!("{name}f")).unwrap();
                (double(a, b, c), single(a as f32, b as f32, c as f32))
            };
            let single = call(&format!("{name}f"), &x.map(|it| (it as f32).to_bits().into()))[0];
            assert!(is_close(double(name, &x), theirs, 1e-14), "{name}{x:?}");
            assert!(
                is_close(f32::from_bits(single as u32).into(), theirs_single.into(), 1e-6),
                "{name}f{x:?}"
            );
        }
    }
}

/// The expected values were computed with mpmath.
#[test]
fn functions_that_only_cuda_has_are_accurate() {
    let cases: &[(&str, &[f64], f64)] = &[
        ("erfinv", &[1e-9], 8.86226925452758e-10),
        ("erfinv", &[0.5], 0.4769362762044699),
        ("erfinv", &[-0.999], -2.3267537655135246),
        ("erfcinv", &[0.4], 0.5951160814499948),
        ("erfcinv", &[1e-200], 21.37478304902626),
        ("erfcinv", &[1.9], -1.1630871536766738),
        ("erfcx", &[-3.1], 29826.166456136547),
        ("erfcx", &[20.3], 0.027758990824408105),
        ("erfcx", &[26.0], 0.021683584850562907),
        ("normcdf", &[-1.5], 0.06680720126885807),
        ("normcdfinv", &[0.975], 1.9599639845400538),
        ("cyl_bessel_i0", &[12.5], 30596.335155785153),
        ("cyl_bessel_i1", &[-0.75], -0.4019924615809222),
        ("sinpi", &[1000000.1], 0.30901699430538154),
        ("cospi", &[2.5], 0.0),
        ("cospi", &[-0.9], -0.9510565162951536),
        ("rcbrt", &[5.0], 0.5848035476425733),
        ("rnorm3d", &[1.0, 2.0, 3.0], 0.2672612419124244),
    ];
    for &(name, arguments, expected) in cases {
        let ours = double(name, arguments);
        assert!(
            ours == expected || (ours / expected - 1.0).abs() < 2e-15,
            "{name}{arguments:?} is {ours:e}"
        );
    }
}

#[test]
fn functions_with_integers_pointers_and_roundings() {
    let (d, f) = (f64::to_bits, |x: f32| u64::from(x.to_bits()));
    assert_eq!(call("frexp", &[d(48.0)]), [d(0.75), 6]);
    assert_eq!(call("modff", &[f(-2.5)]), [f(-0.5), f(-2.0)]);
    assert_eq!(call("remquo", &[d(29.0), d(3.0)]), [d(-1.0), 2]);
    assert_eq!(call("sincospi", &[d(1.5)]), [d(0.0), d(-1.0)]);
    for (name, arguments, expected) in [
        ("ldexpf", &[f(1.5), -2i64 as u64][..], f(0.375)),
        ("powi", &[d(2.0), 10], d(1024.0)),
        ("llround", &[d(-2.5)], -3i64 as u64),
        ("ilogbf", &[f(1000.0)], 9),
        ("isinfd", &[d(f64::NEG_INFINITY)], 1),
        ("signbitf", &[f(-0.0)], 1),
        ("ffsll", &[1 << 40], 41),
        ("ffs", &[0], 0),
        ("urhadd", &[0xffff_ffff, 0xffff_fffe], 0xffff_ffff),
        ("umul64hi", &[1 << 63, 6], 3),
        ("hiloint2double", &[1, 2], 0x1_0000_0002),
        ("dadd_ru", &[d(1.0), d(1e-30)], d(1f64.next_up())),
        ("float2int_ru", &[f(2.1)], 3),
        ("fast_fdividef", &[f(1.0), f(4.0)], f(0.25)),
    ] {
        assert_eq!(call(name, arguments)[0], expected, "{name}");
    }
}

/// NVIDIA's library is the list of what a compiler's headers can ask for.
#[test]
fn every_function_of_nvidias_library_is_there() {
    let library = simrun_test_support::cuda::cuda_home().join("nvvm/libdevice/libdevice.10.bc");
    let symbols =
        std::process::Command::new("llvm-nm-19").arg("-j").arg(library).output().unwrap().stdout;
    let names: Vec<_> =
        str::from_utf8(&symbols).unwrap().lines().filter(|it| it.starts_with("__nv_")).collect();
    assert!(names.len() > 300);
    let declarations: String =
        names.iter().map(|name| format!(".extern .func {name};\n")).collect();
    let calls: String = names.iter().map(|name| format!("call {name};\n")).collect();
    let module = simrun_ptx::parse(crate::bench::kernel(&declarations, &calls)).unwrap();
    let program = Program::load(&Gpu::new(Default::default(), 0), vec![module])
        .unwrap_or_else(|it| panic!("{it}"));
    program.translate_all().unwrap();
}
