//! The numbers of `cuda.h`, under its names less their prefixes. A test checks them against the header.

use std::ffi::CStr;

/// Success, or a `CUresult` other than zero.
pub type Outcome<T = ()> = Result<T, u32>;

/// Declares groups of constants, each as a module, and lists their full names for the test.
macro_rules! constants {
    ($($module:ident = $prefix:literal { $($name:ident = $value:literal,)* })*) => {
        $(
            #[doc = concat!("The constants whose names start with `", $prefix, "`.")]
            pub mod $module {
                $(#[doc = concat!("`", $prefix, stringify!($name), "`")] pub const $name: u32 = $value;)*

                /// The full name of each, with a zero at its end, and its value.
                pub const ALL: &[(&str, u32)] = &[$((concat!($prefix, stringify!($name), "\0"), $value)),*];
            }
        )*

        /// The `ALL` of each group.
        pub const GROUPS: &[&[(&str, u32)]] = &[$($module::ALL),*];
    };
}

constants! {
    status = "CUDA_ERROR_" {
        INVALID_VALUE = 1,
        OUT_OF_MEMORY = 2,
        NOT_INITIALIZED = 3,
        DEINITIALIZED = 4,
        NO_DEVICE = 100,
        INVALID_DEVICE = 101,
        INVALID_IMAGE = 200,
        INVALID_CONTEXT = 201,
        NO_BINARY_FOR_GPU = 209,
        ECC_UNCORRECTABLE = 214,
        UNSUPPORTED_LIMIT = 215,
        PEER_ACCESS_UNSUPPORTED = 217,
        INVALID_PTX = 218,
        FILE_NOT_FOUND = 301,
        OPERATING_SYSTEM = 304,
        INVALID_HANDLE = 400,
        NOT_FOUND = 500,
        NOT_READY = 600,
        ILLEGAL_ADDRESS = 700,
        LAUNCH_TIMEOUT = 702,
        PEER_ACCESS_ALREADY_ENABLED = 704,
        ASSERT = 710,
        HOST_MEMORY_ALREADY_REGISTERED = 712,
        HOST_MEMORY_NOT_REGISTERED = 713,
        MISALIGNED_ADDRESS = 716,
        LAUNCH_FAILED = 719,
        NOT_PERMITTED = 800,
    }
    attribute = "CU_DEVICE_ATTRIBUTE_" {
        MAX_THREADS_PER_BLOCK = 1,
        MAX_BLOCK_DIM_X = 2,
        MAX_BLOCK_DIM_Y = 3,
        MAX_BLOCK_DIM_Z = 4,
        MAX_GRID_DIM_X = 5,
        MAX_GRID_DIM_Y = 6,
        MAX_GRID_DIM_Z = 7,
        MAX_SHARED_MEMORY_PER_BLOCK = 8,
        TOTAL_CONSTANT_MEMORY = 9,
        WARP_SIZE = 10,
        MAX_PITCH = 11,
        MAX_REGISTERS_PER_BLOCK = 12,
        CLOCK_RATE = 13,
        TEXTURE_ALIGNMENT = 14,
        GPU_OVERLAP = 15,
        MULTIPROCESSOR_COUNT = 16,
        KERNEL_EXEC_TIMEOUT = 17,
        INTEGRATED = 18,
        CAN_MAP_HOST_MEMORY = 19,
        COMPUTE_MODE = 20,
        CONCURRENT_KERNELS = 31,
        ECC_ENABLED = 32,
        MEMORY_CLOCK_RATE = 36,
        GLOBAL_MEMORY_BUS_WIDTH = 37,
        L2_CACHE_SIZE = 38,
        MAX_THREADS_PER_MULTIPROCESSOR = 39,
        ASYNC_ENGINE_COUNT = 40,
        UNIFIED_ADDRESSING = 41,
        COMPUTE_CAPABILITY_MAJOR = 75,
        COMPUTE_CAPABILITY_MINOR = 76,
        MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
        MAX_REGISTERS_PER_MULTIPROCESSOR = 82,
        MANAGED_MEMORY = 83,
        MULTI_GPU_BOARD = 84,
        PAGEABLE_MEMORY_ACCESS = 88,
        CONCURRENT_MANAGED_ACCESS = 89,
        COMPUTE_PREEMPTION_SUPPORTED = 90,
        COOPERATIVE_LAUNCH = 95,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
        MAX_BLOCKS_PER_MULTIPROCESSOR = 106,
    }
    function = "CU_FUNC_ATTRIBUTE_" {
        MAX_THREADS_PER_BLOCK = 0,
        SHARED_SIZE_BYTES = 1,
        NUM_REGS = 4,
        MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    }
    limit = "CU_LIMIT_" {
        STACK_SIZE = 0,
        MALLOC_HEAP_SIZE = 2,
    }
    jit = "CU_JIT_" {
        INPUT_PTX = 1,
        WALL_TIME = 2,
        INFO_LOG_BUFFER = 3,
        INFO_LOG_BUFFER_SIZE_BYTES = 4,
        ERROR_LOG_BUFFER = 5,
        ERROR_LOG_BUFFER_SIZE_BYTES = 6,
        OPTIMIZATION_LEVEL = 7,
        LOG_VERBOSE = 12,
    }
    flag = "CU_" {
        STREAM_NON_BLOCKING = 1,
        EVENT_DISABLE_TIMING = 2,
        MEM_ATTACH_GLOBAL = 1,
        MEMHOSTALLOC_PORTABLE = 1,
        MEMHOSTALLOC_DEVICEMAP = 2,
        MEMHOSTREGISTER_PORTABLE = 1,
        MEMHOSTREGISTER_DEVICEMAP = 2,
        MEMHOSTREGISTER_READ_ONLY = 8,
        MEMORYTYPE_HOST = 1,
        MEMORYTYPE_DEVICE = 2,
        LAUNCH_PARAM_END_AS_INT = 0,
        LAUNCH_PARAM_BUFFER_POINTER_AS_INT = 1,
        LAUNCH_PARAM_BUFFER_SIZE_AS_INT = 2,
    }
}

/// The full name of a `CUresult`, if it is one that this driver knows.
pub(crate) fn status_name(status: u32) -> Option<&'static CStr> {
    let success = ("CUDA_SUCCESS\0", 0);
    let (name, _) = status::ALL.iter().chain([&success]).find(|(_, value)| *value == status)?;
    CStr::from_bytes_with_nul(name.as_bytes()).ok()
}

/// What such a `CUresult` means.
pub(crate) fn status_meaning(status: u32) -> &'static CStr {
    use status::*;
    match status {
        0 => c"no error",
        OUT_OF_MEMORY => c"the virtual GPU has no room",
        NOT_INITIALIZED => c"the driver has not been started in this process",
        DEINITIALIZED => c"the driver has shut down",
        NO_DEVICE => c"there is no virtual GPU",
        INVALID_IMAGE | NO_BINARY_FOR_GPU | INVALID_PTX => c"the virtual GPU cannot run this code",
        NOT_FOUND | FILE_NOT_FOUND => c"it was not found",
        NOT_READY => c"the work has not finished",
        ILLEGAL_ADDRESS | MISALIGNED_ADDRESS => c"the virtual GPU was given a bad address",
        LAUNCH_TIMEOUT | ASSERT | LAUNCH_FAILED => c"a kernel has failed on the virtual GPU",
        _ => c"the virtual GPU refuses the call",
    }
}
