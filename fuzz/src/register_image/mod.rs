//! A library's descriptor, entries and image: registered, loaded, bound, launched and unregistered.
//!
//! A fault must be an error that names the library, and a later library must still work.

mod inert;
mod input;
mod seeds;

use std::sync::{LazyLock, Mutex};

use inert::Inert;
use input::Input;
pub use seeds::seeds;
use simrun_core::*;
use simrun_image::EntryKind;
use simrun_plugin_api::{HostAddr, LaunchSize, Requirements};
use simrun_test_support::fake::{MANDATORY, construct};

const ORIGIN: &str = "/fuzzed.so";
const KEY: HostAddr = HostAddr(1);
/// The key and the region of the sound library.
const SOUND: HostAddr = HostAddr(usize::MAX);

static PLUGINS: LazyLock<Mutex<[Inert; 3]>> = LazyLock::new(|| Mutex::new(Inert::all()));
static SOUND_IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let flags = "-O1 -shared -fPIC -nostdlib -Wl,-z,noseparate-code";
    let library = simrun_test_support::build("clang-19", flags, "void kernel(void) {}");
    std::fs::read(library).expect("the compiler wrote it")
});

struct NamesTheLibrary;

impl Listener for NamesTheLibrary {
    fn event(&self, _event: &Event<'_>) {}

    fn warning(&self, warning: &Error) {
        assert_named(warning);
    }
}

fn assert_named(error: &Error) {
    assert!(error.to_string().contains(ORIGIN), "the library is not named: {error}");
}

/// Panics if the input breaks a promise.
pub fn run(bytes: &[u8]) {
    outcomes(bytes);
}

/// The outcome of the registration, and then of each launch on each device.
pub fn outcomes(bytes: &[u8]) -> Vec<Result<()>> {
    let Some(input) = Input::new(bytes) else { return Vec::new() };
    let plugins = simrun_sys::lock(&PLUGINS);
    let slots = plugins.iter().map(Inert::slot).collect();
    let sound_image = &*SOUND_IMAGE;
    crate::in_proportion(bytes, || {
        let runtime = Runtime::new(slots, MANDATORY, Box::new(NamesTheLibrary));
        // SAFETY: it is unregistered below.
        let library = unsafe { input.decode(ORIGIN) };
        let mut outcomes = vec![library.and_then(|library| runtime.register(KEY, library))];
        let entries = if outcomes[0].is_ok() { &input.entries[..] } else { &[] };

        let (mut regions, mut requirements) = (Vec::new(), Requirements::empty());
        for entry in entries {
            match entry.kind {
                EntryKind::Kernel if entry.address != SOUND.0 => regions.push(entry.address),
                EntryKind::Requires(bits) => requirements |= Requirements::from_bits_truncate(bits),
                _ => {}
            }
        }
        let kernel =
            Symbol { kind: SymbolKind::Kernel, name: "kernel".into(), host: SOUND, size: 0 };
        let sound = Library::new("sound".into(), vec![sound_image], vec![kernel], requirements);
        runtime.register(SOUND, sound).expect("its requirements are the same");

        let launch = |device: usize, region| {
            runtime.target(&construct(device as i64, &[]), region, LaunchSize::default()).map(drop)
        };
        let devices = runtime.device_count();
        for device in 0..devices {
            runtime.prepare(device as i64).expect("a bad image does not stop its device");
            outcomes.extend(regions.iter().map(|region| launch(device, HostAddr(*region))));
        }
        outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).for_each(assert_named);
        let is_shadowed = entries.iter().any(|entry| entry.address == SOUND.0);
        assert!(is_shadowed || launch(devices - 1, SOUND).is_ok(), "a sound image is unusable");

        runtime.unregister(SOUND);
        runtime.unregister(KEY);
        for device in 0..devices {
            runtime.visit_mappings(device as i64, |left| panic!("{left:?} outlives its image"));
        }
        outcomes
    })
}
