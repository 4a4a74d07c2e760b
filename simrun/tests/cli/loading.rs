//! However a program asks for libomptarget, it gets ours, and never LLVM's.

use crate::sandbox::{Sandbox, WHERE};

const LLVM_CC: &str = "clang-19 -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu";

fn llvm_folder(sandbox: &Sandbox) -> String {
    sandbox.run("llvm-config-19 --libdir").success().trim_end().to_owned()
}

#[test]
fn no_search_path_leads_to_llvms_runtime() {
    let sandbox = Sandbox::new();
    let llvm = llvm_folder(&sandbox);
    sandbox.write("where.c", WHERE).run(&format!("{LLVM_CC} -c where.c")).success();
    for (name, tags) in [("runpath", "enable"), ("rpath", "disable")] {
        let link = format!("{LLVM_CC} where.o -o {name} -Wl,-rpath,{llvm},--{tags}-new-dtags");
        sandbox.run(&link).success();
        assert!(sandbox.run(&format!("./{name}")).stdout.contains(&llvm), "{name} alone");
    }
    sandbox.script("launcher", &format!("LD_LIBRARY_PATH={llvm} ./runpath"));
    sandbox.script("preloader", &format!("LD_PRELOAD={llvm}/libomptarget.so.19.1 ./runpath"));
    for program in ["./runpath", "./rpath", "sh -c ./rpath", "./launcher", "./preloader"] {
        let output = sandbox.run(&format!("simrun exec -- {program}")).success();
        assert_eq!(output, sandbox.on_our_runtime(4), "{program}");
    }
}

#[test]
fn opened_libraries_of_two_releases_share_our_runtime() {
    let sandbox = Sandbox::new();
    let llvm = llvm_folder(&sandbox);
    let opener = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int count, char **paths) {
          int (*last)(void) = 0;
          while (*++paths) {
            void *library = dlopen(*paths, RTLD_NOW);
            if (library) last = dlsym(library, "main"); else puts("refused");
          }
          return last();
        }"#;
    sandbox.write("opener.c", opener).run("cc opener.c -o opener").success();
    let shared = format!("-shared -fPIC -Wl,-rpath,{llvm},--disable-new-dtags");
    sandbox.write("where.c", WHERE).run(&format!("{LLVM_CC} {shared} where.c -o 19.so")).success();
    build_user_of(&sandbox, "libomptarget.so.22.1", "-shared -fPIC -o 22.so");
    build_user_of(&sandbox, "libomptarget.so.23.1", "-shared -fPIC -o 23.so");
    build_user_of(
        &sandbox,
        "libomptarget.so.22.1",
        "-shared -fPIC -Domp_get_num_devices=absent -o bad.so",
    );

    let ours = sandbox.on_our_runtime(4);
    let by_path = format!("{llvm}/libomptarget.so.19.1 ./19.so");
    for libraries in ["./19.so", "./23.so ./19.so", "./19.so ./22.so ./19.so", &by_path] {
        assert_eq!(sandbox.run(&format!("simrun exec ./opener {libraries}")).success(), ours);
    }
    let after_failure = sandbox.run("simrun exec ./opener ./bad.so ./19.so").success();
    assert_eq!(after_failure, format!("refused\n{ours}"));
}

#[test]
fn a_program_is_judged_by_its_interface_and_not_by_its_librarys_name() {
    let sandbox = Sandbox::with_app(WHERE, "");
    // The names are equally long, and the device image names the library too.
    let renamed =
        "LC_ALL=C sed s/libomptarget.so.[12][0-9].1/libomptarget.so.0git/g app >git; chmod +x git";
    sandbox.shell(renamed).success();
    assert_eq!(sandbox.run("simrun exec ./git").success(), sandbox.on_our_runtime(4));
    for soname in ["libomptarget.so.19.0git", "libomptarget.so.24.1"] {
        build_user_of(&sandbox, soname, "-o program");
        sandbox.run("simrun exec sh -c ./program").success();
    }

    let launch = "int __tgt_target_kernel(void *, long, int, int, void *, int *);
        int main(void) { return __tgt_target_kernel(0, 0, 0, 0, 0, (int[30]){6}); }";
    let ran = Sandbox::with_app(launch, "").run("simrun exec ./app");
    ran.assert_fails(
        1,
        "kernel arguments version 6 (clang 24 or newer), and Simrun knows versions 3 and 5",
    );
}

/// Links to a stand-in for a release of LLVM's runtime, which lies on the result's `DT_RPATH`.
fn build_user_of(sandbox: &Sandbox, soname: &str, flags: &str) {
    let user = "int omp_get_num_devices(); void __tgt_register_lib();
        void *keep = __tgt_register_lib; int main() { return omp_get_num_devices(); }";
    sandbox
        .write("runtime.c", "int omp_get_num_devices() { return 0; } void __tgt_register_lib() {}")
        .write("versions", "VERS1.0 { global: *; };")
        .write("user.c", user);
    let library = format!("-Wl,-soname,{soname},--version-script=versions -o {soname}");
    sandbox.run(&format!("cc -shared -fPIC runtime.c {library}")).success();
    let rpath = "-Wl,-rpath,$ORIGIN,--disable-new-dtags";
    sandbox.run(&format!("cc user.c ./{soname} {rpath} {flags}")).success();
}
