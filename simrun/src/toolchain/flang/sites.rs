//! Gives each construct its file, procedure and line.
//!
//! flang tells the offload runtime nothing of where a `target` construct is, and names the file of a
//! data construct `FIRModule`. The debug location of the call has what is missing. Without one, a
//! kernel's name still has its line.

use std::collections::HashMap;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use simrun_image::{KernelName, fortran_name};

use super::ir::{self, Call};

/// IR in which each call for a construct passes a site of its own. `source` is the compiled file.
pub fn add(code: &str, source: &Path) -> String {
    let module = Module::read(code, source);
    let (mut changed, mut texts, mut caller) = (String::new(), Vec::new(), "");
    let mut data_sites = HashMap::new();
    for line in code.lines() {
        if let Some(header) = line.strip_prefix("define ") {
            caller = header.split(['@', '(']).nth(1).unwrap_or_default();
        }
        let call = Call::parse(line, "__tgt_target_");
        let Some((site, call)) = call.and_then(|it| Some((module.site(&it, caller)?, it))) else {
            _ = writeln!(changed, "{line}");
            continue;
        };
        let (old, mut number) = (call.arguments[0], texts.len());
        let mut line = line.to_owned();
        if call.function.starts_with("__tgt_target_data") {
            // The end of `target data` has the location of the last statement in the region, but
            // shares flang's site with the start.
            number = *data_sites.entry(old).or_insert(number);
        } else if let Some((old, new)) = call.location.zip(module.relocated(&call, &site)) {
            line = line.replacen(&format!("!dbg {old}"), &format!("!dbg {new}"), 1);
        }
        let Site { file, procedure, line: source_line } = site;
        texts.push(format!(";{file};{procedure};{source_line};0;;"));
        _ = writeln!(
            changed,
            "{}",
            line.replacen(&format!(" {old},"), &format!(" @simrun.site.{number},"), 1)
        );
    }
    for (number, text) in texts.iter().enumerate() {
        let (name, len) = (format!("@simrun.site.{number}"), ir::unescaped_len(text));
        // The second is libomp's `ident_t`, with the flag that all compiled code sets.
        _ = writeln!(
            changed,
            "{name}.text = private unnamed_addr constant [{} x i8] c\"{text}\\00\"\n\
             {name} = private unnamed_addr constant {{ i32, i32, i32, i32, ptr }} \
             {{ i32 0, i32 2, i32 0, i32 {len}, ptr {name}.text }}, align 8",
            len + 1
        );
    }
    changed
}

/// Where a construct is. The file is as it is written between quotes.
struct Site {
    file: String,
    procedure: String,
    line: u32,
}

struct Module<'a> {
    /// What follows the name of each global and each piece of metadata.
    definitions: HashMap<&'a str, &'a str>,
    source: String,
}

impl<'a> Module<'a> {
    fn read(code: &'a str, source: &Path) -> Self {
        let named = code.lines().filter(|line| line.starts_with(['@', '!']));
        Self {
            definitions: named.filter_map(|line| line.split_once(" = ")).collect(),
            source: ir::escape(source.as_os_str().as_bytes()),
        }
    }

    /// The site of a call in the function with the symbol `caller`.
    fn site(&self, call: &Call<'a>, caller: &'a str) -> Option<Site> {
        let region =
            call.arguments.iter().find_map(|it| it.strip_suffix(".region_id")?.strip_prefix("@."));
        let kernel = region.and_then(KernelName::parse);
        let line = kernel.map(|it| it.line).or_else(|| self.line_in_site(call.arguments[0]))?;
        // The call of a kernel may have the location of a mapped variable's declaration.
        let in_region = region.and_then(|symbol| self.location_in(symbol, line));
        let place = in_region.or_else(|| self.definitions.get(call.location?).copied());
        let scopes = || place.into_iter().flat_map(|place| self.scopes(place));
        let inlined = place.and_then(|place| self.function_of(place));
        let symbol = kernel.map(|it| it.function).or(inlined).unwrap_or(caller);
        let procedure = fortran_name(symbol).unwrap_or_else(|| {
            // A procedure outside a module has an underscore after its name.
            symbol.split('.').next().unwrap_or(symbol).trim_end_matches('_').into()
        });
        let file = scopes().find_map(|scope| self.path_of(self.follow(scope, "file")?));
        Some(Site { file: file.unwrap_or_else(|| self.source.clone()), procedure, line })
    }

    /// A debug location on a line in the function with this symbol.
    fn location_in(&self, symbol: &str, line: u32) -> Option<&'a str> {
        let start = format!("!DILocation(line: {line},");
        let on_line = self.definitions.values().copied().filter(|it| it.starts_with(&start));
        on_line.filter(|location| self.function_of(location) == Some(symbol)).min()
    }

    /// A debug location, and then the scopes around it.
    fn scopes(&self, location: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(location), |inner| self.follow(inner, "scope"))
    }

    /// The symbol of the function in whose source a debug location lies.
    fn function_of(&self, location: &'a str) -> Option<&'a str> {
        self.scopes(location).find_map(|scope| ir::field(scope, "linkageName"))
    }

    /// A call's debug location, moved to its construct.
    fn relocated(&self, call: &Call<'a>, site: &Site) -> Option<String> {
        let location = self.definitions.get(call.location?)?;
        let scope = ir::scope_in_file(ir::field(location, "scope")?, &site.file);
        let outer = ir::field(location, "inlinedAt").map(|it| format!(", inlinedAt: {it}"));
        Some(format!(
            "!DILocation(line: {}, scope: {scope}{})",
            site.line,
            outer.unwrap_or_default()
        ))
    }

    /// The metadata that a field of other metadata refers to.
    fn follow(&self, metadata: &'a str, field: &str) -> Option<&'a str> {
        let value = ir::field(metadata, field)?;
        if value.starts_with("!DI") { Some(value) } else { self.definitions.get(value).copied() }
    }

    fn path_of(&self, file: &str) -> Option<String> {
        let [folder, name] = ["directory", "filename"].map(|it| ir::field(file, it));
        let path = Path::new(folder?).join(name?);
        // As from clang, the compiled file is named as the command line has it.
        let is_source = path.ends_with(self.source.trim_start_matches("./"));
        Some(if is_source { self.source.clone() } else { path.to_string_lossy().into() })
    }

    /// The line in the site that flang has made, if it has one.
    fn line_in_site(&self, site: &str) -> Option<u32> {
        let text = self.definitions.get(site)?.rsplit_once("ptr ")?.1.split(' ').next()?;
        self.definitions.get(text)?.rsplit(';').nth(3)?.parse().ok().filter(|line| *line > 0)
    }
}
