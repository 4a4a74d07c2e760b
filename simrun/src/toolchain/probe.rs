//! Finding a clang that can build offload programs, and remembering what is known about it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::{Compiler, LIBOMP, Language, Request};
use crate::releases::CLANG_VERSIONS;
use crate::runtime::Runtime;
use crate::{cache, process};

/// The compiler for a language. C++ follows `SIMRUN_CC` unless `SIMRUN_CXX` is set.
pub fn find(language: Language, needs_device_runtime: bool, runtime: &Runtime) -> Result<Compiler> {
    let variables: &[&str] = match language {
        Language::C => &["SIMRUN_CC"],
        Language::Cxx => &["SIMRUN_CXX", "SIMRUN_CC"],
    };
    let accept = |path: &Path| {
        let compiler = probe(path, runtime)?;
        if needs_device_runtime {
            compiler.device_runtime()?;
        }
        Ok(compiler)
    };
    let named = variables.iter().find_map(|variable| named_by(variable, accept));
    named.unwrap_or_else(|| newest(accept, needs_device_runtime))
}

/// What `accept` makes of the program that a variable names, if the variable is set.
pub fn named_by<T>(variable: &str, accept: impl Fn(&Path) -> Result<T>) -> Option<Result<T>> {
    let name = env::var_os(variable).filter(|name| !name.is_empty())?;
    let found = which::which(&name).ok().context("there is no such program");
    let accepted = found.and_then(|path| accept(&path));
    Some(accepted.with_context(|| format!("cannot use {variable}={}", name.display())))
}

/// The clangs on `PATH`, each with the newest version that it could be, in falling order of that.
pub fn candidates() -> impl Iterator<Item = (PathBuf, u32)> {
    let mut names: Vec<_> =
        CLANG_VERSIONS.rev().map(|version| (format!("clang-{version}"), version)).collect();
    names.insert(1, ("clang".to_owned(), *CLANG_VERSIONS.end()));
    names.into_iter().filter_map(|(name, version)| Some((which::which(name).ok()?, version)))
}

fn newest(accept: impl Fn(&Path) -> Result<Compiler>, is_for_gpu: bool) -> Result<Compiler> {
    let mut best: Option<Compiler> = None;
    let mut refusals = String::new();
    for (path, version) in candidates() {
        if best.as_ref().is_some_and(|best| best.version >= version) {
            break;
        }
        match accept(&path) {
            Ok(compiler) => best = Some(compiler),
            Err(cause) => refusals += &format!("\n  {}: {cause:#}", path.display()),
        }
    }
    let (oldest, newest) = CLANG_VERSIONS.into_inner();
    let advice = format!(
        "install one (on Debian: apt install clang-{oldest} clang-tools-{oldest} \
         libomp-{oldest}-dev), or name it in SIMRUN_CC"
    );
    match best {
        Some(compiler) => Ok(compiler),
        None if refusals.is_empty() => bail!("no clang {oldest} to {newest} is on PATH: {advice}"),
        None if is_for_gpu => bail!("no clang on PATH can build for a GPU: {advice}{refusals}"),
        None => bail!("no clang on PATH can build offload programs{refusals}"),
    }
}

const LIMIT: Duration = Duration::from_secs(120);

const TRIAL: &str = "\
#include <omp.h>
int main(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  return on_host;
}
";

/// The compiler at `path`, if it can build a program for our runtime.
pub fn probe(path: &Path, runtime: &Runtime) -> Result<Compiler> {
    let file = path.metadata()?;
    let key = cache::name_for((env!("CARGO_PKG_VERSION"), path, file.len(), file.modified()?));
    let root = cache::root()?;
    let records = cache::compilers()?;
    let record = records.join(&key).with_extension("json");

    let cached = fs::read(&record).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let is_whole = |known: &Compiler| {
        [&known.linker_wrapper, &known.header(), &known.libomp()].iter().all(|part| part.exists())
    };
    if let Some(compiler) = cached.filter(is_whole) {
        for used in [&record, &compiler.support] {
            _ = cache::mark_used(used);
        }
        return Ok(compiler);
    }
    let compiler = examine(path, key, &root)?;
    build_trial(&compiler, runtime)?;
    cache::write(&record, &serde_json::to_vec(&compiler)?)?;
    cache::mark_used(&record)?;
    cache::within(&records, &cache::COMPILERS, |_| true);
    // Programs find libomp through a support folder, so it stays for as long as that libomp does.
    cache::within(&root, &cache::COMPILERS, |folder| {
        let libomp = folder.join(LIBOMP);
        libomp.is_symlink() && !libomp.exists()
    });
    Ok(compiler)
}

