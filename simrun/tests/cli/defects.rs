//! Each program in `tests/defects` gives its finding at its marked line, and its twin gives none.

use std::fs;
use std::path::{Path, PathBuf};

use simrun_events::findings::Report;

use crate::mpi::MPICH;
use crate::sandbox::{Ran, Sandbox};

pub const DEFECTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/defects");

/// A source file, or a folder with `main.c` and the `library.c` that it links to.
///
/// The comment at its head names its `finding`, and what it `needs` of `check`, `gpu` and a level of
/// optimisation. It may name the only `compiler` that shows it, its `variable`, and a part of the `help`,
/// which its twin follows. `n` is the length that belongs in that advice. A program with a number of `ranks` is built for MPICH and started by it.
struct Defect {
    main: PathBuf,
    library: Option<PathBuf>,
    source: String,
    needs_check: bool,
    /// Whether only the virtual GPU shows it.
    needs_gpu: bool,
}

pub fn field<'a>(source: &'a str, name: &str) -> Option<&'a str> {
    let mut comments = source.lines().map(|line| line.trim_start_matches(['/', '!', ' ']));
    comments.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

impl Defect {
    fn all() -> Vec<Self> {
        let read = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let library = path.is_dir().then(|| path.join("library.c"));
            let main = if path.is_dir() { path.join("main.c") } else { path };
            let source = fs::read_to_string(&main).unwrap();
            let [needs_check, needs_gpu] =
                ["check", "gpu"].map(|it| field(&source, "needs").unwrap().contains(it));
            Self { main, library, source, needs_check, needs_gpu }
        };
        let all: Vec<_> = fs::read_dir(DEFECTS).unwrap().map(read).collect();
        assert!(all.len() > 16);
        all
    }

    fn run(&self, sandbox: &Sandbox, setup: &Setup, flags: &str) -> (Ran, Report) {
        let Setup { compiler, flags: common, isolation } = setup;
        let is_openacc = self.source.contains("acc parallel");
        let model = if is_openacc { "-fopenacc" } else { "-fopenmp" };
        // GCC's C and C++ are built as their users build them, and get their checks from `exec`.
        let stock = |name| {
            let optimisation = common.rsplit(' ').next().unwrap();
            (format!("{name} {model} -no-pie {optimisation}"), "--check")
        };
        let ours = |command: String| (format!("env {command} {common}"), "");
        let (command, check) = match (self.main.extension().unwrap().to_str().unwrap(), *compiler) {
            ("F90", "gcc") => ours(format!("SIMRUN_FC=gfortran simrun fc {model}")),
            ("F90", _) => ours("SIMRUN_FC=flang-22 simrun fc".into()),
            ("cpp", "gcc") => stock("g++"),
            (_, "gcc") => stock("gcc"),
            ("cpp", clang) => ours(format!("SIMRUN_CC={clang} simrun c++")),
            (_, clang) => ours(format!("SIMRUN_CC={clang} simrun cc")),
        };
        let build = |source: &Path, rest: &str| {
            let line = format!("{command} {flags} -g -w");
            let ran = Ran::of(sandbox.command(&line).arg(source).args(rest.split(' ')));
            assert_eq!(ran.status, Some(0), "{line} {}: {}", source.display(), ran.shown());
        };
        let ranks = field(&self.source, "ranks");
        if ranks.is_some() {
            build(&self.main, &format!("-o main {}", MPICH.flags()));
        } else if let Some(library) = &self.library {
            build(library, "-fPIC -shared -o libpart.so");
            build(&self.main, "-o main -L. -lpart -Wl,-rpath,$ORIGIN");
        } else {
            build(&self.main, "-o main");
        }
        let exec = format!("simrun exec {check} --isolation {isolation} --report report.json");
        let launcher = ranks.map(|ranks| MPICH.launcher(ranks)).unwrap_or_default();
        let ran = sandbox.run(&format!("timeout 120 {exec} {launcher} ./main"));
        (ran, Report::read(&sandbox.path("report.json")).unwrap())
    }

    /// What is wrong with its outcome. A damaged guard names the line marked `GUARD`.
    fn complaint(&self, sandbox: &Sandbox, setup: &Setup) -> Option<String> {
        let marks = [
            (" FAULT", true),
            (" GUARD", !setup.is_checked() && !setup.is_for_gpu()),
            (" FOLDED", !setup.flags.contains("-O0")),
        ];
        let marks: Vec<_> =
            marks.into_iter().filter_map(|(mark, counts)| counts.then_some(mark)).collect();
        let (ran, report) = self.run(sandbox, setup, "");
        let is_right = |finding: &simrun_events::findings::Finding| {
            let source = fs::read_to_string(finding.file.as_ref()?).ok()?;
            let line = source.lines().nth(finding.line? as usize - 1)?;
            let expected = |name| field(&self.source, name);
            let variable = finding.variable.as_ref().and_then(|it| it.name.as_deref());
            Some(
                finding.kind.to_string() == expected("finding")?
                    && marks.iter().any(|it| line.contains(it))
                    && expected("variable").is_none_or(|it| variable == Some(it))
                    && finding
                        .help
                        .as_deref()
                        .unwrap_or("")
                        .contains(expected("help").unwrap_or("")),
            )
        };
        let is_found = matches!(&report.findings[..], [only] if is_right(only) == Some(true));
        if !is_found || ran.status != Some(66) {
            return Some(format!("{}: {}", self.main.display(), ran.shown()));
        }
        let (ran, report) = self.run(sandbox, setup, "-DFIXED");
        (ran.status != Some(0) || !ran.is_quiet() || !report.findings.is_empty())
            .then(|| format!("{} with -DFIXED: {}", self.main.display(), ran.shown()))
    }
}

