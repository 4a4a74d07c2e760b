//! The cache: unpacking the runtime folder, keeping builds, and pruning.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::sandbox::{Ran, Sandbox, WHERE, eventually};

/// A command that prints the runtime folder, with the cache settings given.
fn command(sandbox: &Sandbox, settings: &[(&str, &str)]) -> Command {
    let mut command = sandbox.command("simrun exec printenv LD_LIBRARY_PATH");
    command.env_remove("XDG_CACHE_HOME");
    command.envs(settings.iter().map(|(name, folder)| (name, sandbox.path(folder))));
    command
}

fn unpack(sandbox: &Sandbox, settings: &[(&str, &str)]) -> PathBuf {
    Ran::of(&mut command(sandbox, settings)).success().trim_end().into()
}

/// The path of each file below a folder, with what reading it gives.
fn contents(folder: &Path) -> std::collections::BTreeMap<std::ffi::OsString, Vec<u8>> {
    let paths = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    let read =
        |path: PathBuf| (path.strip_prefix(folder).unwrap().into(), fs::read(&path).unwrap());
    paths.filter(|path| !path.is_dir()).map(read).collect()
}

fn real_folders(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    let mut folders: Vec<_> = entries.filter(|path| !path.is_symlink()).collect();
    folders.sort();
    folders
}

#[test]
fn racing_first_runs_leave_one_whole_private_folder() {
    let sandbox = Sandbox::new();
    let start = |_| command(&sandbox, &[("HOME", "")]).stdout(Stdio::null()).spawn().unwrap();
    for mut child in (0..6).map(start).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    let [folder] = &real_folders(&sandbox.path(".cache/simrun"))[..] else {
        panic!("expected one folder")
    };
    assert!(contents(folder) == contents(Path::new(&sandbox.runtime())));
    assert_eq!(sandbox.mode(".cache/simrun"), 0o700);
}

#[test]
fn damage_is_repaired_and_the_rest_left_alone() {
    let sandbox = Sandbox::new();
    let folder = unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]);
    let whole = contents(&folder);
    let inode = || folder.join("libsimrun_plugin_hsa.so").metadata().unwrap().ino();
    let inode_before = inode();
    sandbox.script(
        "damage",
        "cd cache/simrun/runtime-*; chmod u+w libomptarget.so libsimrun_plugin_cuda.so
        printf oops | dd of=libomptarget.so conv=notrunc status=none
        : > libsimrun_plugin_cuda.so; rm libsimrun_plugin_sim.so libomptarget.so.19.1
        ln -sf /absent libomptarget.so.22.1; chmod -x simrun-device",
    );
    sandbox.run("sh -e damage").success();

    assert_eq!(unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]), folder);
    assert!(contents(&folder) == whole);
    assert_eq!(folder.join("simrun-device").metadata().unwrap().mode() & 0o100, 0o100);
    assert_eq!(inode(), inode_before);
}

#[test]
fn an_unfit_cache_folder_gives_way_to_a_private_temporary_one() {
    let sandbox = Sandbox::new();
    sandbox.write("blocked/.cache", "a file").write("open/simrun/file", "");
    sandbox.run("chmod 777 open/simrun").success();
    let private = format!("tmp/simrun-{}", rustix::process::geteuid().as_raw());
    for settings in [
        &[][..],
        &[("HOME", "absent")],
        &[("HOME", "blocked")],
        &[("XDG_CACHE_HOME", "open")],
        &[("XDG_CACHE_HOME", "a:b")],
    ] {
        assert!(unpack(&sandbox, settings).starts_with(sandbox.path(&private)), "{settings:?}");
    }
    assert_eq!(sandbox.mode(&private), 0o700);
}

