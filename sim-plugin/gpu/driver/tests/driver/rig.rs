//! A copy of the driver whose functions are called by name, with a word for each parameter.

use std::ffi::CString;

use simrun_gpu_driver::testing::WatchedDriver;
use simrun_sys::loaded::Handle;

/// `set` stores its second parameter at its first. `meet` sets its first flag and awaits its second.
const KERNELS: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry set(.param .u64 at, .param .u32 value) {
    .reg .b64 %at;
    .reg .b32 %value;
    ld.param.u64 %at, [at];
    ld.param.u32 %value, [value];
    st.u32 [%at], %value;
    ret;
}
.visible .entry meet(.param .u64 mine, .param .u64 theirs) {
    .reg .b64 %at;
    .reg .b32 %flag;
    .reg .pred %waits;
    ld.param.u64 %at, [mine];
    st.volatile.u32 [%at], 1;
    ld.param.u64 %at, [theirs];
again:
    ld.volatile.u32 %flag, [%at];
    setp.eq.u32 %waits, %flag, 0;
    @%waits bra again;
    ret;
}\0";

pub struct Rig {
    pub driver: WatchedDriver,
    library: Handle,
}

pub fn address<T>(value: &T) -> usize {
    std::ptr::from_ref(value).expose_provenance()
}

pub fn target<T>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}

impl Rig {
    pub fn unstarted() -> Self {
        let driver = WatchedDriver::default();
        let library = unsafe { Handle::open(driver.path().as_os_str(), libc::RTLD_NOW) }.unwrap();
        Self { driver, library }
    }

    /// One in which a context is current.
    pub fn new() -> Self {
        let rig = Self::unstarted();
        rig.ok("cuInit", &[0]);
        rig.make("cuCtxCreate_v2", &[0, 0]);
        rig
    }

    pub fn call(&self, name: &str, given: &[usize]) -> u32 {
        type Word = usize;
        type Function =
            extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> u32;
        let function = unsafe { self.library.bind::<Function>(&CString::new(name).unwrap()) };
        let [a, b, c, d, e, f, g, h, i, j, k] =
            std::array::from_fn(|at| *given.get(at).unwrap_or(&0));
        function.unwrap()(a, b, c, d, e, f, g, h, i, j, k)
    }

    /// A function without parameters, for a caller that cannot ask the dynamic loader.
    pub fn function(&self, name: &str) -> extern "C" fn() -> u32 {
        unsafe { self.library.bind(&CString::new(name).unwrap()) }.unwrap()
    }

    #[track_caller]
    pub fn ok(&self, name: &str, given: &[usize]) {
        assert_eq!(self.call(name, given), 0, "{name}");
    }

    /// Calls a function whose first parameter is its result.
    #[track_caller]
    pub fn make(&self, name: &str, given: &[usize]) -> usize {
        let mut made = 0usize;
        self.ok(name, &[&[target(&mut made)], given].concat());
        made
    }

    pub fn kernel(&self, name: &str) -> usize {
        let module = self.make("cuModuleLoadData", &[KERNELS.as_ptr().expose_provenance()]);
        let name = CString::new(name).unwrap();
        self.make("cuModuleGetFunction", &[module, name.as_ptr().expose_provenance()])
    }

    /// Queues one block of some threads.
    pub fn launch(&self, kernel: usize, threads: usize, stream: usize, words: [usize; 2]) -> u32 {
        let pointers = words.each_ref().map(address);
        self.call(
            "cuLaunchKernel",
            &[kernel, 1, 1, 1, threads, 1, 1, 0, stream, address(&pointers)],
        )
    }

    /// The first byte at a device address.
    pub fn peek(&self, at: usize) -> u8 {
        self.driver.memory().read(at, 1)[0]
    }
}
