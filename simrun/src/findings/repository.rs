//! Naming source files in a way that does not depend on where a project is checked out.

use std::path::{Path, PathBuf};

use simrun_events::findings::Finding;

/// The checkout of the project whose program was run.
pub struct Repository {
    root: PathBuf,
}

impl Repository {
    /// Takes the first that exists: the Git checkout around the current folder, the workspace of a
    /// GitHub job, the checkout around a finding's file, and the current folder. A job in a container
    /// may have no `.git`, and a build folder may lie outside its checkout.
    pub fn of(findings: &[Finding]) -> Self {
        let checkout_around = |path: &Path| {
            let real = path.canonicalize().ok()?;
            real.ancestors().find(|folder| folder.join(".git").exists()).map(Path::to_owned)
        };
        let mut files = findings.iter().filter_map(|finding| finding.file.as_deref());
        let root = checkout_around(Path::new("."))
            .or_else(|| Path::new(&std::env::var_os("GITHUB_WORKSPACE")?).canonicalize().ok())
            .or_else(|| files.find_map(|file| checkout_around(Path::new(file))))
            .unwrap_or_else(|| std::env::current_dir().unwrap_or_default());
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The path of a file from the root. A file outside the repository has its absolute path, unless
    /// the compiler has recorded only a relative one, which is then kept.
    pub fn path_of(&self, file: &str) -> PathBuf {
        let real = Path::new(file).canonicalize();
        let path = real.unwrap_or_else(|_| file.trim_start_matches("./").into());
        path.strip_prefix(&self.root).unwrap_or(&path).to_owned()
    }
}
