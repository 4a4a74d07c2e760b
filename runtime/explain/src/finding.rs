//! Puts a raw finding in the terms of the user's source.

use simrun_events::findings::{Finding, RawFinding, SourceFrame, SourcePlace, Variable};

use simrun_image::{KERNEL_PREFIX, KernelName};

use crate::place::{innermost_place, locate};
use crate::source::{Source, root};
use crate::symbols::{Symbols, demangle};
use crate::uses::Use;
use crate::{advice, gpu, race};

/// What follows a function's name in the names of the regions that clang and GCC outline from it.
const OUTLINED: [&str; 5] =
    ["..omp_par", ".omp_outlined", "_$_omp_outlined", "_omp_outlined", gpu::GCC_OUTLINED];

pub fn of(mut raw: RawFinding, pid: u32, symbols: &mut Symbols) -> Finding {
    let callers = symbols.stack(&raw.callers);
    let mut stack = gpu::stack(&raw.source_stack, &callers);
    stack.extend(symbols.stack(&raw.stack));
    let kernel = stack.iter().find_map(|frame| kernel_name(frame.function.as_deref()?));
    // When kernels run side by side on a device, any of their threads may be the one that reports.
    if let Some((kernel, launched)) = kernel.as_ref().zip(raw.launched.as_ref())
        && !kernel.starts_with(launched)
    {
        let file = stack.iter().rev().find_map(|frame| frame.file.clone());
        raw.construct = file
            .zip(KernelName::parse(kernel))
            .map(|(file, name)| SourcePlace { file, line: name.line });
        (raw.callers, raw.host_pointers) = Default::default();
    }
    let callers = if raw.callers.is_empty() { Vec::new() } else { callers };
    let other_stack = (raw.other.as_ref())
        .map(|it| [gpu::stack(&it.source_stack, &callers), symbols.stack(&it.stack)].concat());
    let all = || stack.iter().chain(&callers);
    let located = |place: &Option<SourcePlace>| place.as_ref().map(|place| locate(place, all()));

    // GCC tells nobody which construct is running. It is the line from which the host called libgomp.
    let gcc_kernel = gpu::gcc_kernel(&raw.source_stack);
    let caller = || Some(innermost_place(&callers).filter(|_| gcc_kernel.is_some())?.0);
    let construct = located(&raw.construct).or_else(caller);
    let other = (other_stack.as_deref().and_then(innermost_place).map(|(place, _)| place))
        .or_else(|| located(&raw.other.as_ref()?.construct));
    let mut variable = raw.variable.clone().and_then(gpu::in_terms_of_source);
    let mut mapping_stack = symbols.stack(&raw.mapped_by);
    if let Some(variable) = &mut variable {
        let mapped_by = innermost_place(&mapping_stack).map(|(place, _)| place);
        let whole_path = |place| locate(place, all().chain(&mapping_stack));
        variable.mapped_at = variable.mapped_at.as_ref().map(whole_path).or(mapped_by);
        let symbol = || symbols.variable_at(raw.host_data.as_ref()?, variable.bytes);
        variable.name = variable.name.take().or_else(symbol);
    }
    // While the function that has mapped the data is running, the place of its construct says it all.
    if mapping_stack.first().is_some_and(|mapper| all().any(|it| it.function == mapper.function)) {
        mapping_stack.clear();
    }
    let without_column = |place: Option<&SourcePlace>| Some((place?.clone(), None));
    let (place, column) = (only_write(&raw, construct.as_ref(), variable.as_ref()))
        .or(innermost_place(&stack))
        .or(without_column(construct.as_ref()))
        .or(innermost_place(&callers).filter(|_| stack.is_empty()))
        .or(without_column(
            other.as_ref().or(variable.as_ref().and_then(|it| it.mapped_at.as_ref())),
        ))
        .unzip();
    let mut finding = Finding {
        kind: raw.kind,
        message: raw.message.clone(),
        line: place.as_ref().map(|place| place.line),
        file: place.map(|place| place.file),
        column: column.flatten(),
        device: raw.device,
        kernel: kernel.or(gcc_kernel),
        construct,
        variable,
        mapping_stack: tidy(mapping_stack.into_iter()),
        other,
        is_within_kernel: raw.kernel_race.is_some(),
        stack: tidy(all().cloned()),
        notes: raw.notes.clone(),
        help: None,
        pids: vec![pid],
        rendered: String::new(),
    };
    finding.help = raw.help.clone().or_else(|| advice::fix(&finding, &raw, symbols));
    if finding.is_within_kernel {
        race::explain(&mut finding, &raw);
        if let Some(name) = finding.variable.as_ref().and_then(|it| it.name.as_ref()) {
            finding.message = finding.message.replace("the same data", &format!("`{name}`"));
        }
    }
    if raw.is_endless_loop {
        advice::explain_loop(&mut finding, &raw);
    }
    finding
}

