//! The program's record of the images on a device.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use simrun_plugin_api::{DeviceAddr, Error, ErrorKind, Global, Image, KernelId, ModuleId, Result};
use simrun_sys::lock;

use super::engine::Engine;
use super::findings;
use super::memory::{Memory, Variable};
use crate::executor::{Kernel, Load, OpenMpUse, ParsedImage, Request, Symbol, SymbolKind};
use crate::executor::{find_libraries, shadow_memory_path, stays_within};

/// Pages of the arena that hold an image's variables, so that a copy to them is like any other.
struct SharedData {
    memory: Arc<Memory>,
    address: usize,
}

impl Drop for SharedData {
    fn drop(&mut self) {
        self.memory.heap.release(self.address);
    }
}

struct Module {
    origin: String,
    base: usize,
    openmp: OpenMpUse,
    /// The address of its code and a copy of that, if any of it uses libomp.
    code: Option<(usize, Vec<u8>)>,
    exports: HashMap<String, Symbol>,
    variables: Vec<usize>,
    _data: Option<SharedData>,
    _providers: Vec<Arc<Module>>,
}

#[derive(Default)]
pub struct Modules {
    loaded: Mutex<HashMap<u64, Arc<Module>>>,
    /// Numbers are never reused, so a later image cannot be taken for an earlier one.
    last_number: AtomicU64,
}

impl Modules {
    pub fn load(
        &self,
        image: &Image<'_>,
        engine: &Engine,
        memory: &Arc<Memory>,
    ) -> Result<ModuleId> {
        let Image { bytes, origin, device_number, device_count } = *image;
        let bad = |cause: String| {
            Error::new(ErrorKind::BadImage, format!("cannot load the image in {origin}: {cause}"))
        };
        let parsed = ParsedImage::parse(bytes).map_err(bad)?;
        let pages = parsed.data_pages();
        let data = match engine {
            Engine::InProgram(_) => None,
            Engine::Process(process) => {
                if parsed.may_print() {
                    process.expect_output();
                }
                let no_room = || bad(format!("its {} bytes of data do not fit", pages.len()));
                let address = memory.heap.reserve(pages.len()).ok_or_else(no_room)?;
                Some(SharedData { memory: Arc::clone(memory), address })
            }
        };
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let libraries = find_libraries(&parsed, Path::new(origin));
        let load = Load {
            module: number,
            device_number,
            device_count,
            shadow_memory_path: data.as_ref().and_then(|_| shadow_memory_path(&libraries)),
            libraries,
            shared_data: data.as_ref().map(|data| data.address),
        };
        let reply = engine.request(Request::Load(load), bytes, memory)?.map_err(bad)?;
        let loaded = reply.ok_or_else(|| bad("the device gave no answer".into()))?;

        findings::add_image(loaded.base, origin);
        let mut variables = Vec::new();
        memory.change_variables(|table| {
            for Symbol { address, size, .. } in parsed.variables() {
                let start = loaded.base.wrapping_add(address);
                let shared = |data: &SharedData| data.address + (address - pages.start);
                let view =
                    data.as_ref().map_or(start, |it| memory.heap.space().view(shared(it)).addr());
                let variable = table.entry(start).or_insert(Variable { size, view });
                variable.size = variable.size.max(size);
                variables.push(start);
            }
        });
        let code = parsed.fixed_code().filter(|_| loaded.openmp != OpenMpUse::None);
        let mut modules = lock(&self.loaded);
        let module = Module {
            origin: origin.into(),
            base: loaded.base,
            openmp: loaded.openmp,
            code: code.map(|(address, code)| (loaded.base.wrapping_add(address), code.to_vec())),
            exports: parsed.exports().map(|(name, symbol)| (name.into(), symbol)).collect(),
            variables,
            _data: data,
            _providers: loaded.providers.iter().filter_map(|it| modules.get(it).cloned()).collect(),
        };
        modules.insert(number, Arc::new(module));
        Ok(ModuleId(number))
    }

    pub fn construct(&self, module: ModuleId, engine: &Engine, memory: &Memory) -> Result<()> {
        self.get(module)?;
        engine.request_without_result(Request::Construct(module.0), memory)
    }

    pub fn unload(&self, module: ModuleId, engine: &Engine, memory: &Memory) -> Result<()> {
        let record = self.get(module)?;
        lock(&self.loaded).remove(&module.0);
        memory
            .change_variables(|table| record.variables.iter().for_each(|it| _ = table.remove(it)));
        engine.request_without_result(Request::Unload(module.0), memory)
    }

    pub fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        let module = self.get(module)?;
        let (address, _) = module.export(name, SymbolKind::Function, "kernel")?;
        let kernel = Kernel::new(address, module.openmp_use_of(address));
        // Only kernels that are compiled as for a GPU have this.
        let is_one_team = module.exports.contains_key(&format!("{name}_kernel_environment"));
        Ok(KernelId(if is_one_team { kernel.of_one_team() } else { kernel }.0))
    }

    pub fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        let (address, size) = self.get(module)?.export(name, SymbolKind::Variable, "variable")?;
        Ok(Global { address: DeviceAddr(address), size })
    }

    fn get(&self, module: ModuleId) -> Result<Arc<Module>> {
        let missing = || Error::new(ErrorKind::InvalidArgument, "the image is not loaded");
        lock(&self.loaded).get(&module.0).cloned().ok_or_else(missing)
    }
}

impl Module {
    /// What one of its kernels may do with libomp.
    fn openmp_use_of(&self, kernel: usize) -> OpenMpUse {
        match &self.code {
            Some((start, code)) if stays_within(code, kernel.wrapping_sub(*start)) => {
                OpenMpUse::None
            }
            _ => self.openmp,
        }
    }

    /// The address and size of an export.
    fn export(&self, name: &str, kind: SymbolKind, noun: &str) -> Result<(usize, usize)> {
        let symbol =
            self.exports.get(name).filter(|symbol| symbol.kind == kind).ok_or_else(|| {
                let cause = format!("the image in {} has no {noun} `{name}`", self.origin);
                Error::new(ErrorKind::BadImage, cause)
            })?;
        Ok((self.base.wrapping_add(symbol.address), symbol.size))
    }
}
