//! Random C functions, built by clang both for the engine and for the host.

use std::process::Command;

use proptest::prelude::*;
use proptest::sample::select;

use crate::bench::Bench;

const THREADS: usize = 70;

/// Nothing here has undefined behaviour, given `-fwrapv`.
fn expression() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        4 => select(&["a", "b", "c", "h", "id", "input", "array[a % 8]", "pair.low", "(long)x"][..]).prop_map(String::from),
        1 => (-9..300).prop_map(|it| format!("({it})")),
    ];
    leaf.prop_recursive(3, 12, 2, |inner| {
        let forms = &[
            "(A + B)",
            "(A - B)",
            "(A * B)",
            "(A & B)",
            "(A | B)",
            "(A ^ B)",
            "(A < B)",
            "(A == B)",
            "(A && B)",
            "((ulong)A << (B & 63))",
            "(A >> (B & 15))",
            "(A / ((B & 255) + 1))",
            "(A % ((B & 255) + 1))",
            "(A & 1 ? B : ~B)",
            "((signed char)A + (unsigned short)B)",
            "((int)A * (long)B)",
            "(long)((float)(short)A / ((B & 7) + 0.5f))",
            "__builtin_popcountl(A ^ B)",
            "(ulong)((unsigned __int128)A * (ulong)B >> 64)",
            "descend(A & 3, B)",
            "functions[A & 1](B)",
        ][..];
        (select(forms), inner.clone(), inner)
            .prop_map(|(form, a, b)| form.replace('A', &a).replace('B', &b))
    })
}

fn statements() -> impl Strategy<Value = String> {
    let simple = &[
        "a = A;",
        "b += A;",
        "c ^= A;",
        "h = A;",
        "array[A & 7] = B;",
        "x = x * 0.75 + (int)A;",
        "pair = swap(pair, A);",
        "if (A % 5 == 0) break;",
        "if (A % 5 == 0) continue;",
        "if (A % 16 == 0) return B;",
        "if (A % 9 == 0 && fuel-- > 0) goto again;",
        "if (A % 9 == 0) goto middle;",
    ][..];
    let fill = |form: &str, a: &str, b: &str| form.replace('A', a).replace('B', b);
    let simple = (select(simple), expression(), expression())
        .prop_map(move |(form, a, b)| fill(form, &a, &b));
    let statement = simple.prop_recursive(4, 40, 4, move |inner| {
        let forms = &[
            "if (A & 2) { S } else { T }",
            "for (int i = A & 7; i > 0; i--) { S a += i; T }",
            "while (fuel-- > 0 && A & 3) { S }",
            "switch (A & 7) { case 0: S case 1: b++; break; case 2: T case 3: c--; case 5: a *= 3; }",
        ][..];
        let list = prop::collection::vec(inner, 1..4).prop_map(|it| it.join("\n"));
        (select(forms), expression(), list.clone(), list)
            .prop_map(move |(form, a, s, t)| fill(form, &a, "").replace('S', &s).replace('T', &t))
    });
    prop::collection::vec(statement, 1..6).prop_map(|it| it.join("\n"))
}

fn source(first: &str, second: &str) -> String {
    format!(
        "typedef unsigned long ulong;
        struct pair {{ short low; ulong high; char more[5]; }};
        __attribute__((noinline)) static struct pair swap(struct pair p, int n) {{
          p.more[n & 3] += n;
          return (struct pair){{p.high + p.more[0], p.low + n, {{p.more[1], p.more[2]}}}};
        }}
        static ulong descend(int depth, ulong n) {{ return depth ? descend(depth - 1, n * 5) ^ descend(depth / 2, n + 1) : n; }}
        static ulong halve(ulong n) {{ return n / 2; }}
        static ulong steps(ulong n) {{ int i = 0; for (n = n % 50 + 1; n > 1; i++) n = n & 1 ? 3 * n + 1 : n / 2; return i; }}
        static ulong (*volatile functions[])(ulong) = {{halve, steps}};
        ulong compute(int id, ulong input) {{
          unsigned a = input; long b = input >> 7; ulong c = id; short h = 0; double x = id;
          int array[8] = {{1, 2, 3}}, fuel = 40; struct pair pair = {{0}};
          again: for (int round = 0; round < 2; round++) {{ {first} }}
          do {{ a++; middle: if (fuel-- < 0) break; {second} }} while (a & 1);
          return a + 3 * b + 5 * c + 7 * h + 11 * (long)x + array[id % 8] + pair.high;
        }}
        #ifdef __NVPTX__
        __attribute__((nvptx_kernel)) void k(ulong *data) {{
          int id = __nvvm_read_ptx_sreg_tid_x();
          data[id] = compute(id, data[id]);
        }}
        #endif"
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: ProptestConfig::default().cases / 16,
        max_shrink_iters: 50,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_kernel_computes_what_its_host_build_does(
        first in statements(),
        second in statements(),
        inputs in prop::collection::vec(any::<u64>(), THREADS),
    ) {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("k.c"), source(&first, &second)).unwrap();
        let build = |clang: &str, flags: &str| {
            let mut command = Command::new(clang);
            command.args("k.c -w -fwrapv -ffp-contract=off".split(' ').chain(flags.split(' ')));
            let output = command.current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        };
        build("clang-19", "-shared -fPIC -o host.so");
        // SAFETY: the library has no constructors, and this is its function's type.
        let expected: Vec<_> = unsafe {
            let host = libloading::Library::new(folder.path().join("host.so")).unwrap();
            let compute = host.get::<extern "C" fn(i32, u64) -> u64>("compute").unwrap();
            (0..).zip(&inputs).map(|(id, input)| compute(id, *input)).collect()
        };
        for (clang, level) in [("clang-19", 0), ("clang-19", 2), ("clang-22", 0), ("clang-22", 2)] {
            let ptx = build(clang, &format!("--target=nvptx64-nvidia-cuda -march=sm_80 --cuda-feature=+ptx80 -O{level} -S -o -"));
            prop_assert_eq!(&Bench::of(&ptx).sized(1, THREADS as u32).run(&inputs), &expected, "{} -O{}", clang, level);
        }
    }
}
