//! The driver's functions, each returning a `Result` that names the call and its status.
//!
//! [`Driver`] has the calls that need no context, and [`Current`] those that need one.

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libloading::Library;
use simrun_gpu::{Grid, bad_image};
use simrun_plugin_api::{
    Allocation, DeviceAddr, Error, ErrorKind, Global, HostAddr, MemoryKind, Reporter, Result,
    Route, Rows,
};

use crate::raw::*;

/// Calls a function of the driver, and turns its status into a `Result` that names it.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.check(stringify!($function), ($driver.functions.$function)($($argument),*))
    };
}

/// The driver's library.
pub struct Driver {
    /// The driver starts threads and registers exit handlers, so it must stay mapped.
    library: ManuallyDrop<Library>,
    functions: Functions,
    /// The functions that only the virtual GPU's driver has, once it has been attached.
    extensions: Option<Extensions>,
    shut_down: AtomicBool,
}

impl Driver {
    /// Loads the library. Fails with `Unsupported` if there is none to load.
    pub fn open(path: &OsStr) -> Result<Self> {
        // SAFETY: the driver's initialisers ask nothing of the program.
        let library = unsafe { Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::new(
                ErrorKind::Unsupported,
                format!("the NVIDIA driver cannot be loaded: {cause}"),
            )
        })?;
        let library = ManuallyDrop::new(library);
        let functions = Functions::find(&library).map_err(|missing| {
            let message =
                format!("{} lacks {missing}: CUDA 11.4 or later is needed", path.display());
            Error::new(ErrorKind::Failed, message)
        })?;
        Ok(Self { library, functions, extensions: None, shut_down: AtomicBool::new(false) })
    }

    /// The file that was loaded.
    pub fn path(&self) -> Option<PathBuf> {
        simrun_sys::loaded::containing(self.functions.cuInit as usize)?.path().canonicalize().ok()
    }

    /// Tells the virtual GPU's driver that Simrun's runtime drives it, and where its findings go.
    pub fn attach_virtual(&mut self, reporter: Option<Reporter>) -> Result<()> {
        let extensions = Extensions::find(&self.library).map_err(|missing| {
            Error::new(ErrorKind::Failed, format!("the virtual GPU's driver lacks {missing}"))
        })?;
        // SAFETY: a reporter lasts as long as the process.
        self.check("simrunAttach", unsafe { (extensions.simrunAttach)(reporter) })?;
        self.extensions = Some(extensions);
        Ok(())
    }

    pub fn is_virtual(&self) -> bool {
        self.extensions.is_some()
    }

    /// Where the checker can reach some memory of a virtual GPU. A real one has no such place.
    pub fn view(&self, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        let mut view = 0;
        // SAFETY: the driver writes only the result.
        unsafe { (self.extensions.as_ref()?.simrunView)(&mut view, address.0 as _, len) };
        (view != 0).then_some(HostAddr(view))
    }

    /// Fails with `Unsupported` if the machine has no GPU.
    pub fn initialise(&self) -> Result<()> {
        // SAFETY: no pointer is passed.
        unsafe { call!(self, cuInit(0)) }
    }

    #[inline]
    fn check(&self, function: &str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS { Ok(()) } else { Err(self.error(function, status)) }
    }

    /// Whether the driver holds nothing any more for this process, which is exiting or was forked.
    pub fn is_shut_down(&self) -> bool {
        self.shut_down.load(Relaxed)
    }

    #[cold]
    fn error(&self, function: &str, status: CUresult) -> Error {
        if matches!(status, CUDA_ERROR_DEINITIALIZED | CUDA_ERROR_NOT_INITIALIZED) {
            self.shut_down.store(true, Relaxed);
        }
        let function = function.trim_end_matches("_v2");
        let name = status_text(self.functions.cuGetErrorName, status);
        let name = name.unwrap_or_else(|| format!("CUDA error {status}"));
        let meaning = status_text(self.functions.cuGetErrorString, status);
        let meaning = meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default();
        let forked = status == CUDA_ERROR_NOT_INITIALIZED;
        let hint = if forked { "; a forked child cannot use its parent's GPUs" } else { "" };
        Error::new(kind(status), format!("{function} failed with {name}{meaning}{hint}"))
    }
}

