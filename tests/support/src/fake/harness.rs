//! A runtime on a fake machine, and short ways to say what a program does.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use simrun_core::*;
use simrun_plugin_api::{self as plugin, ErrorKind, HostAddr, LaunchSize, Requirements};

use super::{FakePlugin, Machine};

/// The default settings: a device starts at its first use, and the host may take its place.
pub const LAZY: Settings =
    Settings { policy: || Policy::Default, eager: false, with_dynamic_loader: |work| work() };
/// Devices start when a library is registered.
pub const EAGER: Settings = Settings { eager: true, ..LAZY };
/// A device that fails stops the program.
pub const MANDATORY: Settings = Settings { policy: || Policy::Mandatory, ..LAZY };
/// `map(tofrom : ...)`
pub const TOFROM: MapFlags = MapFlags::TO.union(MapFlags::FROM);
/// The key and the region of the library that [`Rig::with_main`] registers.
pub const MAIN: HostAddr = HostAddr(0x100);

#[derive(Clone, Default)]
struct Heard {
    warnings: Arc<Mutex<Vec<String>>>,
    on_event: Arc<OnceLock<Box<dyn Fn() + Send + Sync>>>,
}

impl Listener for Heard {
    fn event(&self, _event: &Event<'_>) {
        self.on_event.get().inspect(|hook| hook());
    }

    fn warning(&self, warning: &Error) {
        self.warnings.lock().unwrap().push(warning.to_string());
    }
}

/// A runtime on a fake machine. Constructs go to device 0 unless they name another.
pub struct Rig {
    /// The runtime under test.
    pub runtime: Runtime,
    /// The state of its devices.
    pub machine: Arc<Machine>,
    heard: Heard,
}

/// A machine with this many devices, and none of the optional operations.
pub fn machine(devices: u32) -> Machine {
    Machine { devices, ..Machine::default() }
}

/// An entry of eight bytes for a library's table, named after its address.
pub fn symbol(kind: SymbolKind, host: HostAddr) -> Symbol {
    Symbol { kind, name: format!("at_{host}"), host, size: 8 }
}

/// A library with one kernel, whose region is `region`.
pub fn library(origin: &str, region: HostAddr) -> Library {
    Library::new(
        origin.into(),
        vec![b"fake"],
        vec![symbol(SymbolKind::Kernel, region)],
        Requirements::empty(),
    )
}

/// A map of whole words that is also a kernel argument.
pub fn map(words: &[AtomicU64], flags: MapFlags) -> MapItem<'static> {
    let (begin, len) = (HostAddr::from_ptr(words.as_ptr()), size_of_val(words));
    let flags = flags | MapFlags::ARGUMENT;
    MapItem {
        kind: ItemKind::Storage,
        flags,
        base: begin,
        begin,
        len,
        pointer: None,
        name: VariableName(b";x;f.c;1;1;;"),
    }
}

/// A copy of `data` to the device that also attaches `pointer` to it.
pub fn through(pointer: &[AtomicU64], data: &[AtomicU64]) -> MapItem<'static> {
    MapItem { pointer: Some(HostAddr::from_ptr(pointer.as_ptr())), ..map(data, MapFlags::TO) }
}

/// Host memory that any thread may read and write while it is mapped.
pub fn words<const N: usize>(values: [u64; N]) -> [AtomicU64; N] {
    values.map(AtomicU64::new)
}

/// A construct at line 7 of `f.c`.
pub fn construct<'a>(device: i64, items: &'a [MapItem<'a>]) -> Construct<'a> {
    // SAFETY: the tests map only atomics that outlive their constructs.
    unsafe { Construct::new(device, Site(b";f.c;main;7;1;;"), items) }
}

/// The word that a kernel's argument points to.
pub fn word(argument: u64) -> &'static AtomicU64 {
    // SAFETY: kernels are given mapped words, and use them only while they run.
    unsafe { &*HostAddr(argument as usize).as_ptr() }
}

impl Rig {
    /// With the machine's plugin alone, and no library yet.
    pub fn new(machine: Machine, settings: Settings) -> Self {
        Self::beside(Vec::new(), machine, settings)
    }

