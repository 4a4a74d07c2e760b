//! All that the stand-in knows, and the checks that every call passes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use goblin::elf::header::header64::Header;
use goblin::elf::{Elf, sym};
pub(crate) use simrun_sys::lock;

use crate::status::*;

/// A GPU that the stand-in offers.
#[derive(Clone, Copy, Debug)]
pub struct GpuModel {
    /// The compute capability: 90 for `sm_90`.
    pub sm: u32,
    /// The bytes of its memory.
    pub memory: usize,
    /// Whether it reaches pageable host memory.
    pub unified: bool,
}

impl Default for GpuModel {
    fn default() -> Self {
        Self { sm: 90, memory: 1 << 30, unified: false }
    }
}

type KernelBody = Arc<dyn Fn(&Launch) -> Outcome + Send + Sync>;

/// The stand-in's settings and records.
#[derive(Default)]
pub struct State {
    /// The machine's GPUs. Change them before the plugin first asks.
    pub gpus: Vec<GpuModel>,
    /// Makes every call fail as it does once the program's exit has shut the driver down.
    pub shut_down: bool,
    /// Each call so far, without `_v2`, except those that switch contexts or describe errors.
    pub calls: Vec<&'static str>,
    /// The kernels that have run.
    pub launches: Vec<Launch>,
    /// The values given to `cuCtxSetLimit`.
    pub limits: BTreeMap<u32, usize>,
    /// Each breach of the driver's rules.
    pub violations: Vec<String>,
    failure: Option<(usize, u32)>,
    pub(crate) kernel: Option<KernelBody>,
    pub(crate) initialised: bool,
    /// By GPU: how often its primary context is retained, and its sticky error.
    pub(crate) retained: BTreeMap<usize, usize>,
    pub(crate) sticky: BTreeMap<usize, u32>,
    pub(crate) peers: Vec<(usize, usize)>,
    /// By thread: the GPUs whose contexts it has pushed.
    pub(crate) stacks: BTreeMap<libc::pthread_t, Vec<usize>>,
    pub(crate) regions: BTreeMap<usize, Region>,
    pub(crate) modules: BTreeMap<usize, Module>,
    pub(crate) streams: BTreeMap<usize, Stream>,
    /// Each event's GPU, and the stream and position at which it was recorded.
    pub(crate) events: BTreeMap<usize, (usize, Option<(usize, usize)>)>,
    last_handle: usize,
}

#[unsafe(no_mangle)]
extern "C" fn cuda_stand_in_state() -> &'static Mutex<State> {
    static STATE: LazyLock<Mutex<State>> =
        LazyLock::new(|| Mutex::new(State { gpus: vec![GpuModel::default()], ..State::default() }));
    &STATE
}

pub(crate) fn state() -> MutexGuard<'static, State> {
    lock(cuda_stand_in_state())
}

impl State {
    /// Lets `skip` more of the calls that `calls` records succeed, and fails the one after them.
    pub fn fail_after(&mut self, skip: usize, status: u32) {
        self.failure = Some((self.calls.len() + skip, status));
    }

    /// What has been made and not released, and contexts that are still current.
    pub fn leaks(&self) -> Vec<String> {
        let counts = [
            ("contexts retained", self.retained.values().sum()),
            ("contexts pushed", self.stacks.values().map(Vec::len).sum()),
            ("memory ranges", self.regions.len()),
            ("modules", self.modules.len()),
            ("streams", self.streams.len()),
            ("events", self.events.len()),
        ];
        let held = counts.into_iter().filter(|(_, count)| *count > 0);
        held.map(|(what, count)| format!("{what}: {count}")).collect()
    }