fn status_text(
    describe: unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult,
    status: CUresult,
) -> Option<String> {
    let mut text = ptr::null();
    // SAFETY: on success the driver stores a static C string.
    unsafe {
        let found = describe(status, &mut text) == CUDA_SUCCESS;
        found.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

/// `KernelFault` and `Lost` are the sticky errors, after which the context is beyond use.
fn kind(status: CUresult) -> ErrorKind {
    match status {
        CUDA_ERROR_INVALID_VALUE => ErrorKind::InvalidArgument,
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => ErrorKind::Unsupported,
        CUDA_ERROR_INVALID_IMAGE
        | CUDA_ERROR_NO_BINARY_FOR_GPU
        | CUDA_ERROR_INVALID_PTX
        | CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        | CUDA_ERROR_NOT_FOUND => ErrorKind::BadImage,
        CUDA_ERROR_CONTAINED
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_TENSOR_MEMORY_LEAK => ErrorKind::KernelFault,
        CUDA_ERROR_NOT_INITIALIZED
        | CUDA_ERROR_DEINITIALIZED
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_MPS_CLIENT_TERMINATED
        | CUDA_ERROR_EXTERNAL_DEVICE => ErrorKind::Lost,
        _ => ErrorKind::Failed,
    }
}

/// The value that a call writes through a pointer.
fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Devices and their contexts.
impl Driver {
    /// The newest CUDA that the driver supports, as major and minor.
    pub fn version(&self) -> Result<(i32, i32)> {
        // SAFETY: the pointer is to a local.
        let version = output(|out| unsafe { call!(self, cuDriverGetVersion(out)) })?;
        Ok((version / 1000, version % 1000 / 10))
    }

    pub fn devices(&self) -> Result<Vec<CUdevice>> {
        // SAFETY: the pointer is to a local.
        let count = output(|out| unsafe { call!(self, cuDeviceGetCount(out)) })?;
        // SAFETY: the pointer is to a local.
        (0..count)
            .map(|index| output(|out| unsafe { call!(self, cuDeviceGet(out, index)) }))
            .collect()
    }

    pub fn name(&self, device: CUdevice) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the length is within the buffer, whose last byte stays zero.
        unsafe { call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn uuid(&self, device: CUdevice) -> Result<CUuuid> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self, cuDeviceGetUuid_v2(out, device)) })
    }

    pub fn total_memory(&self, device: CUdevice) -> Result<usize> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self, cuDeviceTotalMem_v2(out, device)) })
    }

    pub fn attribute(&self, device: CUdevice, which: CUdevice_attribute) -> Result<u32> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self, cuDeviceGetAttribute(out, which, device)) })
            .map(i32::cast_unsigned)
    }

    pub fn can_access_peer(&self, device: CUdevice, peer: CUdevice) -> Result<bool> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self, cuDeviceCanAccessPeer(out, device, peer)) })
            .map(|answer| answer != 0)
    }

    pub fn retain_primary_context(&self, device: CUdevice) -> Result<CUcontext> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self, cuDevicePrimaryCtxRetain(out, device)) })
    }

    /// # Safety
    /// The caller must have retained the context, and must not use it again.
    pub unsafe fn release_primary_context(&self, device: CUdevice) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuDevicePrimaryCtxRelease_v2(device)) }
    }

    /// Makes a context current. It stays so afterwards, as it does under LLVM's runtime, since that is how
    /// cuBLAS and GPU-aware MPI learn which GPU is meant. Only a context that the program itself has made
    /// current is put back.
    ///
    /// # Safety
    /// The context must stay retained while the result lives.
    pub unsafe fn enter_context(&self, context: CUcontext) -> Result<Current<'_>> {
        // SAFETY: the pointer is to a local.
        let current = output(|out| unsafe { call!(self, cuCtxGetCurrent(out)) })?;
        let is_programs = current != 0 && current != LEFT_CURRENT.get();
        let is_pushed = is_programs && current != context;
        LEFT_CURRENT.set(if is_programs { 0 } else { context });
        // SAFETY: the caller's promise.
        unsafe {
            if is_pushed {
                call!(self, cuCtxPushCurrent_v2(context))?;
            } else if current != context {
                call!(self, cuCtxSetCurrent(context))?;
            }
        }
        Ok(Current { driver: self, context, is_pushed, this_thread: PhantomData })
    }
}

