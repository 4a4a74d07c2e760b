//! A finding as text, in the manner of rustc's errors.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use simrun_events::findings::{Finding, SourceFrame, SourcePlace, Variable};

use crate::finding::describe_kernel;
use crate::source::is_word;

/// A line of source to point at.
struct Mark {
    place: SourcePlace,
    column: Option<u32>,
    kind: AnnotationKind,
    label: String,
}

/// The text, with colours. `other` says what the other party did.
pub fn render(finding: &Finding, other: Option<&str>) -> String {
    let title = Level::ERROR.with_name("simrun: error").primary_title(&finding.message);
    let mut group = Group::with_title(title.id(finding.kind.to_string()));
    let marks = marks(finding, other);
    let mut notes = Vec::new();
    let mut files: Vec<&str> = Vec::new();
    for file in marks.iter().map(|mark| &*mark.place.file) {
        if files.contains(&file) {
            continue;
        }
        files.push(file);
        let source = String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned();
        let in_file = || marks.iter().filter(|mark| mark.place.file == file);
        let annotate = |mark: &Mark| {
            let label = Some(mark.label.clone()).filter(|label| !label.is_empty());
            Some(mark.kind.span(span(&source, mark)?).label(label))
        };
        if let Some(annotations) = in_file().map(annotate).collect::<Option<Vec<_>>>() {
            group =
                group.element(Snippet::source(source).path(short(file)).annotations(annotations));
            continue;
        }
        // The source has moved or changed since the build.
        for Mark { place, kind, label, .. } in in_file() {
            if *kind == AnnotationKind::Primary {
                group = group.element(Origin::path(short(file)).line(place.line as usize));
            }
            if !label.is_empty() {
                notes.push(format!("{}:{}: {label}", short(file), place.line));
            }
        }
    }
    notes.extend(self::notes(finding));
    let mut helps = Vec::from_iter(finding.help.clone());
    if finding.file.is_none() {
        helps.push("compile with -g to see source lines and variable names".into());
    }
    group = group
        .elements(notes.into_iter().map(|note| Level::NOTE.message(clean(&note))))
        .elements(helps.into_iter().map(|help| Level::HELP.message(clean(&help))));
    Renderer::styled().render(&[group])
}

/// Names come from the user's files, and must not steer the terminal.
fn clean(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', "\u{fffd}")
}

fn marks(finding: &Finding, other: Option<&str>) -> Vec<Mark> {
    let mut marks: Vec<Mark> = Vec::new();
    if let Some((file, line)) = finding.file.clone().zip(finding.line) {
        let (place, kind) = (SourcePlace { file, line }, AnnotationKind::Primary);
        marks.push(Mark { place, column: finding.column, kind, label: String::new() });
    }
    let mapping = finding.variable.as_ref().and_then(|variable| {
        let name = variable.name.as_ref().map_or("the data".into(), |name| format!("`{name}`"));
        Some((
            variable.mapped_at.as_ref()?,
            format!("{name} is mapped here: {} bytes", variable.bytes),
        ))
    });
    let device = finding.device.map(|device| format!(", on device {device}")).unwrap_or_default();
    let construct = finding.construct.as_ref().map(|at| (at, format!("in this construct{device}")));
    let other = finding.other.as_ref().zip(other.map(String::from));
    for (place, label) in [other, mapping, construct].into_iter().flatten() {
        match marks.iter_mut().find(|mark| mark.place == *place) {
            Some(mark) if mark.label.is_empty() => mark.label = label,
            Some(_) => {}
            None => {
                let kind = AnnotationKind::Context;
                marks.push(Mark { place: place.clone(), column: None, kind, label });
            }
        }
    }
    marks
}

/// The code on a mark's line, from the start of the word at its column to the statement's end.
fn span(source: &str, mark: &Mark) -> Option<Range<usize>> {
    let line = source.lines().nth((mark.place.line as usize).checked_sub(1)?)?;
    let start = line.as_ptr().addr() - source.as_ptr().addr();
    let code = line.split("//").next().unwrap_or(line).trim_end();
    let indent = code.len() - code.trim_start().len();
    // A store's column is that of its `=`, which says less than the whole statement.
    let column = mark.column.map(|column| column as usize - 1);
    let at_word = column.filter(|at| code.get(*at..).is_some_and(|rest| rest.starts_with(is_word)));
    Some(start + at_word.unwrap_or(indent)..start + code.len())
}

fn notes(finding: &Finding) -> Vec<String> {
    let mut notes = finding.notes.clone();
    let is_sized = |it: &&Variable| it.mapped_at.is_none() && it.bytes > 0;
    if let Some(variable) = finding.variable.as_ref().filter(is_sized) {
        let name = variable.name.as_ref().map_or("the data".into(), |name| format!("`{name}`"));
        notes.push(format!("{name} has {} bytes", variable.bytes));
    }
    if let Some(kernel) = finding.kernel.as_ref().filter(|_| finding.file.is_none()) {
        let region = describe_kernel(kernel).map(|it| format!(", {it}")).unwrap_or_default();
        notes.push(format!("the kernel is {kernel}{region}"));
    }
    let stacks =
        [("the stack", &finding.stack), ("the stack when it was mapped", &finding.mapping_stack)];
    for (title, stack) in stacks.into_iter().filter(|(_, stack)| !stack.is_empty()) {
        let frames = stack.iter().map(|frame| format!("\n  {}", describe_frame(frame)));
        notes.push(format!("{title}:{}", frames.collect::<String>()));
    }
    notes
}

fn describe_frame(frame: &SourceFrame) -> String {
    let function = frame.function.as_deref().unwrap_or("an unnamed function");
    match frame.file.as_ref().zip(frame.line) {
        Some((file, line)) => format!("{}:{line}: {function}", short(file)),
        None if frame.object.is_empty() => function.into(),
        None => format!("{}: {function}", short(&frame.object)),
    }
}

/// A path from the current folder, if it lies below that.
fn short(path: &str) -> String {
    let folder = std::env::current_dir().unwrap_or_default();
    let path = std::path::Path::new(path);
    path.strip_prefix(folder).unwrap_or(path).display().to_string()
}
