//! A temporary folder to run commands in, and what the tests ask of their results.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub const SIMRUN: &str = env!("CARGO_BIN_EXE_simrun");

/// Prints where its region ran, and the path of each libomptarget that is loaded.
pub const WHERE: &str = r#"
#include <omp.h>
#include <stdio.h>
#include <string.h>
int main(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  printf("%s of %d\n", on_host ? "host" : "device", omp_get_num_devices());
  char line[4096];
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps))
    if (strstr(line, "libomptarget") && strstr(line, " r-xp "))
      printf("%s", strchr(line, '/'));
  return 0;
}
"#;

/// Forgets to map what a pointer leads to, on line 5. The host's version of the region is right.
pub const FORGOTTEN_MAP: &str = "int main(void) {
  int data[4] = {0};
  struct { int *data; } v = {data};
#pragma omp target map(tofrom : v)
  v.data[1] = 1;
  return !data[1];
}
";

pub struct Sandbox(TempDir);

impl Sandbox {
    /// Its path has a space, as users' paths do.
    pub fn new() -> Self {
        let sandbox = Self(TempDir::with_prefix_in("a b", env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir(sandbox.path("tmp")).unwrap();
        sandbox
    }

    /// One in which `source`, as `app.c`, has been built into `app` with these flags.
    pub fn with_app(source: &str, flags: &str) -> Self {
        let sandbox = Self::new();
        sandbox.write("app.c", source).run(&format!("simrun cc {flags} app.c -o app")).success();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    /// Copies in a file or folder of the repository, under its last name.
    pub fn copy(&self, path: &str) -> &Self {
        Ran::of(self.command("cp -R -t .").arg(in_repository(path))).success();
        self
    }

    /// Writes an executable script. Another process does it, so that no fork holds the file open.
    pub fn script(&self, name: &str, body: &str) -> &Self {
        self.write("script", format!("#!/bin/sh\n{body}\n"));
        self.run(&format!("install -D script {name}")).success();
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().permissions().mode() & 0o777
    }

    /// A command line, split as a shell would, with `simrun` on `PATH` and a bare environment.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let folder = Path::new(SIMRUN).parent().unwrap();
        let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(if words[0] == "simrun" { SIMRUN } else { &words[0] });
        command
            .args(&words[1..])
            .current_dir(self.0.path())
            .env_clear()
            .env("PATH", path)
            .env("TMPDIR", self.path("tmp"))
            .env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache, shared"));
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    /// Runs a script in bash.
    pub fn shell(&self, script: &str) -> Ran {
        Ran::of(self.command("bash -c").arg(script))
    }

    pub fn report(&self, name: &str) -> simrun_events::findings::Report {
        simrun_events::findings::Report::read(&self.path(name)).unwrap()
    }

    /// The runtime folder that commands use.
    pub fn runtime(&self) -> String {
        self.run("simrun exec printenv LD_LIBRARY_PATH").success().trim_end().to_owned()
    }

    /// What [`WHERE`] prints on our runtime alone.
    pub fn on_our_runtime(&self, devices: usize) -> String {
        let library = Path::new(&self.runtime()).join("libomptarget.so").canonicalize().unwrap();
        format!("device of {devices}\n{}\n", library.display())
    }

    pub fn assert_no_temporary_files(&self) {
        let left: Vec<_> = fs::read_dir(self.path("tmp")).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }

    /// Waits until the process whose number is in a file has died.
    pub fn await_death(&self, pid_file: &str) {
        let stat = format!("/proc/{}/stat", self.read(pid_file).trim());
        eventually(|| fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z ")));
    }
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } =
            command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }

    /// Whether it has printed no error or warning. Every checked run on the CPU device has one note.
    pub fn is_quiet(&self) -> bool {
        self.stderr.lines().all(|line| line.starts_with("simrun: note: races inside kernels"))
    }

    /// The output of a command that succeeded with no warning.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status == Some(0) && self.is_quiet(), "{}", self.shown());
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, message: &str) {
        assert!(self.status == Some(status) && self.stderr.contains(message), "{}", self.shown());
    }

    #[track_caller]
    pub fn assert_prints(&self, status: i32, text: &str) {
        assert!(self.status == Some(status) && self.stdout.contains(text), "{}", self.shown());
    }

    /// All of it, for a snapshot.
    pub fn shown(&self) -> String {
        let status = self.status.map_or("signal".into(), |status| status.to_string());
        format!("status: {status}\n--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}
