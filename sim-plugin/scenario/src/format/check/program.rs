//! `[program]` and `[[library]]`.

use std::path::Path;

use super::{Result, existing};
use crate::format::error::Mistake;
use crate::format::values::{At, Word};
use crate::format::{Code, Library, MAX_LIBRARIES, Program, Source, file};

pub fn program(file: &file::File, folder: &Path) -> Result<Option<Program>> {
    let source = file.program.as_ref().and_then(|table| table.source.as_ref());
    if let Some(library) = file.library.first()
        && source.is_none_or(|source| folder.join(&source.0).is_dir())
    {
        return Err(Mistake::at(library, "a library needs a [program] whose `source` is a file"));
    }
    let Some(table) = &file.program else { return Ok(None) };
    let mut args = words(&table.args);
    let code = match (&table.source, &table.command, &table.flags) {
        (Some(_), Some(command), _) => {
            return Err(Mistake::at(command, "give `source` or `command`, not both"));
        }
        (None, _, Some(flags)) => {
            return Err(Mistake::at(flags, "`flags` are for the compiler, and need a `source`"));
        }
        (Some(source), None, flags) => Code::Source(Source {
            path: existing(source, folder)?,
            flags: flags.as_ref().map(|flags| words(flags)).unwrap_or_default(),
            libraries: libraries(&file.library, folder)?,
        }),
        (None, Some(command), None) => {
            let Some((name, first_args)) = command.split_first() else {
                return Err(Mistake::at(command, "`command` needs at least a program's name"));
            };
            args.splice(..0, words(first_args));
            Code::Command(name.0.clone())
        }
        (None, None, None)
            if args.is_empty() && table.timeout.is_none() && table.directory.is_none() =>
        {
            return Ok(None);
        }
        (None, None, None) => {
            return Err(Mistake::at(table, "the program needs a `source` or a `command`"));
        }
    };
    if let Some(timeout) = table.timeout.as_ref().filter(|timeout| timeout.0.is_zero()) {
        return Err(Mistake::at(timeout, "a time-out must be longer than 0"));
    }
    let directory = table.directory.as_ref().map(|path| existing(path, folder)).transpose()?;
    Ok(Some(Program { code, args, directory, timeout: table.timeout.as_ref().map(|time| time.0) }))
}

fn libraries(tables: &[At<file::Library>], folder: &Path) -> Result<Vec<Library>> {
    if let Some(extra) = tables.get(MAX_LIBRARIES) {
        return Err(Mistake::at(extra, format!("the limit is {MAX_LIBRARIES} libraries")));
    }
    let mut libraries = Vec::<Library>::new();
    for table in tables {
        let path = existing(&table.source, folder)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let (name, place) =
            table.name.as_ref().map_or((&*stem, &table.source), |name| (&name.0, name));
        let is_known = |name: &str| libraries.iter().any(|library| library.name == name);
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.+".contains(letter);
        if name.is_empty() || !name.chars().all(is_plain) {
            return Err(Mistake::at(place, "a library's `name` has letters, digits and `_-.+`"));
        }
        if is_known(name) {
            return Err(Mistake::at(place, format!("an earlier library has the `name` `{name}`")));
        }
        if let Some(need) = table.needs.iter().find(|need| !is_known(&need.0)) {
            let mistake = Mistake::at(need, format!("no earlier library is named `{}`", need.0));
            return Err(mistake.suggesting(&need.0, libraries.iter().map(|library| &*library.name)));
        }
        libraries.push(Library {
            name: name.to_owned(),
            flags: words(&table.flags),
            needs: table.needs.iter().map(|need| need.0.clone()).collect(),
            is_linked: table.link.as_ref().is_none_or(|link| link.0),
            path,
        });
    }
    Ok(libraries)
}

pub fn variable((key, value): (&At<String>, &Word)) -> Result<(String, String)> {
    let name: &str = key;
    // `simrun env` writes the name into a shell command.
    let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if !is_name {
        Err(Mistake::at(
            key,
            "a variable's name has letters, digits and `_`, and no digit comes first",
        ))
    } else if name == crate::config::VARIABLE {
        Err(Mistake::at(key, format!("`{name}` is made from [[device]] and [[fault]]")))
    } else {
        Ok((name.to_owned(), value.0.clone()))
    }
}

fn words(list: &[Word]) -> Vec<String> {
    list.iter().map(|word| word.0.clone()).collect()
}
