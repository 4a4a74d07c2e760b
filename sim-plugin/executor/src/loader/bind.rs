//! Decides what each import of an image means on its device.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Loader;
use super::module::{Binding, Module};
use crate::image::Import;
use crate::libraries::{is_offload_runtime, thread_local_of};
use crate::{Library, OpenMpUse, ParsedImage, builtins, flang, openmp, teams};

/// Weak imports of the C start-up files. Looking for them would load every listed library.
const START_UP_HOOKS: [&str; 3] =
    ["__gmon_start__", "_ITM_registerTMCloneTable", "_ITM_deregisterTMCloneTable"];

pub struct Binder<'a> {
    loader: &'a Loader,
    libraries: &'a [Library],
    earlier: &'a [(u64, Arc<Module>)],
    openmp: OpenMpUse,
    providers: BTreeMap<u64, Arc<Module>>,
    /// Why libraries that were searched did not open.
    failures: BTreeMap<&'a str, String>,
}

impl<'a> Binder<'a> {
    pub fn new(
        loader: &'a Loader,
        libraries: &'a [Library],
        earlier: &'a [(u64, Arc<Module>)],
    ) -> Self {
        let (providers, failures) = Default::default();
        Self { loader, libraries, earlier, openmp: OpenMpUse::None, providers, failures }
    }

    /// The meaning of each import, by its index.
    pub fn bind_all(&mut self, image: &ParsedImage<'_>) -> Result<HashMap<usize, Binding>, String> {
        let (mut bindings, mut missing) = (HashMap::new(), Vec::new());
        for (index, import) in image.imports()? {
            let own = flang::find_for_fortran(import.name, image).map(Binding::Address);
            match own.or_else(|| self.bind(&import)) {
                Some(binding) => drop(bindings.insert(index, binding)),
                None if import.weak => drop(bindings.insert(index, Binding::Address(0))),
                None => missing.push(import.name),
            }
        }
        let [name, others @ ..] = missing.as_slice() else { return Ok(bindings) };
        let mut cause = format!("no device image or plain library defines the symbol `{name}`");
        if !others.is_empty() {
            cause += &format!(" (nor `{}`)", others[..others.len().min(8)].join("`, `"));
        }
        Err(self.failures.values().fold(cause, |cause, failure| format!("{cause}; {failure}")))
    }

    /// What the image's code may do with libomp, and the modules that it imports from.
    pub fn finish(self) -> (OpenMpUse, BTreeMap<u64, Arc<Module>>) {
        (self.openmp, self.providers)
    }

    fn bind(&mut self, import: &Import<'_>) -> Option<Binding> {
        if START_UP_HOOKS.contains(&import.name) || teams::needs_libomp_teams(import.name) {
            return None;
        }
        if let Some(address) = self.loader.builtins.find(import.name) {
            let mut openmp = OpenMpUse::None;
            if builtins::needs_openmp(import.name) {
                let name = openmp::ANY_ROUTINE;
                self.in_any_library(&Import { name, version: None, ..*import })?;
                openmp = openmp::use_of(import.name);
            }
            return Some(self.routine(address, openmp));
        }
        if let Some(name) = &crate::checker::device_hook(import.name) {
            return self.in_any_library(&Import { name, version: None, ..*import });
        }
        // A version tells which library the linker took the symbol from.
        let linked_to = import.version.map(|(library, _)| library);
        let library = self.libraries.iter().find(|library| Some(&*library.name) == linked_to);
        library
            .and_then(|library| self.in_library(library, import))
            .or_else(|| self.in_earlier_image(import))
            .or_else(|| self.in_any_library(import))
            .or_else(|| {
                let host_only = linked_to.is_some_and(is_offload_runtime);
                host_only.then(|| Binding::Address(builtins::host_only_routine()))
            })
    }

    /// Binds to a symbol of the device or of a plain library, and notes what it may do with libomp.
    fn routine(&mut self, address: usize, openmp: OpenMpUse) -> Binding {
        self.openmp = self.openmp.max(openmp);
        teams::note_routine(address, openmp);
        Binding::Address(address)
    }

    fn in_earlier_image(&mut self, import: &Import<'_>) -> Option<Binding> {
        let define = |(number, module): &'a (u64, Arc<Module>)| {
            Some((*number, module, module.definition(import.name)?))
        };
        let (number, module, binding) = self.earlier.iter().find_map(define)?;
        self.openmp = self.openmp.max(module.openmp);
        self.providers.insert(number, Arc::clone(module));
        Some(binding)
    }

    fn in_any_library(&mut self, import: &Import<'_>) -> Option<Binding> {
        self.libraries.iter().find_map(|library| self.in_library(library, import))
    }

    fn in_library(&mut self, library: &'a Library, import: &Import<'_>) -> Option<Binding> {
        let version = import.version.map(|(_, version)| version);
        let found = match self.loader.libraries.find(library, import.name, version) {
            Ok(found) => found?,
            Err(failure) => {
                self.failures.insert(&library.name, failure);
                return None;
            }
        };
        let binding = self.routine(found.address, found.openmp);
        if !import.thread_local {
            return Some(binding);
        }
        thread_local_of(found.address).map(|(block, offset)| Binding::ThreadLocal { block, offset })
    }
}
