//! The part of `cuda.h` that the plugin uses, under its own names. A test checks it against the header.

#![allow(non_camel_case_types, non_snake_case)]

#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use libloading::Library;
use simrun_plugin_api::{Allocation, Reporter};

/// Declares type aliases, and lists their sizes for the test.
macro_rules! types {
    ($($name:ident = $type:ty;)*) => {
        $(pub type $name = $type;)*
        #[cfg(test)]
        pub const TYPES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];
    };
}

/// Declares constants, and lists their values for the test.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:literal,)* })*) => {
        $($(pub const $name: $type = $value;)*)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $value),)*)*];
    };
}

/// Declares a table of functions, and lists their parameters for the test.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> CUresult,)*
        }

        impl $table {
            #[cfg(test)]
            pub const SIGNATURES: &[(&str, &[&str])] =
                &[$((stringify!($name), &[$(stringify!($parameter)),*])),*];

            /// Looks up every function, or gives the name of the first that is missing.
            pub fn find(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the type is the driver's, and the library is never closed.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                })
            }
        }
    };
}

// Handles are integers here, so that they can cross threads.
types! {
    CUresult = c_uint;
    CUdevice = c_int;
    CUdeviceptr = usize;
    CUcontext = usize;
    CUmodule = usize;
    CUfunction = usize;
    CUstream = usize;
    CUevent = usize;
    CUuuid = [u8; 16];
    CUdevice_attribute = c_uint;
    CUfunction_attribute = c_uint;
    CUlimit = c_uint;
    CUjit_option = c_uint;
    CUmemorytype = c_uint;
}

constants! {
    CUresult {
        CUDA_SUCCESS = 0,
        CUDA_ERROR_INVALID_VALUE = 1,
        CUDA_ERROR_OUT_OF_MEMORY = 2,
        CUDA_ERROR_NOT_INITIALIZED = 3,
        CUDA_ERROR_DEINITIALIZED = 4,
        CUDA_ERROR_STUB_LIBRARY = 34,
        CUDA_ERROR_NO_DEVICE = 100,
        CUDA_ERROR_INVALID_IMAGE = 200,
        CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
        CUDA_ERROR_ECC_UNCORRECTABLE = 214,
        CUDA_ERROR_INVALID_PTX = 218,
        CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
        CUDA_ERROR_CONTAINED = 226,
        CUDA_ERROR_NOT_FOUND = 500,
        CUDA_ERROR_ILLEGAL_ADDRESS = 700,
        CUDA_ERROR_LAUNCH_TIMEOUT = 702,
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
        CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
        CUDA_ERROR_ASSERT = 710,
        CUDA_ERROR_TOO_MANY_PEERS = 711,
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
        CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
        CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
        CUDA_ERROR_MISALIGNED_ADDRESS = 716,
        CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
        CUDA_ERROR_INVALID_PC = 718,
        CUDA_ERROR_LAUNCH_FAILED = 719,
        CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
        CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
        CUDA_ERROR_EXTERNAL_DEVICE = 911,
    }
    CUdevice_attribute {
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10,
        CU_DEVICE_ATTRIBUTE_MAX_PITCH = 11,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS = 88,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    }
    CUfunction_attribute {
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    }
    CUlimit {
        CU_LIMIT_STACK_SIZE = 0,
        CU_LIMIT_MALLOC_HEAP_SIZE = 2,
    }
    CUjit_option {
        CU_JIT_ERROR_LOG_BUFFER = 5,
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
    }
    CUmemorytype {
        CU_MEMORYTYPE_HOST = 1,
        CU_MEMORYTYPE_DEVICE = 2,
    }
    c_uint {
        CU_STREAM_NON_BLOCKING = 1,
        CU_EVENT_DISABLE_TIMING = 2,
        CU_MEM_ATTACH_GLOBAL = 1,
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMHOSTALLOC_DEVICEMAP = 2,
        CU_MEMHOSTREGISTER_PORTABLE = 1,
        CU_MEMHOSTREGISTER_DEVICEMAP = 2,
        CU_MEMHOSTREGISTER_READ_ONLY = 8,
    }
    usize {
        CU_LAUNCH_PARAM_END_AS_INT = 0,
        CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT = 1,
        CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT = 2,
    }
}

/// One end of a [`CUDA_MEMCPY2D`]: the header has these fields twice, prefixed `src` and `dst`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Memcpy2DEnd {
    pub XInBytes: usize,
    pub Y: usize,
    pub MemoryType: CUmemorytype,
    pub Host: usize,
    pub Device: CUdeviceptr,
    pub Array: usize,
    pub Pitch: usize,
}

#[repr(C)]
pub struct CUDA_MEMCPY2D {
    pub src: Memcpy2DEnd,
    pub dst: Memcpy2DEnd,
    pub WidthInBytes: usize,
    pub Height: usize,
}

functions! {
    Functions {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuGetErrorName(CUresult, *mut *const c_char);
        cuGetErrorString(CUresult, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuDevicePrimaryCtxRelease_v2(CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxSetCurrent(CUcontext);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxSetLimit(CUlimit, usize);
        cuCtxEnablePeerAccess(CUcontext, c_uint);
        cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
        cuModuleUnload(CUmodule);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuModuleGetGlobal_v2(*mut CUdeviceptr, *mut usize, CUmodule, *const c_char);
        cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
        cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
        cuMemFree_v2(CUdeviceptr);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
        cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
        cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
        cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamSynchronize(CUstream);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventSynchronize(CUevent);
        cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
            *mut *mut c_void, *mut *mut c_void
        );
    }
}

functions! {
    /// What the virtual GPU's driver offers besides. Its `api/simrun.rs` describes them.
    Extensions {
        simrunAttach(Option<Reporter>);
        simrunReachPageableMemory();
        simrunView(*mut usize, CUdeviceptr, usize);
        simrunAllocate(*mut CUdeviceptr, *const Allocation, *mut bool);
    }
}
