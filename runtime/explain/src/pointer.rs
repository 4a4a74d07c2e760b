//! Names the pointer that has led a kernel to host memory, and says how to map its data.
//!
//! The runtime has found the pointer by its value, and knows in which list item it lies. The debug
//! information says which member of that item it is.

use simrun_events::findings::{Frame, HostPointer, RawFinding, Within};
use simrun_image::{Step, Type, Types};

use crate::source::{Source, is_name};
use crate::spelling::{Language, line_of};
use crate::symbols::Symbols;

/// An object as the source could name it, with its type.
#[derive(Clone)]
struct Object<'a> {
    text: String,
    /// What goes between that and the name of a member.
    selector: &'static str,
    /// The same object as a list item.
    item: String,
    of: Type<'a>,
    /// Whether it is one of many, so that `text` has the index `i`.
    is_element: bool,
}

impl<'a> Object<'a> {
    fn named(text: String, of: Type<'a>, language: Language) -> Self {
        let selector = if language == Language::Fortran { "%" } else { "." };
        Self { item: text.clone(), text, selector, of, is_element: false }
    }

    fn member(&self, name: &str) -> String {
        format!("{}{}{name}", self.text, self.selector).replace("this->", "")
    }

    /// The one object that it points to.
    fn target(&self) -> Option<Self> {
        let of = self.of.inner().filter(|_| self.of.is_pointer())?;
        Some(Self { selector: "->", item: format!("{}[0:1]", self.text), of, ..self.clone() })
    }

    fn element(&self, index: &str, language: Language) -> Option<Self> {
        let text = format!("{}{}", self.text, language.subscript(index));
        Some(Self::named(text, self.of.inner()?, language))
    }
}

/// The objects on the way through a list item, such as `a`, `a.b` and `a.b->c`. If it ends in a section,
/// that is left out and its lower bound is given too.
fn objects_in<'a>(
    item: &Source,
    variable: impl FnOnce(&str) -> Option<Type<'a>>,
    language: Language,
) -> Option<(Vec<Object<'a>>, Option<String>)> {
    let root =
        (0..item.tokens.len()).find(|at| is_name(item.text(*at)) && item.text(at + 1) != "::")?;
    let mut objects =
        vec![Object::named(item.text(root).into(), variable(item.text(root))?, language)];
    let mut at = root + 1;
    loop {
        let (last, end) = (objects.last()?, item.skip(at));
        let next = match item.text(at) {
            selector @ ("." | "%" | "->") => {
                let (owner, name) = (
                    if selector == "->" { last.target()? } else { last.clone() },
                    item.text(at + 1),
                );
                at += 1;
                Object::named(owner.member(name), owner.of.member(name)?, language)
            }
            "[" | "(" => match item.texts(at + 1..end - 1).concat().split_once(':') {
                Some((first, _)) => return Some((objects, Some(first.into()))),
                None => last.element(&item.texts(at + 1..end - 1).concat(), language)?,
            },
            _ => return Some((objects, None)),
        };
        objects.push(next);
        at = item.skip(at);
    }
}

/// The object of a list item that holds a pointer, and the pointer's offset in it.
fn holder<'a>(
    (objects, first): (Vec<Object<'a>>, Option<String>),
    Within { offset, offset_from_base, len, is_behind_pointer }: Within,
    language: Language,
) -> Option<(Object<'a>, usize)> {
    let last = objects.last()?;
    if first.is_some() || is_behind_pointer {
        let size = last.of.inner()?.size().filter(|size| *size > 0)?;
        let object = match first.as_deref().unwrap_or_default() {
            _ if len > size => Object { is_element: true, ..last.element("i", language)? },
            "" | "0" if last.of.is_pointer() && !last.of.inner()?.is_pointer() => last.target()?,
            "" => last.element("0", language)?,
            first => last.element(first, language)?,
        };
        return Some((object, offset % size));
    }
    // The compiler may give a member's name to the whole struct, or the struct's name to a part of it.
    let all = || objects.iter().rev().flat_map(|it| [Some(it.clone()), it.target()]).flatten();
    let whole = all().find(|it| it.of.size() == Some(len)).map(|it| (it, offset));
    let is_larger =
        |it: &Object<'_>| !it.of.is_pointer() && it.of.size().is_some_and(|size| size > len);
    whole.or_else(|| Some((all().find(is_larger)?, offset_from_base)))
}