    /// With other plugins ahead of the fake one.
    pub fn beside(mut plugins: Vec<PluginSlot>, machine: Machine, settings: Settings) -> Self {
        let (machine, heard) = (Arc::new(machine), Heard::default());
        plugins.push(PluginSlot {
            name: "fake".into(),
            plugin: Ok(Arc::new(FakePlugin(machine.clone()))),
        });
        let runtime = Runtime::new(plugins, settings, Box::new(heard.clone()));
        Self { runtime, machine, heard }
    }

    /// Registers a library whose one region is [`MAIN`].
    pub fn with_main(self) -> Self {
        self.runtime.register(MAIN, library("main", MAIN)).unwrap();
        self
    }

    /// Runs the region [`MAIN`].
    pub fn target(&self, device: i64, items: &[MapItem<'_>]) -> Result<Ran> {
        self.runtime.target(&construct(device, items), MAIN, LaunchSize::default())
    }

    /// `target enter data`
    pub fn enter(&self, items: &[MapItem<'_>]) -> Result<Ran> {
        self.runtime.enter_data(&construct(0, items), |_, _| ())
    }

    /// `target exit data`
    pub fn exit(&self, items: &[MapItem<'_>]) -> Result<Ran> {
        self.runtime.exit_data(&construct(0, items))
    }

    /// Says what kernels do from now on.
    pub fn set_kernel(&self, kernel: impl Fn(&[u64]) + Send + Sync + 'static) {
        *self.machine.kernel.lock().unwrap() = Some(Arc::new(kernel));
    }

    /// Calls `hook` for each event, once the runtime has been told to listen.
    pub fn on_event(&self, hook: impl Fn() + Send + Sync + 'static) {
        assert!(self.heard.on_event.set(Box::new(hook)).is_ok(), "there is a hook already");
    }

    /// Gives `hook` the log line of each call from now on. Its error fails the call.
    pub fn on_call(&self, hook: impl Fn(&str) -> plugin::Result<()> + Send + Sync + 'static) {
        *self.machine.hook.lock().unwrap() = Some(Arc::new(hook));
    }

    /// Fails the `nth` call from now, counted from 1, whose log line contains `pattern`.
    pub fn fail(&self, pattern: &'static str, nth: usize, kind: ErrorKind) {
        let seen = AtomicUsize::new(0);
        self.on_call(move |call| {
            match call.contains(pattern) && seen.fetch_add(1, SeqCst) + 1 == nth {
                true => Err(plugin::Error::new(kind, "a planted fault")),
                false => Ok(()),
            }
        });
    }

    /// Holds the first call that contains `pattern`: tells when it is reached, and goes on when the
    /// sender is dropped.
    pub fn hold(&self, pattern: &'static str) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
        let ((reached, on_reached), (resume, on_resume)) = (mpsc::channel(), mpsc::channel::<()>());
        let gate = Mutex::new(Some(on_resume));
        self.on_call(move |call| {
            let gate = gate.lock().unwrap().take_if(|_| call.contains(pattern));
            if let Some(on_resume) = gate {
                reached.send(()).unwrap();
                on_resume.recv().unwrap_err();
            }
            Ok(())
        });
        (on_reached, resume)
    }

    /// The log lines that contain `pattern`.
    pub fn calls(&self, pattern: &str) -> Vec<String> {
        self.machine
            .log
            .lock()
            .unwrap()
            .iter()
            .filter(|call| call.contains(pattern))
            .cloned()
            .collect()
    }

    /// The warnings so far.
    pub fn warnings(&self) -> Vec<String> {
        self.heard.warnings.lock().unwrap().clone()
    }

    /// Each mapping of device 0 with its count, the live allocations, and the live events.
    pub fn state(&self) -> (Vec<(HostAddr, Option<u64>)>, usize, usize) {
        let mut mappings = Vec::new();
        self.runtime.visit_mappings(0, |mapping| mappings.push((mapping.host, mapping.count)));
        let events = self.machine.events.lock().unwrap().iter().flatten().count();
        (mappings, self.machine.memory.lock().unwrap().len(), events)
    }
}
