//! `scripts/package`, given this test's own build, and its two packages in an ordinary user's hands.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::sandbox::{Ran, SIMRUN, Sandbox, WHERE, in_repository};

const NOBODY: u32 = 65534;

/// An account with an empty home outside the checkout: `nobody` if the tests run as root.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let user = Self(TempDir::with_prefix("simrun home ").unwrap());
        if let Some(id) = Self::other_id() {
            std::os::unix::fs::chown(user.0.path(), Some(id), Some(id)).unwrap();
        }
        user
    }

    fn other_id() -> Option<u32> {
        rustix::process::geteuid().is_root().then_some(NOBODY)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// Runs a shell script at home, with `PREFIX` set and its `bin` on `PATH`.
    #[track_caller]
    fn run(&self, prefix: &Path, script: &str) -> String {
        let mut shell = Command::new("/bin/bash");
        shell.args(["-ec", script]).current_dir(self.0.path()).env_clear();
        shell.env("HOME", self.0.path()).env("PREFIX", prefix);
        shell.env("PATH", format!("{}/bin:/usr/bin:/bin", prefix.display()));
        if let Some(id) = Self::other_id() {
            shell.uid(id).gid(id);
        }
        Ran::of(&mut shell).success()
    }

    fn uses_the_installation(&self, prefix: &Path) {
        let scenario = r#"simrun "$PREFIX/share/simrun/scenarios/lazy_init_fail.toml""#;
        assert!(self.run(prefix, scenario).contains("saxpy ran on the host: 0 of 1000 wrong"));
        let ours = format!("device of 4\n{}/lib/simrun/libomptarget.so\n", prefix.display());
        assert_eq!(self.run(prefix, "simcc where.c; ./a.out; simrun exec ./a.out"), ours.repeat(2));
        assert_eq!(self.run(prefix, "find .cache -name 'runtime-*'"), "");
    }
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| name != ".lock" && name != "build-id");
    names.sort();
    names
}

#[test]
fn both_packages_work_for_an_ordinary_user_away_from_the_checkout() {
    let user = User::new();
    let mut package = Command::new(in_repository("scripts/package"));
    let made = Ran::of(package.args(["--from", SIMRUN]).arg(user.path("")));
    assert_eq!((made.status, made.stdout.lines().count()), (Some(0), 2), "{}", made.shown());
    fs::write(user.path("where.c"), WHERE).unwrap();

    let (moved, usr) = (user.path("moved"), user.path("root/usr"));
    user.run(&usr, "tar -xf *.tar.gz; mv simrun-*-linux moved; dpkg-deb --extract *.deb root");
    assert_eq!(user.run(&usr, "diff --recursive --no-dereference moved root/usr"), "");
    user.uses_the_installation(&moved);
    user.uses_the_installation(&usr);

    // The system's loader searches `lib`, but no folder inside it.
    assert_eq!(names(user.path("root")), ["usr"]);
    assert_eq!(names(usr.join("lib")), ["simrun"]);
    assert_eq!(names(usr.join("lib/simrun")), names(Sandbox::new().runtime()));
    assert!(user.run(&usr, "dpkg-deb --field *.deb Depends").contains("libc6 (>= "));
    let contents = user.run(&usr, "dpkg-deb --contents *.deb");
    assert!(
        contents.lines().all(|line| line[7..].starts_with('r') && line.contains(" root/root "))
    );

    assert_eq!(names(usr.join("bin")), ["simcc", "simcxx", "simfc", "simrun"]);
    fs::write(
        user.path("two.f90"),
        "n = 0\n!$omp target map(n)\nn = 2\n!$omp end target\nprint *, n\nend\n",
    )
    .unwrap();
    assert_eq!(
        user.run(&usr, "simfc two.f90 2>log; OMP_TARGET_OFFLOAD=mandatory ./a.out").trim(),
        "2"
    );

    // One crate each of the command, the explainer and the virtual GPU, and none that only tests use.
    let licences = user.run(&usr, r#"cd "$PREFIX/share/simrun/licences"; cat crates.txt rust-*"#);
    let lists = |name| licences.lines().any(|line| line.starts_with(&format!("{name} ")));
    assert_eq!(["clap", "gimli", "logos", "proptest"].map(lists), [true, true, true, false]);
    assert!(
        licences.contains("Permission is hereby granted")
            && licences.contains("iced project and contributors\n\nPermission is hereby granted")
            && licences.contains("Rust Standard Library")
    );

    let plugin =
        r#"cc -shared -fPIC -I "$PREFIX/include" "$PREFIX"/share/simrun/examples/plugin/*.c"#;
    user.run(&usr, plugin);
    assert_eq!(
        user.run(&usr, r#"simrun schema | diff - "$PREFIX"/share/*/docs/*.schema.json"#),
        ""
    );
    let manual = fs::read_to_string(usr.join("share/man/man1/simrun-exec.1")).unwrap();
    assert!(manual.contains(r"\-\-isolation"), "{manual}");
    let complete = r#". "$PREFIX/share/bash-completion/completions/simrun"
        COMP_WORDS=(simrun exec --iso) COMP_CWORD=2; _simrun simrun --iso exec; echo $COMPREPLY"#;
    assert_eq!(user.run(&usr, complete), "--isolation\n");

    // An executable copied over an installation must not pair up with another build's runtime.
    let stale =
        r#"echo other > "$PREFIX/lib/simrun/build-id"; simrun exec printenv LD_LIBRARY_PATH"#;
    assert!(user.run(&moved, stale).contains("/.cache/simrun/runtime-"));
}