thread_local! {
    /// The context that the plugin has left current on this thread, or 0. It has no destructor, so it
    /// can still be used while the program exits.
    static LEFT_CURRENT: Cell<CUcontext> = const { Cell::new(0) };
}

/// Proof that a context is current on this thread, and the calls that need one.
pub struct Current<'a> {
    driver: &'a Driver,
    context: CUcontext,
    /// Whether dropping this puts back a context of the program's.
    is_pushed: bool,
    this_thread: PhantomData<*const ()>,
}

impl Current<'_> {
    pub fn set_limit(&self, which: CUlimit, bytes: usize) -> Result<()> {
        // SAFETY: no pointer is passed.
        unsafe { call!(self.driver, cuCtxSetLimit(which, bytes)) }
    }

    /// Lets kernels on the virtual GPU use all of the program's memory. A real GPU that can needs no
    /// telling.
    pub fn reach_pageable_memory(&self) -> Result<()> {
        let Some(extensions) = &self.driver.extensions else { return Ok(()) };
        // SAFETY: no pointer is passed.
        let status = unsafe { (extensions.simrunReachPageableMemory)() };
        self.driver.check("simrunReachPageableMemory", status)
    }

    /// Lets copies to a peer bypass the host. If the GPU has too many peers already, they still
    /// work, through the host.
    ///
    /// # Safety
    /// The peer must be retained.
    pub unsafe fn enable_peer_access(&self, peer: CUcontext) -> Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { (self.driver.functions.cuCtxEnablePeerAccess)(peer, 0) } {
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED | CUDA_ERROR_TOO_MANY_PEERS => Ok(()),
            status => self.driver.check("cuCtxEnablePeerAccess", status),
        }
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        if self.is_pushed {
            // SAFETY: the pointer is to a local. This fails only once the driver has shut down.
            let _ = output(|out| unsafe { call!(self.driver, cuCtxPopCurrent_v2(out)) });
        }
    }
}

/// The handle of something that lives in a context. It is valid until [`Handle::destroy`].
pub trait Handle {
    /// # Safety
    /// The handle must not be used again.
    unsafe fn destroy(&self, cuda: &Current<'_>) -> Result<()>;
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident($raw:ty), destroyed by $destroy:ident;)*) => {$(
        $(#[$doc])*
        pub struct $name($raw);

        impl Handle for $name {
            unsafe fn destroy(&self, cuda: &Current<'_>) -> Result<()> {
                // SAFETY: the caller's promise.
                unsafe { call!(cuda.driver, $destroy(self.0)) }
            }
        }
    )*};
}

handles! {
    /// Work that runs in order.
    StreamHandle(CUstream), destroyed by cuStreamDestroy_v2;
    /// A point in a stream.
    EventHandle(CUevent), destroyed by cuEventDestroy_v2;
    /// An image's code and variables on the device.
    ModuleHandle(CUmodule), destroyed by cuModuleUnload;
}

impl StreamHandle {
    /// The handle as the program's own CUDA code knows it.
    pub fn raw(&self) -> CUstream {
        self.0
    }
}

