//! What simrun prints: its styles, and other programs' output made safe to show.

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const NEUTRAL: Style = AnsiColor::Yellow.on_default().bold();
pub const FAINT: Style = Style::new().dimmed();

/// Prints an error and its causes.
pub fn report_error(error: &anyhow::Error) {
    match error.downcast_ref::<simrun_scenario::Error>() {
        Some(report) => anstream::eprintln!("{report:#}"),
        None => anstream::eprintln!("simrun: {BAD}error:{BAD:#} {error:#}"),
    }
}

/// Prints a warning of simrun's own.
pub fn warn(message: impl std::fmt::Display) {
    anstream::eprintln!("simrun: {NEUTRAL}warning:{NEUTRAL:#} {message}");
}

/// Prints a remark on a run.
pub fn note(message: impl std::fmt::Display) {
    anstream::eprintln!("simrun: {FAINT}note:{FAINT:#} {message}");
}

/// The text without escape sequences, or characters that a terminal obeys or XML forbids.
pub fn printable(text: &str) -> String {
    let is_unsafe = |letter: char| {
        letter.is_control() && !matches!(letter, '\n' | '\t')
            || matches!(letter, '\u{fffe}' | '\u{ffff}')
    };
    // Line by line, or an escape sequence that never ends would swallow all that follows.
    let plain: String = text.split_inclusive('\n').map(without_escapes).collect();
    plain.replace(is_unsafe, "\u{fffd}")
}

fn without_escapes(line: &str) -> String {
    let end = if line.ends_with('\n') { "\n" } else { "" };
    format!("{}{end}", anstream::adapter::strip_str(line.trim_end_matches(['\r', '\n'])))
}

/// A program's output, each line after a margin with `label`, and the middle left out if it is long.
pub fn quoted(label: &str, output: &str) -> String {
    const LINES_AT_EACH_END: usize = 15;
    let lines: Vec<&str> = output.lines().collect();
    let hidden = lines.len().saturating_sub(2 * LINES_AT_EACH_END);
    let note = format!("[{hidden} lines left out]");
    let shown = match hidden {
        0 | 1 => lines,
        _ => [&lines[..LINES_AT_EACH_END], &[&note], &lines[LINES_AT_EACH_END + hidden..]].concat(),
    };
    shown.iter().map(|line| format!("    {FAINT}{label} |{FAINT:#} {line}\n")).collect()
}

/// `1 test`, `2 tests`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A bar on standard error, if that is a terminal.
pub fn progress(count: usize, nouns: &str) -> anyhow::Result<ProgressBar> {
    let template = format!("{{bar:30}} {{pos}}/{{len}} {nouns}, {{elapsed}}");
    let bar = ProgressBar::new(count as u64).with_style(ProgressStyle::with_template(&template)?);
    bar.tick();
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
