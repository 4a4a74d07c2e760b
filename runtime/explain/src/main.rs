//! Turns a raw finding into a finding: finds its source lines and prints it. The runtime
//! starts it for each, and so stays free of DWARF and of rendering.
//!
//! It reads a [`Request`] on standard input, and answers with a [`Verdict`].

mod advice;
mod finding;
mod gpu;
mod harmless;
mod machine_code;
mod place;
mod pointer;
mod race;
mod render;
mod scalar;
mod source;
mod spelling;
mod symbols;
mod uses;

use std::io;
use std::os::unix::process::parent_id;
use std::process::ExitCode;

use simrun_events::findings::{Key, Request, Suppressions, Verdict};

fn main() -> ExitCode {
    let Ok(request) = serde_json::from_reader(io::stdin().lock()) else {
        eprintln!("simrun-explain is a part of Simrun's runtime, and only that starts it");
        return ExitCode::from(2);
    };
    let _ = serde_json::to_writer(io::stdout().lock(), &judge(request));
    ExitCode::SUCCESS
}

fn judge(Request { raw, shown, has_known_cause, suppressions }: Request) -> Verdict {
    let mut symbols = symbols::Symbols::default();
    let is_suspicion = !raw.implicit_scalars.is_empty();
    let raw = match if is_suspicion { scalar::confirm(raw, &mut symbols) } else { Ok(raw) } {
        Ok(raw) => raw,
        Err(lines) => return Verdict::NoResult(lines),
    };
    if harmless::is_harmless_load(&raw, &mut symbols) || race::may_be_atomic_read(&raw) {
        return Verdict::Harmless;
    }
    let other = raw.other.as_ref().map(|other| other.label.clone());
    let is_crash = raw.fails_operation;
    let mut finding = finding::of(raw, parent_id(), &mut symbols);
    match suppressions.map(|path| Suppressions::load(path.as_ref())) {
        Some(Ok(rules)) if rules.cover(&finding) => return Verdict::Suppressed(finding.variable),
        Some(Err(cause)) => anstream::eprintln!("simrun: warning: {cause}"),
        _ => {}
    }
    // The checker may have shown the access that then crashed, and it has its own name for the data.
    let key = finding.key();
    let is_same = |it: &Key| it.place == key.place && (is_crash || it.variable == key.variable);
    // A line that is reached from another caller may be an accessor, which unrelated mistakes go through.
    let is_other_call =
        |it: &Key| it.line == key.line && it.variable == key.variable && it.place != key.place;
    if has_known_cause && !shown.iter().any(is_other_call) || shown.iter().any(is_same) {
        return Verdict::Repeat(Box::new(finding));
    }
    let styled = render::render(&finding, other.as_deref());
    finding.rendered = anstream::adapter::strip_str(&styled).to_string();
    let is_plain = anstream::AutoStream::choice(&io::stderr()) == anstream::ColorChoice::Never;
    let text = format!("{}\n\n", if is_plain { &finding.rendered } else { &styled });
    // One write, so that the findings of several processes do not interleave.
    let _ = io::Write::write_all(&mut io::stderr(), text.as_bytes());
    Verdict::New(Box::new(finding))
}