/// Allocating and page-locking memory.
impl Current<'_> {
    pub fn allocate(&self, kind: MemoryKind, size: usize) -> Result<DeviceAddr> {
        let driver = self.driver;
        // SAFETY: the pointers are to locals.
        unsafe {
            match kind {
                MemoryKind::Device => {
                    output(|out| call!(driver, cuMemAlloc_v2(out, size))).map(DeviceAddr)
                }
                MemoryKind::Shared => {
                    output(|out| call!(driver, cuMemAllocManaged(out, size, CU_MEM_ATTACH_GLOBAL)))
                        .map(DeviceAddr)
                }
                MemoryKind::Host => {
                    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                    let mut host = ptr::null_mut();
                    call!(driver, cuMemHostAlloc(&mut host, size, flags))?;
                    Ok(DeviceAddr::from_ptr(host))
                }
            }
        }
    }

    /// Allocates on the virtual GPU, with nothing before or after the bytes that were asked for.
    pub fn allocate_exactly(&self, request: Allocation) -> Result<DeviceAddr> {
        let extensions = self.driver.extensions.as_ref().ok_or(Error::unsupported())?;
        let (mut address, mut is_limit_chosen) = (0, false);
        // SAFETY: the pointers are to locals.
        let status =
            unsafe { (extensions.simrunAllocate)(&mut address, &request, &mut is_limit_chosen) };
        let is_injected = is_limit_chosen && status == CUDA_ERROR_OUT_OF_MEMORY;
        let allocated = self.driver.check("cuMemAlloc", status);
        allocated.map(|()| DeviceAddr(address)).map_err(|error| Error { is_injected, ..error })
    }

    /// # Safety
    /// The address must come from `allocate` with this kind, and must not be used again.
    pub unsafe fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                MemoryKind::Host => call!(self.driver, cuMemFreeHost(address.as_ptr())),
                _ => call!(self.driver, cuMemFree_v2(address.0)),
            }
        }
    }

    /// Page-locks memory for all contexts. Returns false if some of it was locked already.
    pub fn register(&self, at: HostAddr, len: usize) -> Result<bool> {
        let register = |access| {
            let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | access;
            // SAFETY: the driver checks the range, and does not change its contents.
            unsafe { (self.driver.functions.cuMemHostRegister_v2)(at.as_ptr(), len, flags) }
        };
        let mut status = register(0);
        // Constants and files that are mapped for reading need a flag, which bars the GPU from writing.
        let is_read_only =
            || simrun_sys::process::mapped_at(at.0).is_some_and(|(_, writes)| !writes);
        if status != CUDA_SUCCESS && is_read_only() {
            status = register(CU_MEMHOSTREGISTER_READ_ONLY);
        }
        match status {
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => Ok(false),
            status => self.driver.check("cuMemHostRegister", status).map(|()| true),
        }
    }

    pub fn unregister(&self, at: HostAddr) -> Result<()> {
        // SAFETY: the driver checks the address.
        unsafe { call!(self.driver, cuMemHostUnregister(at.as_ptr())) }
    }

    /// The address at which kernels reach page-locked memory. It is the same on every GPU.
    pub fn device_address(&self, at: HostAddr) -> Result<DeviceAddr> {
        // SAFETY: the driver checks the address, and the other pointer is to a local.
        output(|out| unsafe {
            call!(self.driver, cuMemHostGetDevicePointer_v2(out, at.as_ptr(), 0))
        })
        .map(DeviceAddr)
    }
}

