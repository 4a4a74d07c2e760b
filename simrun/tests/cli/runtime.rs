//! What the shared library says and does about the environment, plugins and mistakes.

use crate::sandbox::{Ran, Sandbox, WHERE};

const ON_WHICH_DEVICE: &str = r#"#include <omp.h>
#include <stdio.h>
int main(void) {
  int device[1] = {-1};
#pragma omp target map(tofrom : device[0 : 1])
  device[0] = omp_get_device_num();
  printf("%d of %d\n", device[0], omp_get_num_devices());
}
"#;

fn built(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", source).run("simrun cc -g app.c -o app").success();
    sandbox
}

fn run_main(body: &str) -> Ran {
    let source = format!("#include <omp.h>\n#include <stdio.h>\nint main(void) {{\n{body}\n}}\n");
    built(&source).run("simrun exec ./app")
}

macro_rules! assert_shown {
    ($ran:expr) => {
        let filters = vec![(r"0x[0-9a-f]{6,}", "ADDRESS"), (r"__omp_offloading_\w+_main", "main"), (r"/\S*a b\w+/", "")];
        insta::with_settings!({ filters => filters }, { insta::assert_snapshot!($ran.shown()) });
    };
}

#[test]
fn the_environment_chooses_the_device_or_none() {
    let sandbox = built(ON_WHICH_DEVICE);
    let with = |variables: &str| sandbox.run(&format!("env {variables} simrun exec ./app"));
    assert_eq!(with("OMP_DEFAULT_DEVICE=2").success(), "2 of 4\n");
    assert_eq!(with("OMP_DEFAULT_DEVICE=4 OMP_TARGET_OFFLOAD=mandatory").success(), "4 of 4\n");
    assert_eq!(with("OMP_TARGET_OFFLOAD=disabled").success(), "0 of 0\n");
    with("OMP_DEFAULT_DEVICE=9").assert_fails(0, "warning: there is no device 9");
    with("OMP_DEFAULT_DEVICE=9 OMP_TARGET_OFFLOAD=mandatory")
        .assert_fails(1, "error: there is no device 9");
    with("LIBOMPTARGET_INFO=all")
        .assert_fails(0, "ignoring LIBOMPTARGET_INFO=\"all\": expected a number");
}

#[test]
fn llvms_variables_that_do_nothing_here_are_named_once() {
    let variables =
        "LIBOMPTARGET_PROFILE=p.json LIBOMPTARGET_JIT_OPT_LEVEL=2 LIBOMPTARGET_HEAP_SIZE=9";
    let ran = built(ON_WHICH_DEVICE).run(&format!("env {variables} simrun exec ./app"));
    let expected = "simrun: warning: this runtime ignores LIBOMPTARGET_JIT_OPT_LEVEL, \
                    LIBOMPTARGET_PROFILE; for a trace, use `simrun exec --trace FILE`\n";
    assert_eq!((ran.status, &*ran.stderr), (Some(0), expected));
}

#[test]
fn the_runtime_outlasts_deinit_and_translates_only_what_is_mapped() {
    run_main(
        "void __tgt_rtl_init(void), __tgt_rtl_deinit(void), *__tgt_get_mapped_ptr(long, void *);
        int mapped, other;
        __tgt_rtl_init();
        #pragma omp target enter data map(alloc : mapped)
        __tgt_rtl_deinit();
        void *address = __tgt_get_mapped_ptr(0, &mapped);
        return address == &mapped || address != omp_get_mapped_ptr(&mapped, 0) ||
               __tgt_get_mapped_ptr(0, &other) != &other;",
    )
    .success();
}

#[test]
fn info_shows_what_its_bits_ask_for() {
    assert_shown!(built(ON_WHICH_DEVICE).run("env LIBOMPTARGET_INFO=41 simrun exec ./app"));
}

#[test]
fn debug_shows_everything() {
    assert_shown!(
        built(ON_WHICH_DEVICE).run("env LIBOMPTARGET_DEBUG=1 simrun exec --devices 1 ./app")
    );
}

#[test]
fn nothing_starts_before_main_or_by_counting_unless_eager() {
    let source = "#include <omp.h>\n#include <stdio.h>\nint x;\n#pragma omp declare target(x)\n\
        int main(void) { fputs(\"main\\n\", stderr); return omp_get_num_devices() != 2; }";
    let sandbox = built(source);
    let run = |lazy| {
        sandbox.run(&format!("env LIBOMPTARGET_INFO=16 LIBOMPTARGET_LAZY_DEVICE_INIT={lazy} simrun exec --devices 2 ./app"))
    };
    assert_eq!(run(1).stderr, "main\n");
    let eager = run(0).stderr;
    assert!(
        eager.matches("started sim device").count() == 2 && eager.ends_with("main\n"),
        "{eager}"
    );
}

#[test]
fn absent_data_under_present_is_named_after_earlier_output() {
    assert_shown!(run_main(
        "int a[10];\nputs(\"before\");\n#pragma omp target update to(present : a[2 : 3])"
    ));
}

#[test]
fn a_partial_overlap_names_both_mappings() {
    assert_shown!(run_main(
        "int a[20];\n#pragma omp target enter data map(to : a[0 : 10])\n#pragma omp target map(a[0 : 20])\na[0] = 1;"
    ));
}

