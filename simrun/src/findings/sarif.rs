//! Findings in the Static Analysis Results Interchange Format (SARIF), version 2.1.0.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde_json::{Value, json};
use simrun_events::findings::{Finding, Kind, Report, SourceFrame, SourcePlace};
use strum::EnumMessage;
use xxhash_rust::xxh3::xxh3_64;

use super::repository::Repository;

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";

/// The name by which relative paths refer to the root of the repository.
const ROOT: &str = "SRCROOT";

/// The whole file.
pub fn log(report: &Report) -> Value {
    let repository = Repository::of(&report.findings);
    let mut occurrences = HashMap::new();
    let mut results: Vec<_> = report.findings.iter().collect();
    // Threads and processes report in any order, and the fingerprints must not depend on it.
    results.sort_by_key(|finding| (&finding.file, finding.line, finding.column));
    let results = results.into_iter().map(|finding| {
        let hash = fingerprint(finding, &repository);
        let occurrence = occurrences.entry(hash).and_modify(|count| *count += 1).or_insert(1);
        result(finding, &format!("{hash:016x}:{occurrence}"), &repository)
    });
    let mut log = json!({
        "$schema": SCHEMA,
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": {
                "name": "Simrun",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": Kind::NAMES.iter().flat_map(|name| name.parse()).map(rule).collect::<Value>(),
            }},
            "originalUriBaseIds": { ROOT: { "uri": uri(&repository.root().join("")) } },
            "invocations": [{ "executionSuccessful": report.complete }],
            "results": results.collect::<Value>(),
        }],
    });
    remove_nulls(&mut log);
    log
}

fn rule(kind: Kind) -> Value {
    let description = message(kind.get_documentation().unwrap_or_default());
    json!({
        "id": kind,
        "shortDescription": description,
        "fullDescription": description,
        "help": message("Simrun's manual explains each kind and its fix in findings.md."),
        "defaultConfiguration": { "level": "error" },
    })
}

fn result(finding: &Finding, fingerprint: &str, repository: &Repository) -> Value {
    let Finding { kind, file, line, column, stack, variable, .. } = finding;
    // GitHub refuses a result that has no file. Without debug information, the executable is the file.
    let object = stack.iter().map(|frame| &frame.object).find(|object| !object.is_empty());
    let place = file.as_ref().or(object).map(|file| physical(file, *line, *column, repository));
    let related = [
        ("the construct", finding.construct.as_ref()),
        ("the data is mapped here", variable.as_ref().and_then(|it| it.mapped_at.as_ref())),
        ("the other access", finding.other.as_ref()),
    ];
    let related = related.into_iter().zip(1..).filter_map(|((label, place), id)| {
        let SourcePlace { file, line } = place?;
        let place = physical(file, Some(*line), None, repository);
        Some(json!({ "id": id, "physicalLocation": place, "message": message(label) }))
    });
    let frames: Value = stack.iter().map(|it| frame(it, repository)).collect();
    json!({
        "ruleId": kind,
        "ruleIndex": *kind as usize,
        "level": "error",
        "message": message(&super::summary(finding)),
        "locations": place.map(|place| json!([{ "physicalLocation": place }])),
        "relatedLocations": related.collect::<Value>(),
        "stacks": (!stack.is_empty()).then(|| json!([{ "frames": frames }])),
        "partialFingerprints": { "simrun/v1": fingerprint },
    })
}

fn frame(frame: &SourceFrame, repository: &Repository) -> Value {
    let SourceFrame { function, file, line, column, object, .. } = frame;
    json!({
        "module": simrun_events::file_name(object),
        "location": {
            "physicalLocation": file.as_ref().map(|file| physical(file, *line, *column, repository)),
            "logicalLocations": function.as_ref().map(|name| json!([{ "name": name, "kind": "function" }])),
        },
    })
}

fn physical(file: &str, line: Option<u32>, column: Option<u32>, repository: &Repository) -> Value {
    let path = repository.path_of(file);
    // Debug information has 0 for a line or a column that is not known.
    let [line, column] = [line, column].map(|number| number.filter(|number| *number > 0));
    json!({
        "artifactLocation": { "uri": uri(&path), "uriBaseId": path.is_relative().then_some(ROOT) },
        "region": line.map(|line| json!({ "startLine": line, "startColumn": column })),
    })
}

fn uri(path: &Path) -> String {
    let encode = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let encoded: String = path.as_os_str().as_bytes().iter().map(encode).collect();
    if path.is_absolute() { format!("file://{encoded}") } else { encoded }
}

/// In a message, a single brace would start a placeholder.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

/// Identifies a finding from one commit to the next. It has the text of the line in place of its
/// number, so it stays the same when code is added above, and it has no address or absolute path.
fn fingerprint(finding: &Finding, repository: &Repository) -> u64 {
    let path = finding.file.as_ref().map(|file| repository.path_of(file));
    let statement = || {
        let source = std::fs::read(repository.root().join(path.as_ref()?)).ok()?;
        let line = source.split(|byte| *byte == b'\n').nth(finding.line?.checked_sub(1)? as _)?;
        Some(String::from_utf8_lossy(line).split_whitespace().collect::<String>())
    };
    let file = path.as_deref().and_then(|path| match path.is_relative() {
        true => path.to_str(),
        false => path.file_name()?.to_str(),
    });
    // The name of a target region ends in the number of its line.
    let function = finding.stack.iter().find_map(|frame| frame.function.as_deref());
    let function = function.map(|name| name.split(" at line ").next());
    let variable = finding.variable.as_ref().and_then(|variable| variable.name.as_ref());
    xxh3_64(json!([finding.kind, file, statement(), function, variable]).to_string().as_bytes())
}

/// SARIF leaves out what is not known.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}