/// Streams and events, and the copies and fills that are queued on streams.
impl Current<'_> {
    /// A stream that does not wait for the default stream of the program's own CUDA code.
    pub fn create_stream(&self) -> Result<StreamHandle> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self.driver, cuStreamCreate(out, CU_STREAM_NON_BLOCKING)) })
            .map(StreamHandle)
    }

    pub fn create_event(&self) -> Result<EventHandle> {
        // SAFETY: the pointer is to a local.
        output(|out| unsafe { call!(self.driver, cuEventCreate(out, CU_EVENT_DISABLE_TIMING)) })
            .map(EventHandle)
    }

    /// Waits for a stream. If that fails nothing is known of its work, so the error is sticky.
    pub fn wait_for_stream(&self, stream: &StreamHandle) -> Result<()> {
        // SAFETY: the stream exists.
        let waited = unsafe { call!(self.driver, cuStreamSynchronize(stream.0)) };
        waited.map_err(|error| match error.kind {
            ErrorKind::KernelFault => error,
            _ => Error { kind: ErrorKind::Lost, ..error },
        })
    }

    pub fn record(&self, stream: &StreamHandle, event: &EventHandle) -> Result<()> {
        // SAFETY: both exist.
        unsafe { call!(self.driver, cuEventRecord(event.0, stream.0)) }
    }

    pub fn wait_for_event(&self, event: &EventHandle) -> Result<()> {
        // SAFETY: the event exists.
        unsafe { call!(self.driver, cuEventSynchronize(event.0)) }
    }

    /// # Safety
    /// The source must stay valid until the stream has been waited for.
    pub unsafe fn upload(
        &self,
        stream: &StreamHandle,
        from: HostAddr,
        to: DeviceAddr,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the driver checks the destination.
        unsafe { call!(self.driver, cuMemcpyHtoDAsync_v2(to.0, from.as_ptr(), len, stream.0)) }
    }

    /// # Safety
    /// The destination must stay valid until the stream has been waited for.
    pub unsafe fn download(
        &self,
        stream: &StreamHandle,
        from: DeviceAddr,
        to: HostAddr,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the driver checks the source.
        unsafe { call!(self.driver, cuMemcpyDtoHAsync_v2(to.as_ptr(), from.0, len, stream.0)) }
    }

    pub fn copy_within(
        &self,
        stream: &StreamHandle,
        from: DeviceAddr,
        to: DeviceAddr,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the driver checks both ranges.
        unsafe { call!(self.driver, cuMemcpyDtoDAsync_v2(to.0, from.0, len, stream.0)) }
    }

    /// # Safety
    /// The peer's context must be retained.
    pub unsafe fn copy_to_peer(
        &self,
        stream: &StreamHandle,
        from: DeviceAddr,
        (peer, to): (CUcontext, DeviceAddr),
        len: usize,
    ) -> Result<()> {
        let (here, stream) = (self.context, stream.0);
        // SAFETY: the caller's promise, and the driver checks both ranges.
        unsafe { call!(self.driver, cuMemcpyPeerAsync(to.0, peer, from.0, here, len, stream)) }
    }

    /// Copies rows to or from the host. On other routes the driver may refuse odd pitches.
    ///
    /// # Safety
    /// The host's rows must stay valid until the stream has been waited for.
    pub unsafe fn copy_rows(&self, stream: &StreamHandle, route: Route, rows: Rows) -> Result<()> {
        let host = |at: HostAddr, pitch| Memcpy2DEnd {
            MemoryType: CU_MEMORYTYPE_HOST,
            Host: at.0,
            Pitch: pitch,
            ..Default::default()
        };
        let device = |at: DeviceAddr, pitch| Memcpy2DEnd {
            MemoryType: CU_MEMORYTYPE_DEVICE,
            Device: at.0,
            Pitch: pitch,
            ..Default::default()
        };
        let Rows { width, count, from_pitch, to_pitch } = rows;
        let (src, dst) = match route {
            Route::ToDevice { from, to } => (host(from, from_pitch), device(to, to_pitch)),
            Route::FromDevice { from, to } => (device(from, from_pitch), host(to, to_pitch)),
            Route::OnDevice { .. } | Route::ToPeer { .. } => return Err(Error::unsupported()),
        };
        let copy = CUDA_MEMCPY2D { src, dst, WidthInBytes: width, Height: count };
        // SAFETY: the caller's promise, and the driver checks the device's rows.
        unsafe { call!(self.driver, cuMemcpy2DAsync_v2(&copy, stream.0)) }
    }

    pub fn fill_bytes(
        &self,
        stream: &StreamHandle,
        at: DeviceAddr,
        byte: u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the driver checks the range.
        unsafe { call!(self.driver, cuMemsetD8Async(at.0, byte, len, stream.0)) }
    }

    /// Fills `count` words at an address that is a multiple of four.
    pub fn fill_words(
        &self,
        stream: &StreamHandle,
        at: DeviceAddr,
        word: u32,
        count: usize,
    ) -> Result<()> {
        // SAFETY: the driver checks the range and its alignment.
        unsafe { call!(self.driver, cuMemsetD32Async(at.0, word, count, stream.0)) }
    }
}

