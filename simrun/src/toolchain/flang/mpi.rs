//! Lets flang use an MPI library that was built for gfortran.
//!
//! flang can call that library, but cannot read its `mpi.mod`. The library's `mpif.h` has the same
//! constants, so a module is made from that, in a folder of the cache that flang searches first.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Flang;
use crate::toolchain::{Request, probe};
use crate::{cache, process};

const MODULE: &str = "mpi.mod";
const HEADER: &str = "mpif.h";

/// gfortran compresses its modules with gzip.
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The part of Open MPI's header that has `MPI_Sizeof`, also for kinds of number that flang may lack.
const SIZEOF_HEADER: &str = "mpif-sizeof.h";

/// The starts of the options that `mpif90` keeps from the library's own build by gfortran. flang
/// refuses them, and none changes what a program means.
const GFORTRAN_OPTIONS: [&str; 9] = [
    "-fallow-argument-mismatch",
    "-fallow-invalid-boz",
    "-fcf-protection",
    "-fdebug-prefix-map=",
    "-fexceptions",
    "-ffile-prefix-map=",
    "-fno-stack-protector",
    "-fstack-clash-protection",
    "-fstack-protector",
];

pub fn is_only_for_gfortran(option: &OsString) -> bool {
    GFORTRAN_OPTIONS.iter().any(|start| option.as_bytes().starts_with(start.as_bytes()))
}

/// The folder with flang's versions of the module and the header, if `-I` leads to gfortran's.
pub fn folder(flang: &Flang, request: &Request) -> Result<Option<PathBuf>> {
    let mut folders = request.arguments.include_folders().map(|it| request.base.join(it));
    let with_module = folders.find(|folder| folder.join(MODULE).is_file());
    let Some(library) = with_module.filter(|folder| is_from_gfortran(&folder.join(MODULE))) else {
        return Ok(None);
    };
    let Ok(header) = library.join(HEADER).metadata() else { return Ok(None) };
    let versions =
        (env!("CARGO_PKG_VERSION"), flang.path.metadata()?.modified()?, header.modified()?);
    let key = cache::name_for((&flang.path, library.canonicalize()?, versions));
    let folder = cache::compilers()?.join(format!("mpi-{key}"));
    if cache::mark_used(&folder).is_err() || !folder.join(MODULE).exists() {
        make(flang, &library, &folder).with_context(|| {
            format!("cannot make flang's module `mpi` from {}", library.join(HEADER).display())
        })?;
    }
    Ok(Some(folder))
}

fn is_from_gfortran(module: &Path) -> bool {
    let mut start = [0; 2];
    File::open(module).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start == GZIP_MAGIC
}

fn make(flang: &Flang, library: &Path, folder: &Path) -> Result<()> {
    let header = fs::read_to_string(library.join(HEADER))?;
    let header: String =
        header.split_inclusive('\n').filter(|it| !it.contains(SIZEOF_HEADER)).collect();
    let scratch = process::scratch_folder()?;
    let source = scratch.path().join("mpi.f90");
    fs::write(
        &source,
        format!("module mpi\nimplicit none\n{header}\n{}end module\n", routines(library)?),
    )?;
    let [source, output, library] = [&source, scratch.path(), library].map(Path::to_string_lossy);
    probe::ask(&flang.path, &["-fsyntax-only", "-J", &output, "-I", &library, &source])?;
    // The module comes last, since it says that the folder is whole.
    cache::create_folder(folder)?;
    cache::write(&folder.join(HEADER), header.as_bytes())?;
    Ok(cache::write(&folder.join(MODULE), &fs::read(scratch.path().join(MODULE))?)?)
}

/// Declarations of the routines that `mpif.h` leaves out, which `use mpi, only:` may name. Their names
/// come from the headers for C.
fn routines(library: &Path) -> Result<String> {
    let (mut for_c, mut for_fortran) = (String::new(), String::new());
    for entry in fs::read_dir(library)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("mpi") && name.ends_with(".h") && name != SIZEOF_HEADER {
            let text = String::from_utf8_lossy(&fs::read(&path)?).to_lowercase();
            *(if name.starts_with("mpif") { &mut for_fortran } else { &mut for_c }) += &text;
        }
    }
    let is_separator = |it: char| !it.is_ascii_alphanumeric() && it != '_';
    let code = for_fortran.lines().filter_map(|line| line.split('!').next());
    let declared: BTreeSet<_> = code.flat_map(|line| line.split(is_separator)).collect();
    let subroutines = for_c.match_indices("int mpi_").filter_map(|(at, _)| {
        let is_whole_word = for_c[..at].ends_with(is_separator);
        let name = for_c[at + "int ".len()..].split_once('(')?.0;
        (is_whole_word && !name.contains(is_separator)).then_some((name, "external"))
    });
    let functions =
        ["mpi_aint_add", "mpi_aint_diff"].map(|it| (it, "integer(mpi_address_kind), external"));
    let all: BTreeSet<_> =
        subroutines.chain(functions).filter(|it| !declared.contains(it.0)).collect();
    Ok(all.into_iter().map(|(name, kind)| format!("{kind} :: {name}\n")).collect())
}