#[test]
fn folders_of_unused_builds_become_links_to_the_newest() {
    let sandbox = Sandbox::new();
    let root = sandbox.path("cache/simrun");
    let age = |name: &str, age: &str| {
        sandbox.run(&format!("install -D /bin/cat cache/simrun/{name}/cat")).success();
        sandbox.run(&format!("touch -d '{age} ago' cache/simrun/{name}")).success();
    };
    let real = |name: &str| real_folders(&root).contains(&root.join(name));
    for days in 1..=6 {
        age(&format!("runtime-{days}"), &format!("{days} days"));
    }
    age("compiler-1", "9 days");
    let mut running = Command::new(root.join("runtime-6/cat"));
    let mut running = running.stdin(Stdio::piped()).spawn().unwrap();
    let maps = format!("/proc/{}/maps", running.id());
    eventually(|| fs::read_to_string(&maps).unwrap().contains("runtime-6/cat"));

    let newest = unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]);
    let stayed: Vec<_> = (1..=6).filter(|days| real(&format!("runtime-{days}"))).collect();
    assert_eq!(stayed, [1, 2, 3, 6]);
    assert_eq!(real_folders(&root).len(), stayed.len() + ["compiler-1", "newest"].len());
    assert_eq!(root.join("runtime-4").canonicalize().unwrap(), newest.canonicalize().unwrap());
    running.wait().unwrap();

    // Our own build comes back after being pruned, and spares whatever was used within the hour.
    (1..=5).for_each(|recent| age(&format!("runtime-recent-{recent}"), "50 minutes"));
    fs::remove_dir_all(&newest).unwrap();
    std::os::unix::fs::symlink("runtime-recent-1", &newest).unwrap();
    assert_eq!(unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]), newest);
    assert!(!newest.is_symlink() && contents(&root.join("runtime-recent-1")).len() == 1);
    assert!((1..=5).all(|recent| real(&format!("runtime-recent-{recent}"))));
    assert!(!real("runtime-1") && !real("runtime-6") && real("compiler-1"));
}

#[test]
fn each_run_counts_as_a_use() {
    let sandbox = Sandbox::new();
    let folder = unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]);
    fs::File::open(&folder).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    unpack(&sandbox, &[("XDG_CACHE_HOME", "cache")]);
    assert!(folder.metadata().unwrap().mtime() > 0);
}

#[test]
fn no_runpath_leads_below_a_folder_that_others_can_write_to() {
    for setting in ["TMPDIR=$PWD/open", "HOME=$PWD/open", "XDG_CACHE_HOME=$PWD/link"] {
        let sandbox = Sandbox::new();
        sandbox.write("a.c", WHERE).write("s.toml", "program.source = 'a.c'");
        sandbox.run("mkdir -m 1777 open").success();
        sandbox.run("ln -s open link").success();
        let run = |line: &str| {
            let setting = setting.replace("$PWD", "\"$PWD\"");
            sandbox.run(&format!("env -u XDG_CACHE_HOME sh -c '{setting} {line}'"))
        };
        run("simrun cc -c a.c").success();
        run("simrun cc a.o -o a").assert_fails(0, "start only under `simrun exec`");
        run("simrun cc a.o -o a").success();

        let content = fs::read(sandbox.path("a")).unwrap();
        for folder in ["/open/", "/link/"] {
            assert!(memchr::memmem::find(&content, folder.as_bytes()).is_none(), "{setting}");
        }
        run("./a").assert_fails(127, "libstart-this-program-with-simrun-exec.so");
        for line in ["simrun exec ./a", "simrun exec --isolation none ./a"] {
            assert!(run(line).success().starts_with("device of 4"), "{setting}");
        }
        run("simrun test a.c -- --check").success();
        run("simrun s.toml").success();
    }
}

/// Runs a scenario whose program prints `WORD`. Returns that, and whether a kept build ran.
fn run_scenario(sandbox: &Sandbox) -> (String, bool) {
    let mut command = sandbox.command("simrun s.toml");
    let report = Ran::of(command.env("XDG_CACHE_HOME", sandbox.path("cache"))).success();
    (report.split('~').nth(1).unwrap().to_owned(), report.contains("/builds/"))
}