    /// Records a call, and fails it if a test or the program's exit says so.
    pub(crate) fn admit(&mut self, function: &'static str) -> Outcome {
        let function = function.trim_end_matches("_v2");
        if self.shut_down {
            return Err(DEINITIALIZED);
        }
        self.require(self.initialised || function == "cuInit", NOT_INITIALIZED, "no cuInit")?;
        if function.ends_with("Current") {
            return Ok(());
        }
        let injected = self.failure.take_if(|(at, _)| *at == self.calls.len());
        self.calls.push(function);
        injected.map_or(Ok(()), |(_, status)| Err(status))
    }

    /// Records a violation, and gives the driver's answer to it, unless a rule is kept.
    pub(crate) fn require(&mut self, kept: bool, status: u32, breach: &str) -> Outcome {
        if kept {
            return Ok(());
        }
        self.violations.push(format!("{}: {breach}", self.calls.last().unwrap_or(&"")));
        Err(status)
    }

    pub(crate) fn stack(&mut self) -> &mut Vec<usize> {
        // SAFETY: it has no preconditions, and unlike Rust's thread ids it works during exit.
        self.stacks.entry(unsafe { libc::pthread_self() }).or_default()
    }

    /// The GPU whose context is current, whatever has happened to it.
    pub(crate) fn current_even_if_lost(&mut self) -> Outcome<usize> {
        let gpu = self.stack().last().copied();
        let live = gpu.is_some_and(|gpu| self.retained.get(&gpu) > Some(&0));
        self.require(live, INVALID_CONTEXT, "no live context is current")?;
        gpu.ok_or(INVALID_CONTEXT)
    }

    /// The GPU whose context is current, or its sticky error.
    pub(crate) fn current(&mut self) -> Outcome<usize> {
        let gpu = self.current_even_if_lost()?;
        self.sticky.get(&gpu).map_or(Ok(gpu), |&status| Err(status))
    }

    /// Requires that a handle exists, on the GPU whose context is current.
    pub(crate) fn owns(&mut self, owner: Option<usize>) -> Outcome {
        let gpu = self.current_even_if_lost()?;
        self.require(owner == Some(gpu), INVALID_HANDLE, "the handle is not the current context's")
    }

    /// A handle that has never been used, so that a stale one is always noticed.
    pub(crate) fn new_handle(&mut self) -> usize {
        self.last_handle += 0x10;
        self.last_handle
    }
}

// Memory that the driver knows. Device memory is ordinary memory of this process.

/// Allocations are aligned to this and, to show up any reliance on more, never to twice this.
const ALIGN: usize = 256;
const POISON: u8 = 0xA5;
const POISONED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Managed,
    Variable,
    HostAllocated,
    Registered,
}

pub struct Region {
    pub kind: Kind,
    pub gpu: usize,
    pub len: usize,
    _storage: Vec<u8>,
}

impl State {
    /// The bytes allocated in a GPU's own memory.
    pub fn used_memory(&self, gpu: usize) -> usize {
        let own = self.regions.values().filter(|r| r.gpu == gpu && r.kind == Kind::Device);
        own.map(|region| region.len).sum()
    }

    /// The bytes at a device address. Panics if they are not all in one live allocation.
    pub fn read(&self, at: usize, len: usize) -> Vec<u8> {
        assert!(self.region(at, len).is_some(), "{len} bytes at {at:#x} are not allocated");
        // SAFETY: they are in a live region.
        unsafe { bytes(at, len) }.to_vec()
    }

    pub(crate) fn allocate(&mut self, gpu: usize, kind: Kind, len: usize) -> Outcome<usize> {
        self.require(len > 0, INVALID_VALUE, "the size is zero")?;
        let used = if kind == Kind::Device { self.used_memory(gpu) } else { 0 };
        if len > self.gpus[gpu].memory - used {
            return Err(OUT_OF_MEMORY);
        }
        let mut storage = vec![0; len + 3 * ALIGN];
        storage[..len.min(POISONED_BYTES) + 3 * ALIGN].fill(POISON);
        let at = storage.as_mut_ptr().expose_provenance().next_multiple_of(2 * ALIGN) + ALIGN;
        self.regions.insert(at, Region { kind, gpu, len, _storage: storage });
        Ok(at)
    }

