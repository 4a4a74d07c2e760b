//! The driver's numbers and functions, against NVIDIA's own header.

use simrun_gpu_driver::{cuda, signatures};
use simrun_test_support::cuda::assert_of_header;

/// The macro makes the header declare the older versions of its functions too.
const PRELUDE: &str = "#define __CUDA_API_VERSION_INTERNAL
template <unsigned long...> struct Sizes;
template <class Result, class... Parameters>
Sizes<sizeof(Parameters)...> *sizes(Result (*)(Parameters...));";

#[test]
fn every_constant_and_signature_matches_cuda_h() {
    let constant =
        |(name, value): &(&str, u32)| format!("{} == {value}", name.trim_end_matches('\0'));
    let mut facts: Vec<_> = cuda::GROUPS.concat().iter().map(constant).collect();
    for (name, sizes) in signatures().into_iter().filter(|(name, _)| name.starts_with("cu")) {
        let sizes = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        facts.push(format!("__is_same(decltype(sizes(&{name})), Sizes<{sizes}> *)"));
    }
    assert_of_header(PRELUDE, &facts);
}