struct Setup {
    /// `gcc` or a clang. Fortran is built by the compiler of the same project.
    compiler: &'static str,
    flags: &'static str,
    isolation: &'static str,
}

impl Setup {
    fn is_checked(&self) -> bool {
        self.flags.contains("--check")
    }

    fn is_for_gpu(&self) -> bool {
        self.flags.contains("--gpu")
    }

    fn finds(&self, is_chosen: impl Fn(&Defect) -> bool) {
        let (sandbox, all) = (Sandbox::new(), Defect::all());
        let can_show = |it: &Defect| {
            let compiler = field(&it.source, "compiler").unwrap_or("");
            let mut needs = field(&it.source, "needs").unwrap().split(' ');
            (self.is_for_gpu() || !it.needs_gpu)
                && needs.all(|need| !need.starts_with("-O") || self.flags.contains(need))
                && self.compiler.starts_with(compiler)
        };
        let chosen: Vec<_> = all.iter().filter(|it| is_chosen(it) && can_show(it)).collect();
        assert!(!chosen.is_empty());
        let complaints: Vec<_> =
            chosen.iter().filter_map(|it| it.complaint(&sandbox, self)).collect();
        assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    }
}

/// Each program in `tests/no_defects` does what looks like a mistake, and is none.
fn passes_correct_programs(clang: u32, flags: &str, isolation: &str) {
    let (sandbox, simrun) = (Sandbox::new(), format!("env SIMRUN_CC=clang-{clang} simrun"));
    let mut without_mpi = Vec::new();
    for entry in fs::read_dir(format!("{DEFECTS}/../no_defects")).unwrap() {
        let path = entry.unwrap().path();
        let source = fs::read_to_string(&path).unwrap_or_default();
        let Some(ranks) = field(&source, "ranks") else {
            without_mpi.push(path);
            continue;
        };
        let build = format!("{simrun} cc --check -g {flags} -o main {}", MPICH.flags());
        Ran::of(sandbox.command(&build).arg(&path)).success();
        let exec = format!("timeout 120 simrun exec --isolation {isolation}");
        sandbox.run(&format!("{exec} {} ./main", MPICH.launcher(ranks))).success();
    }
    let mut test = sandbox.command(&format!("{simrun} test --isolation {isolation}"));
    Ran::of(test.args(without_mpi).args(["--", "--check", "-g"]).args(flags.split(' '))).success();
}

#[test]
fn correct_programs_have_no_findings() {
    passes_correct_programs(19, "-O0", "none");
    passes_correct_programs(22, "-O2", "process");
}

#[test]
fn correct_programs_have_no_findings_on_the_gpu() {
    passes_correct_programs(19, "--gpu -O0", "process");
    passes_correct_programs(22, "--gpu -O2", "process");
}

#[test]
fn a_checked_build_by_clang_19() {
    Setup { compiler: "clang-19", flags: "--check -O0", isolation: "process" }.finds(|_| true);
}

#[test]
fn a_checked_and_optimised_build_by_clang_22_without_isolation() {
    Setup { compiler: "clang-22", flags: "--check -O2", isolation: "none" }
        .finds(|it| it.needs_check);
}

#[test]
fn a_plain_build_by_clang_19() {
    Setup { compiler: "clang-19", flags: "-O0", isolation: "process" }.finds(|it| !it.needs_check);
}

#[test]
fn an_optimised_build_by_clang_22() {
    Setup { compiler: "clang-22", flags: "-O2", isolation: "process" }.finds(|it| !it.needs_check);
}

/// A GPU does not trap on a division by zero, has no `strlen`, and links no code across libraries.
fn shows_on_gpu(defect: &Defect) -> bool {
    let others = ["division_by_zero.c", "host_string_in_library_call.c"];
    defect.library.is_none() && !others.iter().any(|it| defect.main.ends_with(it))
}

#[test]
fn a_build_for_the_gpu_by_clang_19() {
    Setup { compiler: "clang-19", flags: "--gpu -O0", isolation: "process" }
        .finds(|it| shows_on_gpu(it) && !it.needs_check);
}

#[test]
fn an_optimised_build_for_the_gpu_by_clang_22() {
    Setup { compiler: "clang-22", flags: "--gpu -O2", isolation: "process" }
        .finds(|it| shows_on_gpu(it) && !it.needs_check);
}

#[test]
fn a_checked_build_for_the_gpu_by_clang_19() {
    let setup = Setup { compiler: "clang-19", flags: "--gpu --check -O0", isolation: "process" };
    setup.finds(shows_on_gpu);
}