    pub(crate) fn register(&mut self, at: usize, len: usize) -> Outcome {
        let gpu = self.current()?;
        if self.overlaps(at, len) {
            return Err(HOST_MEMORY_ALREADY_REGISTERED);
        }
        self.regions.insert(at, Region { kind: Kind::Registered, gpu, len, _storage: Vec::new() });
        Ok(())
    }

    pub(crate) fn release(&mut self, at: usize, kinds: &[Kind], status: u32) -> Outcome {
        self.current_even_if_lost()?;
        let known = self.regions.get(&at).is_some_and(|region| kinds.contains(&region.kind));
        self.require(known, status, "the address does not start a range of this kind")?;
        self.regions.remove(&at);
        Ok(())
    }

    pub(crate) fn region(&self, at: usize, len: usize) -> Option<&Region> {
        let (start, region) = self.regions.range(..=at).next_back()?;
        ((at - start).saturating_add(len) <= region.len).then_some(region)
    }

    fn overlaps(&self, at: usize, len: usize) -> bool {
        let last = self.regions.range(..at + len).next_back();
        last.is_some_and(|(start, region)| start + region.len > at)
    }

    /// Requires that a GPU can reach a range.
    pub(crate) fn device_range(&mut self, gpu: usize, at: usize, len: usize) -> Outcome {
        let reachable = self.region(at, len).is_some_and(|region| {
            region.gpu == gpu || !matches!(region.kind, Kind::Device | Kind::Variable)
        });
        self.require(reachable, INVALID_VALUE, "the range is not in one allocation of this GPU")
    }

    /// Whether a host range is page-locked. It must be wholly so, or not at all.
    pub(crate) fn is_locked(&mut self, at: usize, len: usize) -> Outcome<bool> {
        let kind = self.region(at, len).map(|region| region.kind);
        let on_host = !matches!(kind, Some(Kind::Device | Kind::Variable));
        self.require(on_host, INVALID_VALUE, "a device address is given as a host one")?;
        let whole = kind.is_some() || !self.overlaps(at, len);
        self.require(whole, INVALID_VALUE, "the range crosses an edge of page-locked memory")?;
        Ok(kind.is_some())
    }
}

/// # Safety
/// The range must be valid, and nothing else may use it while the result lives.
pub(crate) unsafe fn bytes<'a>(at: usize, len: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(at), len) }
}

// Queued work, which runs only when somebody waits for it.

/// A kernel's launch, as it reached the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The kernel's name.
    pub kernel: String,
    /// The handle of its module.
    pub module: usize,
    /// The handle of its stream.
    pub stream: usize,
    /// The number of blocks.
    pub teams: [u32; 3],
    /// The threads of each block.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// Its parameters, the launch environment first.
    pub arguments: Vec<u64>,
}

pub enum Work {
    /// Both ends are memory that the driver knows.
    Copy {
        from: usize,
        to: usize,
        len: usize,
    },
    /// From pageable memory, which the driver reads during the call.
    Write {
        to: usize,
        data: Vec<u8>,
    },
    Fill {
        at: usize,
        pattern: Vec<u8>,
        len: usize,
    },
    Kernel(Launch),
}

#[derive(Default)]
pub struct Stream {
    pub gpu: usize,
    pub pending: VecDeque<Work>,
    pub queued: usize,
    finished: usize,
    /// Held by the thread that runs the next piece of work.
    turn: Arc<Mutex<()>>,
}

impl State {
    /// Requires a stream of the current context, which must not be lost. Returns the GPU.
    pub(crate) fn stream_gpu(&mut self, stream: usize) -> Outcome<usize> {
        self.owns(self.streams.get(&stream).map(|stream| stream.gpu))?;
        self.current()
    }