/// Modules and kernels.
impl Current<'_> {
    /// # Safety
    /// The image must be a whole cubin, or PTX that ends in a zero: the driver is told no length.
    pub unsafe fn load_module(&self, image: &[u8]) -> Result<ModuleHandle> {
        let mut log = [0u8; 2048];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the caller's promise, and the other pointers are to locals.
        let loaded = output(|out| unsafe {
            call!(self.driver, cuModuleLoadDataEx(out, image.as_ptr().cast(), 2, options, values))
        });
        loaded.map(ModuleHandle).map_err(|mut error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            if !log.trim().is_empty() {
                error.message = format!("{}: {}", error.message, log.trim());
            }
            error
        })
    }

    /// Finds a kernel. The result is valid while the module is.
    pub fn function(&self, module: &ModuleHandle, name: &str) -> Result<Option<CUfunction>> {
        let (name, mut function) = (c_name(name)?, 0);
        let find = self.driver.functions.cuModuleGetFunction;
        // SAFETY: the module is loaded, and the pointers are to locals.
        match unsafe { find(&mut function, module.0, name.as_ptr()) } {
            CUDA_ERROR_NOT_FOUND => Ok(None),
            status => self.driver.check("cuModuleGetFunction", status).map(|()| Some(function)),
        }
    }

    pub fn global(&self, module: &ModuleHandle, name: &str) -> Result<Option<Global>> {
        let (name, mut address, mut size) = (c_name(name)?, 0, 0);
        let find = self.driver.functions.cuModuleGetGlobal_v2;
        // SAFETY: the module is loaded, and the pointers are to locals.
        match unsafe { find(&mut address, &mut size, module.0, name.as_ptr()) } {
            CUDA_ERROR_NOT_FOUND => Ok(None),
            status => {
                self.driver.check("cuModuleGetGlobal", status)?;
                Ok(Some(Global { address: DeviceAddr(address), size }))
            }
        }
    }

    /// # Safety
    /// The function's module must be loaded.
    pub unsafe fn function_attribute(
        &self,
        function: CUfunction,
        which: CUfunction_attribute,
    ) -> Result<u32> {
        // SAFETY: the caller's promise, and the pointer is to a local.
        output(|out| unsafe { call!(self.driver, cuFuncGetAttribute(out, which, function)) })
            .map(i32::cast_unsigned)
    }

    /// # Safety
    /// The function's module must be loaded.
    pub unsafe fn allow_shared_memory(&self, function: CUfunction, bytes: u32) -> Result<()> {
        let which = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = bytes.try_into().unwrap_or(i32::MAX);
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuFuncSetAttribute(function, which, bytes)) }
    }

    /// Queues a kernel, with its parameters laid out as it reads them.
    ///
    /// # Safety
    /// The function's module must be loaded, and the kernel may do anything to host memory.
    pub unsafe fn launch(
        &self,
        stream: &StreamHandle,
        function: CUfunction,
        grid: &Grid,
        parameters: &[u8],
    ) -> Result<()> {
        let size = parameters.len();
        let mut buffer: [*const c_void; 5] = [
            ptr::without_provenance(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            parameters.as_ptr().cast(),
            ptr::without_provenance(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            ptr::from_ref(&size).cast(),
            ptr::without_provenance(CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let extra = if size == 0 { ptr::null_mut() } else { buffer.as_mut_ptr().cast() };
        let Grid { teams: [gx, gy, gz], threads: [bx, by, bz], shared_bytes, .. } = *grid;
        let (stream, none) = (stream.0, ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the parameters during the call.
        unsafe {
            call!(
                self.driver,
                cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared_bytes, stream, none, extra)
            )
        }
    }
}

fn c_name(name: &str) -> Result<CString> {
    CString::new(name).map_err(|_| bad_image(format!("{name:?} is not a symbol's name")))
}
