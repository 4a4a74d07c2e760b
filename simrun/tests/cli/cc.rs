//! `simrun cc` and `simrun c++`.

use crate::sandbox::{Ran, Sandbox, WHERE};

/// Needs libm and libatomic on the device, and the C++ library on the host.
const MATHS: &str = r#"
#include <cmath>
#include <iostream>
extern "C" double root(double square) {
  struct Wide { long parts[4]; } from = {{1, 2, 3, 4}}, to = {};
#pragma omp target map(square, to)
  {
    __atomic_load(&from, &to, __ATOMIC_SEQ_CST);
    square = std::cbrt(square);
  }
  std::cout << square << ' ' << to.parts[3] << ' ' << __clang_major__ << '\n';
  return square;
}
"#;

fn works_as_a_build_systems_compiler(version: u32) {
    let sandbox = Sandbox::new();
    let run = |line: &str| {
        Ran::of(sandbox.command(line).env("SIMRUN_CC", format!("clang-{version}"))).success()
    };
    sandbox.write("where.c", WHERE).write("maths.cpp", MATHS).write("h.h", "int f(void);");
    sandbox.write("main.c", "double root(double); int main(void) { return root(27) < 2; }");

    assert!(run("simrun cc --version").contains(&format!("clang version {version}.")));
    assert!(run("simrun cc --help").contains("clang LLVM compiler"));
    assert_eq!(sandbox.run("simrun cc -v").status, Some(0));
    assert!(run("simrun cc -Werror -E -dM where.c").contains("#define _OPENMP "));
    run("simrun cc -Werror h.h -o h.pch");

    sandbox.write("flags", "-Werror -Wall -c");
    run("simrun cc @flags -MD where.c");
    assert!(sandbox.read("where.d").starts_with("where.o: where.c"));
    run("simrun cc -Werror where.o -o where");
    assert_eq!(run("simrun exec ./where"), sandbox.on_our_runtime(4));
    assert_eq!(run("./where"), sandbox.on_our_runtime(4));

    run("simrun c++ -Werror -Wno-atomic-alignment -shared -fPIC maths.cpp -o libmaths.so");
    run("simrun cc -Werror -L. -Wl,-rpath,$ORIGIN -o main main.c -lmaths");
    assert_eq!(run("simrun exec ./main"), format!("3 4 {version}\n"));
}

#[test]
fn clang_19_works_as_a_build_systems_compiler() {
    works_as_a_build_systems_compiler(19);
}

#[test]
fn clang_22_works_as_a_build_systems_compiler() {
    works_as_a_build_systems_compiler(22);
}

#[test]
fn the_users_own_targets_replace_ours() {
    let sandbox = Sandbox::new();
    let plan = |flags| sandbox.run(&format!("simrun cc -### -c -x c /dev/null {flags}")).stderr;
    let our_image = r#""-triple" "x86_64-pc-linux-gnu" "-aux-triple""#;
    assert!(plan("").contains(our_image));
    let for_gpu = plan("--offload-arch=gfx90a -nogpulib");
    assert!(for_gpu.contains("amdgcn-amd-amdhsa") && !for_gpu.contains(our_image), "{for_gpu}");
}

#[test]
fn line_tables_are_added_unless_the_user_chooses_a_level() {
    let sandbox = Sandbox::new();
    sandbox.write("outer", "@inner").write("inner", "-g0").write("a.c", "");
    for compile in ["cc a.c", "c++ -x c++ a.c"] {
        let level = |flags: &str| {
            let plan = sandbox.run(&format!("simrun {compile} -### -c {flags}")).stderr;
            let (_, rest) = plan.split_once("-debug-info-kind=")?;
            Some(rest.starts_with("line-tables-only"))
        };
        let levels = ["", "-O2 -gsplit-dwarf", "-g", "-g0", "@outer"].map(level);
        assert_eq!(levels, [Some(true), Some(true), Some(false), None, None], "{compile}");
    }
}

#[test]
fn a_build_script_gets_line_tables_unless_it_declines() {
    let sandbox = Sandbox::new();
    let script = "echo 'int main(void) {}' > a.c\n$CC -g0 a.c -o bare\n$CC a.c -o main
        readelf -S main | grep -q debug_line && ! readelf -S bare | grep -q debug_line";
    sandbox.write("t/build.sh", script).run("simrun test t").success();
    assert_eq!(sandbox.run("simrun test t -- -g0").status, Some(1));
}

/// Reads on the host what only the device has changed, which only `--check` finds.
const STALE: &str = "int stale(void) {
  int a[4] = {0}, seen;
#pragma omp target data map(to : a)
  {
#pragma omp target
    a[0] = 1;
    seen = a[0];
  }
  return seen > 1;
}";

fn with_objects_to_link() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("stale.c", STALE);
    sandbox.write("main.c", "int stale(void); int main(void) { return stale(); }");
    sandbox.run("simrun cc -c main.c").success();
    for (name, flag) in [("plain", ""), ("checked", "--check")] {
        for line in [
            format!("simrun cc {flag} -fPIC -c stale.c -o {name}.o"),
            format!("simrun cc {flag} -shared {name}.o -o lib{name}-shared.so"),
            format!("ar rc lib{name}.a {name}.o"),
            format!("ar rcT lib{name}-thin.a {name}.o"),
        ] {
            sandbox.run(&line).success();
        }
    }
    sandbox
}

/// The ways to give the object `NAME.o` to a link.
const LINKED_AS: [&str; 6] =
    ["NAME.o", "libNAME.a", "-L . -lNAME", "libNAME-thin.a", "-Wl,-L.,-lNAME-shared", "@NAME.rsp"];