#[test]
fn a_checked_and_optimised_build_for_the_gpu_by_clang_22() {
    let setup = Setup { compiler: "clang-22", flags: "--gpu --check -O2", isolation: "process" };
    setup.finds(|it| shows_on_gpu(it) && it.needs_check);
}

#[test]
fn a_checked_run_of_a_build_by_gcc() {
    let setup = Setup { compiler: "gcc", flags: "--gpu --check -O0", isolation: "process" };
    setup.finds(|it| it.needs_gpu);
}

/// Only optimised code runs a `simd` loop on several lanes.
#[test]
fn a_checked_run_of_an_optimised_build_by_gcc() {
    let setup = Setup { compiler: "gcc", flags: "--gpu --check -O2", isolation: "process" };
    setup.finds(|it| it.needs_gpu && it.source.contains("simd"));
}

const OFFLOADS: &str = "int offload(void) {
  int a = 0;
#pragma omp target map(a)
  a = 1;
  return a - 1;
}
";

#[test]
fn a_checked_program_stops_if_the_checker_is_not_libomps_tool() {
    let source = format!(
        "{OFFLOADS}int main(void) {{ return offload(); }}
        #ifdef OWN_TOOL
        void *ompt_start_tool(unsigned version, const char *runtime) {{ return 0; }}
        #endif"
    );
    let (sandbox, cause) = (Sandbox::with_app(&source, "--check"), "the checker cannot find races");
    sandbox.run("env OMP_TOOL=disabled ./app").assert_fails(2, cause);
    let ran = sandbox.run("env OMP_TOOL_LIBRARIES=./tool.so ./app");
    assert!(ran.status == Some(0) && ran.stderr.contains("are not loaded"), "{}", ran.shown());
    Sandbox::with_app(&source, "--check -DOWN_TOOL")
        .run("simrun exec ./app")
        .assert_fails(2, cause);
}

#[test]
fn a_checked_library_in_a_plain_program_is_checked_and_says_once_what_is_left_out() {
    let source = r#"#include <dlfcn.h>
        int main(void) {
          int (*offload)(void) = dlsym(dlopen("./libpart.so", RTLD_NOW), "offload");
          return offload(), offload(), 0;
        }"#;
    let sandbox = Sandbox::with_app(source, "");
    sandbox.write("part.c", OFFLOADS.replace("map(a)", "map(from : a)").replace("a = 1", "a += 1"));
    sandbox.run("simrun cc --check -fPIC -shared part.c -o libpart.so").success();
    let ran = sandbox.run("./app");
    let warnings = ran.stderr.matches("warning: the checker does not find races").count();
    assert_eq!((ran.status, warnings), (Some(66), 1), "{}", ran.shown());
}

/// Neither the checker's wait for the first kernel nor its wait before the unmapping may last for ever.
#[test]
fn kernels_that_wait_for_each_other_finish_with_a_warning() {
    let source = "int arrived, other;
        static void meet(int *count) {
          __atomic_fetch_add(count, 1, __ATOMIC_SEQ_CST);
          while (__atomic_load_n(count, __ATOMIC_SEQ_CST) < 2) {}
        }
        int main(void) {
        #pragma omp target enter data map(to : arrived, other)
        #pragma omp target nowait map(arrived)
          meet(&arrived);
        #pragma omp target exit data map(release : other)
        #pragma omp target map(arrived)
          meet(&arrived);
        #pragma omp taskwait
        }";
    let ran = Sandbox::with_app(source, "--check").run("timeout 120 ./app");
    assert!(ran.status == Some(0) && ran.stderr.contains("both run at once"), "{}", ran.shown());
}

/// The checker waits to hear of a lock's release before it lets the next holder go on.
#[test]
fn a_lock_whose_release_is_never_reported_does_not_stop_the_program() {
    let source = "#include <omp.h>
        int main(void) {
          omp_lock_t lock;
        #pragma omp parallel num_threads(1)
          for (int round = 0; round < 2; round++) omp_init_lock(&lock), omp_set_lock(&lock);
        }";
    Sandbox::with_app(source, "--check").run("timeout 120 ./app").success();
}

/// The inline checks lie in a second segment of code. Without them a run would be right, but slow.
#[test]
fn a_checked_image_gets_inline_checks_whichever_linker_and_vectors_it_has() {
    let source = r#"#include <stdlib.h>
        int main(int argc, char **argv) {
          double a[64] = {0};
        #pragma omp target parallel for simd map(a)
          for (int i = 0; i < 64; i++) a[i] = a[i] > argc ? 1 : a[i] + 2;
          return system("grep -c 'r-xp.*simrun-image' /proc/$PPID/maps");
        }"#;
    for flags in ["-O0", "-O2 -march=native", "-O2 -fuse-ld=lld -fcf-protection"] {
        let sandbox = Sandbox::with_app(source, &format!("--check {flags}"));
        assert_eq!(sandbox.run("simrun exec --isolation none ./app").success(), "2\n", "{flags}");
    }
}