/// A damaged canary does not show which statement wrote to it. That is plain if the kernel's source has
/// just one statement that writes to the data, and hands the data to nobody else.
fn only_write(
    raw: &RawFinding,
    construct: Option<&SourcePlace>,
    variable: Option<&Variable>,
) -> Option<(SourcePlace, Option<u32>)> {
    let SourcePlace { file, line } =
        construct.filter(|_| raw.is_damaged_canary && !raw.stack.is_empty())?;
    let (source, name) = (Source::read(file)?, root(variable?.name.as_ref()?));
    let uses = source.uses(name, source.target_region(*line)?);
    let is_handed_on = |it: &Use| it.is_whole() || source.text(it.target.start - 1) == "&";
    let [write] = uses.iter().filter(|it| it.writes() || is_handed_on(it)).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let token = &source.tokens[write.target.start];
    write
        .writes()
        .then(|| (SourcePlace { file: file.clone(), line: token.lines.start }, Some(token.column)))
}

/// The symbol of the kernel that a function is, or that it was outlined from.
fn kernel_name(function: &str) -> Option<String> {
    // PTX allows no dot in a name, so code for NVIDIA has `_$_` or `_` before `omp_outlined`.
    let name = function.split(['.', '$']).next()?.split("_omp_outlined").next()?;
    let name = name.trim_end_matches('_').trim_end_matches("_debug");
    name.starts_with(KERNEL_PREFIX).then(|| name.to_owned())
}

/// "the target region in `main` at line 12", for the symbol of that kernel.
pub fn describe_kernel(symbol: &str) -> Option<String> {
    let KernelName { function, line, .. } = KernelName::parse(symbol)?;
    let function = demangle(function);
    Some(format!("the target region in `{function}` at line {line}"))
}

/// Gives outlined code the name of the function that it was written in, and shows each once.
fn tidy(stack: impl Iterator<Item = SourceFrame>) -> Vec<SourceFrame> {
    let rename = |mut frame: SourceFrame| {
        let name = frame.function.as_deref().unwrap_or_default();
        let region = kernel_name(name).and_then(|kernel| describe_kernel(&kernel));
        let outlined = OUTLINED.iter().find_map(|mark| name.split_once(mark));
        let outlined = outlined.map(|(function, _)| demangle(function));
        let better = region.or(outlined).filter(|name| !name.is_empty());
        frame.is_outlined = better.is_some();
        frame.function = better.or(frame.function);
        if frame.file.as_deref().is_some_and(crate::source::is_fortran_file) {
            // The symbol of a procedure outside a module has an underscore after its name.
            frame.function =
                frame.function.map(|it| it.trim_end_matches('_').replace("_` at", "` at"));
        }
        frame
    };
    let mut frames: Vec<_> = stack.map(rename).collect();
    frames.dedup_by(|outer, inner| {
        outer.function == inner.function && (outer.is_outlined || outer.line == inner.line)
    });
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_named_by_its_function_and_line() {
        let outlined = "__omp_offloading_fe01_2a__Z8sum_lazyPi_l12_debug__.omp_outlined";
        let described = describe_kernel(&kernel_name(outlined).unwrap());
        assert_eq!(described.unwrap(), "the target region in `sum_lazy(int*)` at line 12");
    }
}
