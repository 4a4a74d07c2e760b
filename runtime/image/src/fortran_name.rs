//! The symbols that Fortran compilers give to procedures and variables.

/// What a symbol of flang's or gfortran's stands for, such as `solver::step` for a module's procedure,
/// if it is such a symbol. Code that was outlined from a procedure gets that procedure's name.
///
/// flang writes `_Q`, and then each enclosing scope and the name itself after a capital letter that
/// says what it is. The names are in lower case.
pub fn fortran_name(symbol: &str) -> Option<String> {
    let symbol = symbol.split('.').next()?;
    if let Some((module, name)) = symbol.strip_prefix("__").and_then(|it| it.split_once("_MOD_")) {
        return Some(format!("{module}::{name}"));
    }
    let parts = symbol.strip_prefix("_Q").filter(|it| it.starts_with(char::is_uppercase))?;
    // The main program's own scope has no name, and a `block` construct has only a number.
    let is_name = |part: &&str| part.starts_with(|first: char| !first.is_ascii_digit());
    let names: Vec<_> = parts.split(char::is_uppercase).filter(is_name).collect();
    (!names.is_empty()).then(|| names.join("::"))
}

/// The same without its scopes, which is how a clause names a variable.
pub fn unqualified_fortran_name(symbol: &str) -> Option<String> {
    Some(fortran_name(symbol)?.rsplit("::").next()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scopes_are_joined_as_in_a_debugger() {
        for (symbol, name) in [
            ("_QQmain", "main"),
            ("_QMsolverPstep_2..omp_par.3", "solver::step_2"),
            ("_QMsolverSpartFstepPinner", "solver::part::step::inner"),
            ("_QFB1Etotal", "total"),
            ("__solver_MOD_step", "solver::step"),
        ] {
            assert_eq!(fortran_name(symbol).as_deref(), Some(name));
        }
        assert_eq!(["_Z1fv", "_Qsort", "main"].map(fortran_name), [None, None, None]);
    }
}
