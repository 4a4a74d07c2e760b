//! The symbols that clang and flang give to kernels.

/// The start of every kernel's symbol.
pub const KERNEL_PREFIX: &str = "__omp_offloading_";

/// The parts of `__omp_offloading_DEVICE_FILE_FUNCTION_lLINE`, where the two numbers identify the
/// source file. A further `_COUNT` tells apart the regions on one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelName<'a> {
    /// The symbol from its function on. Unlike the two numbers, this is the same in every checkout.
    pub short: &'a str,
    /// The function that holds the target region, mangled if it is C++ or Fortran.
    pub function: &'a str,
    /// The line of the directive.
    pub line: u32,
}

impl<'a> KernelName<'a> {
    /// The parts of a symbol, if it is a kernel's.
    pub fn parse(symbol: &'a str) -> Option<Self> {
        let short = symbol.strip_prefix(KERNEL_PREFIX)?.splitn(3, '_').nth(2)?;
        let (function, rest) = short.rsplit_once("_l")?;
        Some(Self { short, function, line: rest.split('_').next()?.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_may_itself_look_like_a_line() {
        let name = KernelName::parse("__omp_offloading_fd01_2a_norm_l2_l15_1").unwrap();
        assert_eq!(name, KernelName { short: "norm_l2_l15_1", function: "norm_l2", line: 15 });
        assert_eq!(KernelName::parse("norm_l2"), None);
    }
}