    pub(crate) fn enqueue(&mut self, stream: usize, work: Work) {
        let stream = self.streams.get_mut(&stream).expect("the stream was checked");
        stream.pending.push_back(work);
        stream.queued += 1;
    }

    fn live<'a>(&mut self, at: usize, len: usize) -> Outcome<&'a mut [u8]> {
        let live = self.region(at, len).is_some();
        self.require(live, ILLEGAL_ADDRESS, "memory was released while work on it was queued")?;
        // SAFETY: the region is live, and the state's lock keeps it so.
        Ok(unsafe { bytes(at, len) })
    }
}

/// Runs a stream's work until `count` pieces of it have finished.
pub(crate) fn run_until(handle: usize, count: usize) -> Outcome {
    loop {
        let turn = {
            let state = state();
            let Some(stream) = state.streams.get(&handle) else { return Ok(()) };
            if let Some(&status) = state.sticky.get(&stream.gpu) {
                return Err(status);
            }
            if stream.finished >= count {
                return Ok(());
            }
            stream.turn.clone()
        };
        let _turn = lock(&turn);
        let next = state().streams.get_mut(&handle).and_then(|stream| {
            (stream.finished < count).then(|| stream.pending.pop_front()).flatten()
        });
        let Some(work) = next else { continue };
        let outcome = run(work);
        let mut state = state();
        let stream = state.streams.get_mut(&handle).expect("a busy stream is not destroyed");
        stream.finished += 1;
        if let (gpu, Err(status)) = (stream.gpu, outcome) {
            state.sticky.entry(gpu).or_insert(status);
        }
    }
}

/// Runs all of a stream's work.
pub(crate) fn finish(handle: usize) -> Outcome {
    let queued = state().streams.get(&handle).map_or(0, |stream| stream.queued);
    run_until(handle, queued)
}

fn run(work: Work) -> Outcome {
    let mut state = state();
    match work {
        Work::Copy { from, to, len } => {
            let data = state.live(from, len)?.to_vec();
            state.live(to, len)?.copy_from_slice(&data);
        }
        Work::Write { to, data } => state.live(to, data.len())?.copy_from_slice(&data),
        Work::Fill { at, pattern, len } => {
            state.live(at, len)?.copy_from_slice(&pattern.repeat(len / pattern.len()));
        }
        Work::Kernel(launch) => {
            let loaded = state.modules.contains_key(&launch.module);
            state.require(loaded, ILLEGAL_ADDRESS, "a module was unloaded with a kernel queued")?;
            state.launches.push(launch.clone());
            let kernel = state.kernel.clone();
            drop(state);
            return kernel.map_or(Ok(()), |kernel| kernel(&launch));
        }
    }
    Ok(())
}

// What the driver learns from a cubin or from PTX. Independent of the plugin's own reading.

/// The `st_other` of a kernel, and the kinds of record in its `.nv.info` section.
const ENTRY: u8 = 0x10;
const MAX_THREADS: u8 = 0x05;
const PARAMETER_BYTES: u8 = 0x19;
const RECORD_WITH_PAYLOAD: u8 = 4;

pub struct Function {
    pub name: String,
    pub parameter_bytes: usize,
    pub max_threads: u32,
    pub max_shared_bytes: u32,
}

impl Function {
    fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            parameter_bytes: 0,
            max_threads: 1024,
            max_shared_bytes: 48 << 10,
        }
    }
}

#[derive(Default)]
pub struct Contents {
    pub sm: u32,
    pub functions: Vec<Function>,
    pub variables: Vec<(String, Vec<u8>)>,
}

pub struct Module {
    pub gpu: usize,
    /// By handle.
    pub functions: BTreeMap<usize, Function>,
    /// The address and size of each.
    pub variables: BTreeMap<String, (usize, usize)>,
}

impl State {
    /// The name and address of each variable of each module.
    ///
    /// Code has no address here, so a variable that points to a constructor or a destructor holds
    /// its own address instead.
    pub fn variables(&self) -> impl Iterator<Item = (&str, usize)> {
        let all = self.modules.values().flat_map(|module| &module.variables);
        all.map(|(name, (address, _))| (name.as_str(), *address))
    }
}

