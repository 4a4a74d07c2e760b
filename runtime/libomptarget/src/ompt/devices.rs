//! The callbacks about devices and their images.
//!
//! These happen under the core's locks, so they wait in one queue. Every thread empties it before
//! any other callback, so a tool hears of a device before it hears of work on it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use simrun_events::{DeviceEvent, UNNUMBERED, Work};
use simrun_plugin_api::HostAddr;

use super::tool;
use crate::instance::runtime;

enum Notice {
    Initialize,
    Load { file: CString, image: usize, len: usize, module: u64 },
    Unload { module: u64 },
    Finalize,
}

struct Notices {
    announced: BTreeSet<u32>,
    modules: BTreeMap<(u32, String), u64>,
    last_module: u64,
    waiting: VecDeque<(u32, Notice)>,
}

static NOTICES: Mutex<Notices> = Mutex::new(Notices {
    announced: BTreeSet::new(),
    modules: BTreeMap::new(),
    last_module: 0,
    waiting: VecDeque::new(),
});

/// The notices that wait, or whose callbacks have not returned.
static UNDELIVERED: AtomicUsize = AtomicUsize::new(0);

fn notices() -> MutexGuard<'static, Notices> {
    simrun_sys::lock(&NOTICES)
}

impl Notices {
    fn push(&mut self, device: u32, notice: Notice) {
        UNDELIVERED.fetch_add(1, Ordering::Relaxed);
        self.waiting.push_back((device, notice));
    }

    /// A device is announced at its first use, also if it started eagerly, before the tool.
    fn announce(&mut self, device: u32) {
        if self.announced.insert(device) {
            self.push(device, Notice::Initialize);
        }
    }
}

pub(super) fn note(device: u32, event: &DeviceEvent<'_>) {
    match *event {
        _ if device == UNNUMBERED => {}
        DeviceEvent::Finished(Work::Load { origin, image: HostAddr(image), len }) => {
            let mut notices = notices();
            notices.last_module += 1;
            let (file, module) = (CString::new(origin).unwrap_or_default(), notices.last_module);
            notices.modules.insert((device, origin.into()), module);
            notices.push(device, Notice::Load { file, image, len, module });
        }
        DeviceEvent::Unloaded(origin) => {
            let mut notices = notices();
            if let Some(module) = notices.modules.remove(&(device, origin.into())) {
                notices.push(device, Notice::Unload { module });
            }
        }
        DeviceEvent::Starting(Work::Start(_)) => {}
        DeviceEvent::Starting(Work::Exchange { destination, .. }) => {
            [device, destination].into_iter().for_each(|device| notices().announce(device));
        }
        DeviceEvent::Finished(Work::Start(_))
        | DeviceEvent::Starting(_)
        | DeviceEvent::Began(..) => notices().announce(device),
        _ => {}
    }
}

pub(super) fn finalize_all() {
    let mut notices = notices();
    for device in std::mem::take(&mut notices.announced) {
        notices.push(device, Notice::Finalize);
    }
}

/// Makes the callbacks that wait, or waits for the thread that is making them.
pub(super) fn catch_up() {
    static DELIVERY: Mutex<()> = Mutex::new(());
    thread_local!(static IS_DELIVERING: Cell<bool> = const { Cell::new(false) });

    if UNDELIVERED.load(Ordering::Acquire) == 0 || IS_DELIVERING.replace(true) {
        return;
    }
    let alone = DELIVERY.lock();
    for (device, notice) in std::iter::from_fn(|| notices().waiting.pop_front()) {
        deliver(device, &notice);
        UNDELIVERED.fetch_sub(1, Ordering::Release);
    }
    drop(alone);
    IS_DELIVERING.set(false);
}

fn deliver(device: u32, notice: &Notice) -> Option<()> {
    /// There is no interface for tracing on the device.
    extern "C" fn look_up(_name: *const c_char) -> *mut c_void {
        std::ptr::null_mut()
    }

    let number = device as c_int;
    match *notice {
        Notice::Initialize => {
            let info = runtime().device_infos().into_iter().nth(device as usize)?;
            // Tools keep the text. The handle only has to tell devices apart.
            let kind = CString::new(info.architecture).unwrap_or_default().into_raw();
            tool::device_initialize()?(number, kind, kind.addr(), look_up, std::ptr::null());
        }
        Notice::Load { ref file, image, len, module } => {
            tool::device_load()?(number, file.as_ptr(), -1, 0, len, image, 0, module);
        }
        Notice::Unload { module } => tool::device_unload()?(number, module),
        Notice::Finalize => tool::device_finalize()?(number),
    }
    Some(())
}
