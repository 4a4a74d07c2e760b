//! What libomp does to the process that it runs in.

use std::ffi::c_int;
use std::sync::OnceLock;

use crate::loader::SharedObject;

/// libomp's routines that describe the program's places.
struct Places {
    count: extern "C" fn() -> c_int,
    size: extern "C" fn(c_int) -> c_int,
    list: extern "C" fn(c_int, *mut c_int),
}

static PLACES: OnceLock<Option<Places>> = OnceLock::new();

/// Looks those routines up. That takes the dynamic loader's lock, so it cannot wait until a device
/// starts: a library's constructor may hold that lock while it waits for the same start.
pub fn find_places() {
    let in_library = |library: SharedObject| {
        // SAFETY: the types are those of omp.h.
        unsafe {
            Some(Places {
                count: library.function("omp_get_num_places")?,
                size: library.function("omp_get_place_num_procs")?,
                list: library.function("omp_get_place_proc_ids")?,
            })
        }
    };
    // A libomp that came with a library from `dlopen` is not among the global symbols.
    let by_name = || simrun_sys::libomp::NAMES.into_iter().find_map(SharedObject::loaded);
    PLACES.get_or_init(|| in_library(SharedObject::GLOBAL).or_else(|| in_library(by_name()?)));
}

/// The processors of all the program's OpenMP places, if it binds its threads. A process that one of
/// them starts would otherwise inherit that thread's place alone.
pub fn bound_processors() -> Option<Vec<usize>> {
    let binding = ["OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"];
    binding.iter().find_map(std::env::var_os)?;
    let places = PLACES.get()?.as_ref()?;
    let mut processors = Vec::new();
    for place in 0..(places.count)() {
        let mut members = vec![0; (places.size)(place) as usize];
        (places.list)(place, members.as_mut_ptr());
        processors.extend(members.into_iter().map(|processor| processor as usize));
    }
    (!processors.is_empty()).then_some(processors)
}