/// The advice for a kernel's access to host memory. There is none if no pointer can be named.
pub fn advice(raw: &RawFinding, symbols: &mut Symbols, language: Language) -> Option<String> {
    let caller =
        raw.callers.iter().find(|frame| !symbols.stack(std::slice::from_ref(frame)).is_empty());
    let types = caller.and_then(|frame| symbols.dwarf(frame)).map(Types::new);
    for pointer in &raw.host_pointers {
        let item = Source::new(&pointer.item, language == Language::Fortran);
        let instruction =
            caller.filter(|_| pointer.mapped_at.is_none()).map(|it: &Frame| it.offset as u64);
        let variable =
            |name: &str| types.as_ref()?.of_variable(name, instruction, pointer.declared_at);
        let objects = objects_in(&item, variable, language);
        let is_described = objects.is_some();
        let Some(within) = pointer.within else {
            // A number may happen to look like an address.
            if objects
                .is_some_and(|(objects, _)| objects.last().is_some_and(|it| !it.of.is_pointer()))
            {
                continue;
            }
            return Some(for_argument(pointer, language));
        };
        let Some((holder, offset)) = objects.and_then(|it| holder(it, within, language)) else {
            let (item, offset) = (&pointer.item, within.offset);
            let naming = if is_described { "" } else { " (with -g it may get a name)" };
            return Some(format!(
                "the pointer at byte {offset} of `{item}` leads to host memory{naming}: map the data that it points to as well"
            ));
        };
        if let Some(steps) = holder.of.pointer_at(offset) {
            return Some(for_member(pointer, &holder, &steps, language));
        }
    }
    None
}

/// The clause that maps a pointer's data under some name.
fn clause(section: &str, pointer: &HostPointer) -> String {
    format!("map({}{section})", if pointer.is_target_constant { "to: " } else { "" })
}

fn for_argument(pointer: &HostPointer, language: Language) -> String {
    let item = &pointer.item;
    let name = item.strip_suffix(']').and_then(|it| it.rsplit_once('[')).map_or(&**item, |it| it.0);
    let clause = clause(&language.section(name, "n"), pointer);
    match pointer.is_explicit {
        false => format!("`{name}` points to host memory: add `{clause}`"),
        true if name != item => {
            format!("`{item}` has no elements, so it maps nothing: correct its length")
        }
        true => format!(
            "`{name}` points to host memory: use `{clause}` in place of the clause that names it"
        ),
    }
}

fn for_member(
    pointer: &HostPointer,
    holder: &Object<'_>,
    steps: &[Step<'_>],
    language: Language,
) -> String {
    let mut object = holder.clone();
    for step in steps {
        let (name, text) = (
            &object.text,
            match step {
                Step::Element => format!("{}{}", object.text, language.subscript("i")),
                Step::Member(owner, member) if owner.is_closure() => {
                    return format!(
                        "the lambda `{}` has captured `{member}`, which leads to host memory: map that data with `target data` around the construct",
                        object.text
                    );
                }
                Step::Member(_, member) => object.member(member),
            },
        );
        // Only the standard library may start a name like this.
        if matches!(step, Step::Member(_, member) if member.starts_with("_M_") || member.starts_with("__"))
        {
            return format!(
                "`{name}` keeps its data in host memory, and no clause can attach that: take a plain pointer `p` to the data before the construct, add `map(p[0:n])`, and use `p` in the kernel"
            );
        }
        let is_element = object.is_element || matches!(step, Step::Element);
        object = Object { is_element, ..Object::named(text, object.of, language) };
    }
    let (name, item) = (&object.text, &pointer.item);
    let section = language.section(name, if pointer.is_target_mapped { "0" } else { "n" });
    let fault = match pointer.is_target_mapped {
        true => format!("`{name}` was not attached to the device's copy of its data"),
        false => format!("`{name}` points to host memory"),
    };
    let fix = match &pointer.mapped_at {
        _ if object.is_element => {
            let section = language.section(name, "n");
            let first =
                if pointer.was_present { String::new() } else { format!(", after `{item}`") };
            format!("map `{section}` for each `i` with `target enter data`{first}")
        }
        Some(place) => format!("map `{section}` too where {} maps `{item}`", line_of(place, None)),
        None if steps.is_empty() && pointer.is_explicit && language != Language::Fortran => {
            format!(
                "`map({name})` copies only the pointer, so write `{}` in its place",
                clause(&section, pointer)
            )
        }
        // A pointer is attached only when one of the two is mapped anew, or a clause insists.
        None if pointer.was_present && pointer.is_target_mapped && !steps.is_empty() => {
            let section = language.section(name, "n");
            format!(
                "map that data as `{section}`, at a time when `{}` is mapped already",
                holder.item
            )
        }
        None if pointer.is_explicit || pointer.was_present || steps.is_empty() => {
            format!("add `{}`", clause(&section, pointer))
        }
        // A clause that names a member stops the compiler from mapping the rest of the object.
        None if pointer.is_target_constant => {
            format!("add `map({}) {}`", holder.item, clause(&section, pointer))
        }
        None => format!("add `map({}, {section})`", holder.item),
    };
    format!("{fault}: {fix}")
}