#[test]
fn check_at_the_link_needs_some_checked_input_and_checked_input_brings_the_checker() {
    let sandbox = with_objects_to_link();
    let link = |flag: &str, input: &str, name: &str| {
        sandbox.write(&format!("{name}.rsp"), format!("{name}.o"));
        let input = input.replace("NAME", name);
        sandbox.run(&format!("simrun cc {flag} main.o {input} -lm -Wl,-rpath,$ORIGIN -o app"))
    };
    for input in LINKED_AS {
        link("--check", input, "plain").assert_fails(2, "add --check to the compiler's flags too");
        for flag in ["--check", ""] {
            link(flag, input, "checked").success();
            sandbox.run("env ./app").assert_fails(66, "stale");
        }
    }
    sandbox.write("main.f90", "interface\ninteger function stale() bind(c)\nend\nend interface\nif (stale() /= 0) stop 1\nend");
    sandbox.run("simrun fc main.f90 checked.o -o mixed");
    sandbox.run("env ./mixed").assert_fails(66, "stale");
    link("", "NAME.o", "plain").success();
    sandbox.run("env ./app").success();
}

#[test]
fn a_file_without_loads_or_stores_counts_as_checked() {
    let sandbox = Sandbox::new();
    sandbox.write("a.c", "int main(void) { return 0; }");
    for flags in ["-O2", "-O2 -flto"] {
        sandbox.run(&format!("simrun cc --check {flags} -c a.c")).success();
        sandbox.run(&format!("simrun cc --check {flags} a.o -o a")).success();
        sandbox.run("env ./a").success();
    }
}

/// A machine whose `PATH` has only the compilers that a test gives it.
struct Machine(Sandbox);

impl Machine {
    fn new() -> Self {
        Self(Sandbox::new())
    }

    /// Installs clang `version` as `name`, with `first` to run before it.
    fn install(&self, name: &str, version: u32, first: &str) -> &Self {
        let path = std::env::var("PATH").unwrap();
        let body =
            format!("PATH='{path}'\necho >> \"$0.calls\"\n{first}\nexec clang-{version} \"$@\"");
        self.0.script(&format!("bin/{name}"), &body);
        self
    }

    fn run(&self, line: &str) -> Ran {
        Ran::of(self.0.command(line).env("PATH", self.0.path("bin")))
    }
}

const NO_WRAPPER: &str = "case $1 in -print-prog-name=*) echo clang-linker-wrapper; exit; esac";
const NO_LIBOMP: &str = "case $1 in -print-file-name=libomp*) echo ${1#*=}; exit; esac";
const NO_HEADER: &str = "case \"$*\" in *'-include omp.h'*) exit 1; esac";

#[test]
fn the_newest_clang_that_works_is_chosen_and_probed_once() {
    let machine = Machine::new();
    let version = || machine.run("simrun cc -dumpversion").success()[..2].to_owned();
    machine.install("clang-22", 22, NO_WRAPPER).install("clang-19", 19, "");
    assert_eq!(version(), "19");
    let calls = || machine.0.read("bin/clang-19.calls").len();
    let calls_before = calls();
    assert_eq!(version(), "19");
    assert_eq!(calls(), calls_before + 1);
    machine.install("clang", 22, "");
    assert_eq!(version(), "22");
}

#[test]
fn a_clang_without_libomp_borrows_anothers() {
    let machine = Machine::new();
    let bare = "mkdir -p \"$0.resources\"; set -- \"$@\" -resource-dir \"$0.resources\"";
    machine.install("clang-22", 22, &format!("{NO_LIBOMP}\n{bare}")).install("clang-19", 19, "");
    let includes = "#include <omp.h>\n#if __clang_major__ != 22\n#error\n#endif\nint main(){}";
    machine.0.write("a.c", includes).write("bin/clang-22.resources/include/.keep", "");
    let own_headers = machine.0.run("clang-22 -print-resource-dir").success();
    let copy = format!("cp {}/include/*std* bin/clang-22.resources/include", own_headers.trim());
    machine.0.run(&format!("sh -c '{copy}'")).success();
    machine.run("simrun cc -MD a.c").success();
    assert!(machine.0.read("a.d").contains("/compiler-"), "{}", machine.0.read("a.d"));
}

#[test]
fn a_missing_part_is_named_with_its_package() {
    Machine::new().run("simrun cc a.c").assert_fails(2, "apt install clang-19 clang-tools-19");
    for (flaw, message) in [
        (
            NO_WRAPPER,
            "clang-linker-wrapper is missing: install it (on Debian: apt install clang-tools-22)",
        ),
        (NO_HEADER, "omp.h is missing: install it (on Debian: apt install libomp-22-dev)"),
        (NO_LIBOMP, "libomp is missing: install it (on Debian: apt install libomp-22-dev)"),
        (
            "echo '#define __clang_major__ 18'; exit",
            "it is clang 18, and Simrun needs clang 19 to 23",
        ),
        ("case \"$*\" in *trial.c*) echo no linker >&2; exit 1; esac", "stderr | no linker"),
    ] {
        Machine::new()
            .install("clang-22", 22, flaw)
            .run("simrun c++ a.cpp")
            .assert_fails(2, message);
    }
    let sandbox = Sandbox::new();
    sandbox.run("env SIMRUN_CC=gcc simrun cc").assert_fails(2, "SIMRUN_CC=gcc: it is not clang");
    sandbox.run("env SIMRUN_CXX=absent simrun c++").assert_fails(2, "there is no such program");
}