#[test]
fn impossible_sections_are_refused() {
    let map =
        |setup| run_main(&format!("{setup}\n#pragma omp target enter data map(to : p[0 : n])"));
    map("int *p = 0, n = 2;")
        .assert_fails(1, "cannot map 8 bytes of `p[0:n]` through a null pointer");
    map("int n = -2, *p = &n;").assert_fails(1, "`p[0:n]` has an impossible size: -8 bytes");
}

#[test]
fn a_fill_that_fails_stops_the_program() {
    for fill in [
        "omp_target_memset(p, 0, 9, 0);",
        "omp_target_memset_async(p, 0, 9, 0, 0, 0);\n#pragma omp taskwait",
    ] {
        run_main(&format!("void *p = omp_target_alloc(8, 0);\n{fill}"))
            .assert_fails(66, "fill of 9 bytes reaches memory past the end");
    }
}

#[test]
fn unknown_interface_versions_are_refused_by_name() {
    let launch = |version| {
        run_main(&format!(
            "int __tgt_target_kernel(void *, long, int, int, void *, void *), arguments[32] = {{{version}}};
            __tgt_target_kernel(0, -1, 0, 0, 0, arguments);"
        ))
    };
    launch(2).assert_fails(1, "kernel arguments version 2 (clang 18 or older)");
    launch(6).assert_fails(1, "kernel arguments version 6 (clang 24 or newer)");
    run_main(
        "void __tgt_register_lib(void *); static long entry[7] = {0, 0x10002};
        static void *descriptor[4] = {0, 0, entry, entry + 7}; __tgt_register_lib(descriptor);",
    )
    .assert_fails(1, "its offload entries have version 2");
}

#[test]
fn conflicting_requirements_name_both_files() {
    let sandbox = Sandbox::new();
    let library =
        "#pragma omp requires unified_shared_memory\nvoid f(void) {\n#pragma omp target\n{}\n}";
    sandbox
        .write("unified.c", library)
        .run("simrun cc -shared -fPIC unified.c -o libunified.so")
        .success();
    sandbox.write("app.c", ON_WHICH_DEVICE).run("simrun cc app.c -o app").success();
    assert_shown!(sandbox.run("simrun exec env LD_PRELOAD=./libunified.so ./app"));
}

#[test]
fn an_unresolved_device_symbol_names_itself_and_its_image() {
    let sandbox = Sandbox::new();
    let source =
        "#pragma omp begin declare target\nint missing(void);\n#pragma omp end declare target
        int main(void) {\n#pragma omp target\nmissing();\n}";
    sandbox.write("host.c", "int missing(void) { return 0; }").run("cc -c host.c").success();
    sandbox
        .write("app.c", source)
        .run("simrun cc app.c host.o -Xoffload-linker -z -Xoffload-linker undefs -o app")
        .success();
    let ran = sandbox.run("simrun exec ./app");
    ran.assert_fails(1, "`missing`");
    ran.assert_fails(1, "/app failed");
}

#[test]
fn a_missing_or_old_plugin_stops_no_other() {
    let sandbox = built(WHERE);
    let old = "unsigned table[2] = {0, 8}; void *simrun_plugin_table(void) { return table; }";
    sandbox.write("old.c", old).run("cc -shared -fPIC old.c -o old.so").success();
    let ran = sandbox.run("simrun exec env SIMRUN_PLUGINS=./old.so,absent,sim ./app");
    assert!(ran.stdout.starts_with("device of 4\n"));
    ran.assert_fails(0, "cannot use the plugin ./old.so: it was built for plugin interface 0");
    ran.assert_fails(0, "cannot use the plugin absent: ");
}

#[test]
fn devices_have_identifiers_and_say_what_they_can_reach() {
    let sandbox = Sandbox::new();
    let source = r#"#include <omp.h>
        void *llvm_omp_target_alloc_shared(size_t, int), llvm_omp_target_free_shared(void *, int);
        int main(void) {
          int local, *shared = llvm_omp_target_alloc_shared(8, 1), wrong = 0;
          for (int d = 0; d <= omp_get_num_devices(); d++) wrong |= omp_get_device_from_uid(omp_get_uid_from_device(d)) != d;
          wrong |= omp_get_device_from_uid("none") != omp_invalid_device || omp_get_uid_from_device(9);
          wrong |= omp_target_is_accessible(&local, 4, 1) || !omp_target_is_accessible(&local, 4, 4);
          wrong |= !omp_target_is_accessible(shared + 1, 4, 1) || omp_target_is_accessible(shared + 1, 5, 1);
          llvm_omp_target_free_shared(shared, 0);
          return wrong;
        }"#;
    sandbox.write("app.c", source).run("env SIMRUN_CC=clang-22 simrun cc app.c -o app").success();
    sandbox.run("simrun exec ./app").success();
}

#[test]
fn every_export_has_the_version_that_programs_ask_for() {
    let sandbox = Sandbox::new();
    let exports = sandbox
        .run(&format!("nm -D --defined-only '{}/libomptarget.so'", sandbox.runtime()))
        .success();
    // These two stand in front of the C library's, which they could not do with a version of ours.
    let is_libcs = |line: &str| line.ends_with(" _exit") || line.ends_with(" _Exit");
    let is_for_programs =
        |line: &&str| line.contains(" T ") && !is_libcs(line) && !line.contains(" simrun_");
    let functions: Vec<_> = exports.lines().filter(is_for_programs).collect();
    assert!(
        functions.len() > 40 && functions.iter().all(|line| line.ends_with("@@VERS1.0")),
        "{exports}"
    );
}
