//! What is written can be read back, whatever becomes of the writer.

use simrun_events::{Event, EventFile, ReadError, Writer};

fn event(origin: &str) -> Event<'_> {
    Event::Unregistered { origin }
}

fn numbered(n: usize) -> String {
    format!("{n}{}", "x".repeat(n % 41))
}

fn texts(file: &EventFile) -> Vec<&str> {
    let text = |event| match event {
        Event::Unregistered { origin } => origin,
        other => panic!("nobody wrote {other:?}"),
    };
    file.records().map(|record| text(record.unwrap().event)).collect()
}

#[test]
fn records_of_many_threads_come_back_whole_and_in_order_of_time() {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::new(folder.path());
    let write = || (0..30_000).for_each(|n| writer.write(&event(&numbered(n))));
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(write)));

    let files = EventFile::read_all(folder.path()).unwrap();
    let (mut next, mut time) = (std::collections::HashMap::new(), 0);
    for record in files[0].records().map(Result::unwrap) {
        let expected = next.entry(record.thread).or_insert(0);
        assert_eq!(record.event, event(&numbered(*expected)));
        assert!(std::mem::replace(&mut time, record.time) <= record.time);
        *expected += 1;
    }
    assert_eq!(next.into_values().collect::<Vec<_>>(), [30_000; 3]);
}

#[test]
fn a_forked_child_that_is_killed_leaves_a_complete_file_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::new(folder.path());
    writer.write(&event("before"));
    // SAFETY: the child only writes and dies.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            writer.write(&event("child"));
            libc::raise(libc::SIGKILL);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    writer.write(&event("after"));
    let files = EventFile::read_all(folder.path()).unwrap();
    let found: Vec<_> = files.iter().map(texts).collect();
    assert_eq!(found, [vec!["before", "after"], vec!["child"]]);
}

#[test]
fn writers_with_one_process_id_keep_their_files() {
    let folder = tempfile::tempdir().unwrap();
    for text in ["first", "second"] {
        Writer::new(folder.path()).write(&event(text));
    }
    let files = EventFile::read_all(folder.path()).unwrap();
    assert_eq!(files.iter().flat_map(texts).collect::<Vec<_>>(), ["first", "second"]);
}

#[test]
fn an_incomplete_or_foreign_file_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    Writer::new(folder.path()).write(&event(&"x".repeat(2 << 20)));
    let files = EventFile::read_all(folder.path()).unwrap();
    assert!(matches!(files[0].records().next(), Some(Err(ReadError::CutShort))));
    std::fs::write(folder.path().join("empty.events"), []).unwrap();
    assert_eq!(EventFile::read_all(folder.path()).unwrap().len(), 1);
    std::fs::write(folder.path().join("foreign.events"), [1, 0, 0, 0, 99]).unwrap();
    assert!(matches!(EventFile::read_all(folder.path()), Err(ReadError::Version(99))));
}

#[test]
fn a_report_with_only_the_first_keys_of_its_version_still_opens() {
    let text = r#"{"version": 1, "findings": [{"kind": "out-of-bounds", "message": "m", "file": "a.c",
        "line": 5, "column": 3, "device": 0, "kernel": "k", "construct": {"file": "a.c", "line": 4},
        "variable": {"name": "a[0:2]", "bytes": 8, "mapped_at": null}, "other": null,
        "stack": [{"function": "main", "file": "a.c", "line": 5, "column": 3, "object": "a", "on_device": true}],
        "notes": [], "help": null, "pids": [7], "rendered": "r"}],
        "mappings_at_exit": [{"pid": 7, "device": 0, "name": "b", "bytes": 4, "mapped_at": null}],
        "processes": [{"pid": 7, "started": 1, "rank": null}]}"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let report = simrun_events::findings::Report::read(file.path()).unwrap();
    assert!(report.complete);
    assert_eq!((report.findings[0].line, report.mappings_at_exit[0].variable.bytes), (Some(5), 4));
}