fn examine(path: &Path, fingerprint: String, root: &Path) -> Result<Compiler> {
    let (oldest, newest) = CLANG_VERSIONS.into_inner();
    let needed = format!("Simrun needs clang {oldest} to {newest}");
    let version: u32 = ask(path, &["-E", "-dM", "-x", "c", "/dev/null"])?
        .lines()
        .find_map(|line| line.strip_prefix("#define __clang_major__ ")?.parse().ok())
        .with_context(|| format!("it is not clang, and {needed}"))?;
    ensure!(CLANG_VERSIONS.contains(&version), "it is clang {version}, and {needed}");

    let lacks = |part: &str, package: String| {
        format!("{part} is missing: install it (on Debian: apt install {package})")
    };
    let wrapper = ask(path, &["-print-prog-name=clang-linker-wrapper"])?;
    let linker_wrapper = which::which(wrapper)
        .ok()
        .with_context(|| lacks("clang-linker-wrapper", format!("clang-tools-{version}")))?;

    // Debian lets only one release's libomp-dev be installed, and all releases can use that one.
    let find = |part: &str, look: fn(&Path) -> Option<PathBuf>| {
        look(path)
            .or_else(|| candidates().find_map(|(other, _)| look(&other)))
            .with_context(|| lacks(part, format!("libomp-{version}-dev")))
    };
    let header = find("omp.h", header_of)?;
    let libomp = find("libomp", |clang| {
        library_of(clang, "libomp.so").or_else(|| library_of(clang, "libomp.so.5"))
    })?;

    let compiler = Compiler {
        path: path.to_owned(),
        version,
        triple: ask(path, &["-dumpmachine"])?,
        has_libatomic: library_of(path, "libatomic.so").is_some(),
        linker_wrapper,
        // The resource folder is lib/clang/VERSION.
        libraries: Path::new(&ask(path, &["-print-resource-dir"])?)
            .ancestors()
            .nth(2)
            .unwrap_or(path)
            .into(),
        fingerprint,
        support: root.join(format!("compiler-{}", cache::name_for((&header, &libomp)))),
    };
    cache::create_folder(&compiler.support)?;
    cache::link(&compiler.header(), &header)?;
    cache::link(&compiler.libomp(), &libomp)?;
    // Debian's SONAME for it. Other builds of LLVM have the plain name.
    cache::link(&compiler.libomp().with_added_extension("5"), &libomp)?;
    Ok(compiler)
}

fn header_of(clang: &Path) -> Option<PathBuf> {
    let rule = ask(clang, &["-fopenmp", "-M", "-include", "omp.h", "-x", "c", "/dev/null"]).ok()?;
    let header = shlex::split(&rule)?.into_iter().find(|word| word.ends_with("/omp.h"))?;
    fs::canonicalize(header).ok()
}

pub fn library_of(clang: &Path, name: &str) -> Option<PathBuf> {
    // Clang repeats the bare name of a file that it cannot find.
    let answer = PathBuf::from(ask(clang, &[&format!("-print-file-name={name}")]).ok()?);
    (answer.is_absolute() && answer.exists()).then_some(answer)
}

fn build_trial(compiler: &Compiler, runtime: &Runtime) -> Result<()> {
    let scratch = process::scratch_folder()?;
    let folder = scratch.path();
    fs::write(folder.join("trial.c"), TRIAL)?;
    let args = ["-x", "c", "trial.c"].map(Into::into);
    let mut command = compiler.command(Language::C, &Request::new(&args, folder)?, runtime)?;
    let build = process::watch(command.env("TMPDIR", folder), LIMIT)?;
    ensure!(
        build.succeeded(),
        "it cannot build a small offload program ({})\n{}",
        build.ending,
        build.quoted().trim_end()
    );
    Ok(())
}

pub fn ask(clang: &Path, args: &[&str]) -> Result<String> {
    let answer = process::watch(Command::new(clang).args(args), LIMIT)?;
    ensure!(
        answer.succeeded(),
        "it does not work as a compiler ({})\n{}",
        answer.ending,
        answer.quoted().trim_end()
    );
    Ok(answer.stdout.text().trim().to_owned())
}