fn with_scenario(preamble: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let main = "int main(int count, char **args) { printf(\"~%s~ %s\", word(), args[0]); }";
    sandbox.write("a.c", format!("#include <stdio.h>\n{preamble}\n{main}"));
    sandbox.write("s.toml", "program.source = 'a.c'\nprogram.flags = ['-Ifirst', '-Isecond']");
    sandbox
}

#[test]
fn a_kept_build_gives_way_to_a_header_that_was_not_there() {
    let sandbox = with_scenario(
        "#include <word.h>
        #if __has_include(\"marker.h\")
        #define WORD \"marked\"
        #endif
        // Only the host's side is compiled as a position-independent executable.
        #if !defined __PIE__ && __has_include(\"device.h\")
        #define WORD \"device\"
        #endif
        char *word(void) {
          static char text[8];
        #pragma omp target map(from : text)
          __builtin_memcpy(text, WORD, sizeof WORD);
          return text;
        }",
    );
    for (header, content, word) in [
        ("second/word.h", "#define WORD \"second\"", "second"),
        ("first/word.h", "#define WORD \"first\"", "first"),
        ("marker.h", "", "marked"),
        ("device.h", "", "device"),
    ] {
        sandbox.write(header, content);
        let runs = [run_scenario(&sandbox), run_scenario(&sandbox)];
        assert_eq!(runs, [(word.into(), false), (word.into(), true)]);
    }
}

#[test]
fn old_builds_and_compiler_records_go_unless_they_are_in_use() {
    let sandbox = with_scenario("char *word(void) { return \"\"; }");
    sandbox.script(
        "fill",
        "mkdir -m 700 -p cache/simrun; cd cache/simrun
        mkdir -p builds/old builds/running builds/large builds/recent builds/new compilers
        mkdir compiler-gone compiler-installed
        ln -s /absent compiler-gone/libomp.so; ln -s /bin/cat compiler-installed/libomp.so
        cp /bin/cat builds/running; truncate -s 2G builds/large/main
        touch -d '40 days ago' builds/old builds/running compilers/old.json compiler-*
        touch -d '3 hours ago' builds/large; touch -d '2 hours ago' builds/recent compilers/recent.json",
    );
    sandbox.run("sh -e fill").success();
    let root = sandbox.path("cache/simrun");
    let mut running = Command::new(root.join("builds/running/cat"));
    let mut running = running.stdin(Stdio::piped()).spawn().unwrap();
    let maps = format!("/proc/{}/maps", running.id());
    eventually(|| fs::read_to_string(&maps).unwrap().contains("running/cat"));

    run_scenario(&sandbox);
    running.wait().unwrap();
    for gone in ["builds/old", "builds/large", "compilers/old.json", "compiler-gone"] {
        assert!(!root.join(gone).exists(), "{gone}");
    }
    for kept in ["builds/running", "builds/recent", "builds/new", "compilers/recent.json"] {
        assert!(root.join(kept).exists(), "{kept}");
    }
    assert!(root.join("compiler-installed").exists());
}

#[test]
fn recordings_are_bounded_in_age_and_number() {
    let sandbox = Sandbox::new();
    sandbox.copy("simrun/tests/sources/last_writer.c");
    sandbox.script(
        "fill",
        "mkdir -m 700 -p cache/simrun; cd cache/simrun; mkdir recordings; cd recordings
        touch -d '40 days ago' old; touch -d '5 days ago' surplus; touch $(seq 1001)",
    );
    sandbox.run("sh -e fill").success();
    sandbox.run("simrun cc last_writer.c -o app").success();
    let mut explore = sandbox.command("simrun explore ./app");
    let report = Ran::of(explore.env("XDG_CACHE_HOME", sandbox.path("cache"))).stdout;
    assert!(report.contains("/recordings/"), "{report}");
    let left = contents(&sandbox.path("cache/simrun/recordings"));
    let has = |name: &str| left.contains_key(std::ffi::OsStr::new(name));
    assert!(left.len() > 1001 && !has("old") && !has("surplus"));
}
