use std::mem::offset_of;
use std::path::Path;

use super::*;
use crate::*;

struct Echo;

impl Plugin for Echo {
    fn recognises(&self, image: &[u8]) -> bool {
        image == b"echo"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo { name: "Écho".into(), memory: 7, ..DeviceInfo::default() }])
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        index + image.len() as u32
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        assert_eq!(index, 0, "a planted panic");
        Err(Error::injected(ErrorKind::Lost, format!("{:#x}", requirements.bits())))
    }
}

export_plugin!(Echo);

fn open(change: impl FnOnce(&mut Table)) -> std::result::Result<LoadedPlugin, OpenError> {
    // SAFETY: the exported table is static, and its copy keeps the same functions or none.
    unsafe {
        let mut table = *simrun_plugin_table();
        change(&mut table);
        LoadedPlugin::from_table(&table)
    }
}

#[test]
fn values_and_errors_cross_the_table() {
    let plugin = open(|_| ()).unwrap();
    assert!(plugin.recognises(b"echo") && !plugin.recognises(b""));
    assert_eq!(plugin.devices(), Echo.devices());
    assert_eq!(plugin.rank_image(2, b"abc"), 5);
    let error = plugin.start(0, Requirements::UNIFIED_SHARED_MEMORY).err();
    assert_eq!(error, Some(Error::injected(ErrorKind::Lost, "0x8")));
}

#[test]
fn a_panic_becomes_an_error() {
    let error = open(|_| ()).unwrap().start(1, Requirements::empty()).err().unwrap();
    assert!(error.message.contains("panicked"));
}

#[test]
fn another_version_is_refused() {
    assert_eq!(open(|table| table.version = 0).err(), Some(OpenError::Version(0)));
}

#[test]
fn a_table_may_end_before_its_optional_functions_only() {
    assert!(open(|table| table.size = offset_of!(Table, set_indirect_calls) as u32).is_ok());
    let cut_short = open(|table| table.size = offset_of!(Table, sync) as u32);
    assert_eq!(cut_short.err(), Some(OpenError::Incomplete("sync")));
}

#[test]
fn other_files_are_refused_with_the_cause() {
    // SAFETY: one file does not exist, and the other is the C maths library.
    let [missing, other] = ["/no/such/plugin.so", "libm.so.6"]
        .map(|path| unsafe { LoadedPlugin::open(Path::new(path)) });
    assert!(missing.err().unwrap().to_string().contains("No such file"));
    assert_eq!(other.err(), Some(OpenError::NotAPlugin));
}