/// # Safety
/// A whole cubin must lie at this address.
pub unsafe fn cubin(at: usize) -> Option<Contents> {
    // SAFETY: the caller's promise. A cubin ends with one of its two tables.
    let (header, file) = unsafe {
        let header = std::ptr::with_exposed_provenance::<Header>(at).read_unaligned();
        let sections = header.e_shoff as usize + usize::from(header.e_shnum) * 64;
        let segments = header.e_phoff as usize + usize::from(header.e_phnum) * 56;
        (header, &*bytes(at, sections.max(segments)))
    };
    let elf = Elf::parse(file).ok()?;
    let shift = if header.e_ident[8] >= 8 { 8 } else { 0 };
    let mut contents = Contents { sm: header.e_flags >> shift & 0xff, ..Contents::default() };
    for symbol in elf.syms.iter().filter(|symbol| symbol.st_shndx != 0) {
        let name = elf.strtab.get_at(symbol.st_name)?;
        let (start, size) = (symbol.st_value as usize, symbol.st_size as usize);
        if symbol.st_type() == sym::STT_OBJECT && size > 0 {
            let section = elf.section_headers.get(symbol.st_shndx)?.file_range();
            let data = section.map_or(vec![0; size], |range| file[range][start..][..size].to_vec());
            contents.variables.push((name.into(), data));
        } else if symbol.is_function() && symbol.st_other & ENTRY != 0 {
            let info = format!(".nv.info.{name}");
            let mut sections = elf.section_headers.iter();
            let info = sections.find(|s| elf.shdr_strtab.get_at(s.sh_name) == Some(&info))?;
            contents.functions.push(kernel(name, &file[info.file_range()?])?);
        }
    }
    Some(contents)
}

fn kernel(name: &str, mut records: &[u8]) -> Option<Function> {
    let mut function = Function::new(name);
    while let Some((&[format, kind, low, high], rest)) = records.split_first_chunk() {
        let value = usize::from(u16::from_le_bytes([low, high]));
        match kind {
            MAX_THREADS => function.max_threads = u32::from_le_bytes(*rest.first_chunk()?),
            PARAMETER_BYTES => function.parameter_bytes = value,
            _ => {}
        }
        records = rest.get(if format == RECORD_WITH_PAYLOAD { value } else { 0 }..)?;
    }
    Some(function)
}

/// Reads PTX as clang lays it out, with one declaration on each line.
pub fn ptx(text: &str) -> Option<Contents> {
    let mut contents = Contents::default();
    let mut in_signature = false;
    for line in text.lines() {
        let words: Vec<_> =
            line.split(|c| " \t(){}[],;=".contains(c)).filter(|w| !w.is_empty()).collect();
        match words[..] {
            [".target", target, ..] => {
                contents.sm = target.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()?;
            }
            [_, ".entry", name] => {
                contents.functions.push(Function::new(name));
                in_signature = !line.ends_with(')');
            }
            [".param", ..] if in_signature => contents.functions.last_mut()?.parameter_bytes += 8,
            [_, ".global" | ".const", ".align", _, element, name, ref rest @ ..] => {
                let width = element[2..].parse::<usize>().ok()? / 8;
                let is_array = line.contains('[');
                let count = if is_array { rest.first()?.parse().ok()? } else { 1 };
                let values =
                    rest[usize::from(is_array)..].iter().map(|v| v.parse().unwrap_or(0u64));
                let mut data: Vec<_> =
                    values.flat_map(|v| v.to_le_bytes()[..width].to_vec()).collect();
                data.resize(count * width, 0);
                contents.variables.push((name.into(), data));
            }
            _ => in_signature = false,
        }
    }
    (contents.sm > 0).then_some(contents)
}
