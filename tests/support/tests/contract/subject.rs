//! A plugin under test, and what cases share.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use simrun_plugin_api::*;

use crate::backend::{Backend, Driver, Optional};
use crate::started::Started;

/// A backend's plugin, opened through its C table. It has two devices that can run `image`.
pub struct Subject {
    pub backend: &'static Backend,
    pub plugin: Box<dyn Plugin>,
    pub image: Vec<u8>,
    driver: Mutex<Option<Box<dyn Driver>>>,
    may_leak: AtomicBool,
    exit_work: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

static SUBJECT: OnceLock<Subject> = OnceLock::new();

/// Ends every case. A panic here aborts, which fails it.
extern "C" fn judge_at_exit() {
    let Some(subject) = SUBJECT.get() else { return };
    if let Some(work) = subject.exit_work.lock().unwrap().take() {
        work();
    }
    let driver = subject.driver.lock().unwrap().take();
    driver.unwrap().judge(subject.may_leak.load(Ordering::Relaxed));
}

impl Subject {
    pub fn open(backend: &'static Backend, plugin: &Path, folder: &Path) -> &'static Self {
        let subject = SUBJECT.get_or_init(|| Self {
            backend,
            image: (backend.build)(&[]),
            driver: Mutex::new(Some((backend.prepare)(folder))),
            // SAFETY: the plugin is one of ours.
            plugin: with_faults(unsafe { LoadedPlugin::open(plugin) }.unwrap()),
            may_leak: AtomicBool::new(false),
            exit_work: Mutex::default(),
        });
        // As at a program's registration: a driver's own exit handler then runs after this one.
        subject.plugin.devices().unwrap();
        // SAFETY: the handler is a plain function.
        assert_eq!(unsafe { libc::atexit(judge_at_exit) }, 0);
        subject
    }

    /// Runs work as a program's own exit handler would: after those of the started devices,
    /// and after thread-local storage is destroyed.
    pub fn at_exit(&self, work: impl FnOnce() + Send + 'static) {
        *self.exit_work.lock().unwrap() = Some(Box::new(work));
    }

    /// Says that the next kernel is `crash`. A lost device may keep some of what it holds.
    pub fn expect_crash(&self) {
        self.driver.lock().unwrap().as_ref().unwrap().arm_crash();
        self.may_leak.store(true, Ordering::Relaxed);
    }

    pub fn start(&self, index: u32) -> Started {
        Started(self.plugin.start(index, Requirements::empty()).unwrap())
    }

    /// The first device, with the suite's kernels ready to run.
    pub fn loaded(&self) -> (Started, ModuleId) {
        let device = self.start(0);
        let module = device.ready(&self.image);
        (device, module)
    }

    /// The result of an optional operation, or `None` if the backend is known to lack it. So no
    /// case passes because an operation has quietly gone missing.
    #[track_caller]
    pub fn optional<T>(&self, operation: Optional, outcome: Result<T>) -> Option<T> {
        if !self.backend.lacks.contains(&operation) {
            return Some(outcome.unwrap());
        }
        assert_kind(outcome, ErrorKind::Unsupported);
        None
    }
}

pub fn image(bytes: &[u8]) -> Image<'_> {
    Image { bytes, origin: "/contract", device_number: 0, device_count: 2 }
}

/// Bytes that repeat at no power of two, and differ from seed to seed.
pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..=250u8).map(|byte| byte.wrapping_add(seed)).collect();
    period.repeat(len.div_ceil(period.len()))[..len].to_vec()
}

/// Waits for a condition. The time limit of the whole case ends a wait that is in vain.
pub fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The outcome must be an error of this kind with a cause in the style that the runtime expects.
#[track_caller]
pub fn assert_kind<T>(outcome: Result<T>, kind: ErrorKind) -> String {
    let Err(Error { kind: found, message, .. }) = outcome else { panic!("no {kind:?} error") };
    assert_eq!(found, kind, "{message}");
    assert!(kind == ErrorKind::Unsupported || !message.is_empty());
    assert!(!message.ends_with('.'), "{message}");
    message
}

/// Puts the fault layer around a plugin, as the runtime does, if the backend's settings ask for it.
fn with_faults(plugin: LoadedPlugin) -> Box<dyn Plugin> {
    let config = simrun_scenario::config::Config::from_env().unwrap();
    match simrun_sim_faults::Layer::if_needed(config, |_| ()).unwrap() {
        Some(layer) => Box::new(layer.wrap("subject", plugin)),
        None => Box::new(plugin),
    }
}
