//! Turns all that `raw` declares into C++ assertions about NVIDIA's real header, and compiles them.

use std::mem::offset_of;

use simrun_test_support::cuda::assert_of_header;

use super::*;

/// Spells a Rust parameter type in C++.
fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("{} const *", c_type(target));
    }
    let name = rust.trim_start_matches("c_").replace("usize", "size_t");
    name.strip_prefix('u').map_or(name.clone(), |signed| format!("unsigned {signed}"))
}

fn copy_layout() -> Vec<String> {
    macro_rules! offsets {
        ($type:ty: $($field:ident),*) => { [$((stringify!($field), offset_of!($type, $field))),*] };
    }
    let [ends @ .., width, height] = offsets!(CUDA_MEMCPY2D: src, dst, WidthInBytes, Height);
    let mut fields = Vec::from([width, height].map(|(name, at)| (name.to_owned(), at)));
    for (end, start) in ends {
        let members = offsets!(Memcpy2DEnd: XInBytes, Y, MemoryType, Host, Device, Array, Pitch);
        fields.extend(members.map(|(name, at)| (format!("{end}{name}"), start + at)));
    }
    let offsets =
        fields.iter().map(|(name, at)| format!("offsetof(CUDA_MEMCPY2D, {name}) == {at}"));
    offsets.chain([format!("sizeof(CUDA_MEMCPY2D) == {}", size_of::<CUDA_MEMCPY2D>())]).collect()
}

#[test]
fn every_declaration_matches_cuda_h() {
    let mut facts = copy_layout();
    facts.extend(TYPES.iter().map(|(name, size)| format!("sizeof({name}) == {size}")));
    facts.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    for (symbol, parameters) in Functions::SIGNATURES {
        let parameters: Vec<_> = parameters.iter().map(|rust| c_type(rust)).collect();
        facts.push(format!("__is_same(decltype({symbol}), CUresult({}))", parameters.join(", ")));
        // The header's plain name must stand for the version of the symbol that is looked up.
        facts.push(format!("same(SYMBOL({}), \"{symbol}\")", symbol.trim_end_matches("_v2")));
    }
    // The plugin and the driver each declare the functions that NVIDIA's driver lacks.
    for (name, parameters) in Extensions::SIGNATURES {
        let theirs = simrun_gpu_driver::signatures().into_iter().find(|(it, _)| it == name);
        assert_eq!(theirs.map(|(_, sizes)| sizes.len()), Some(parameters.len()), "{name}");
    }
    let prelude = "#define TEXT(name) #name\n#define SYMBOL(name) TEXT(name)\n\
        constexpr bool same(const char *a, const char *b) { return !__builtin_strcmp(a, b); }";
    assert_of_header(prelude, &facts);
}
