//! Shorthands for driving a device, which panic where it fails.

use std::ops::Deref;

use simrun_plugin_api::*;

use crate::subject::image;

pub struct Started(pub Box<dyn Device>);

impl Deref for Started {
    type Target = dyn Device;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Started {
    /// Loads and constructs an image.
    pub fn ready(&self, bytes: &[u8]) -> ModuleId {
        let module = self.load(&image(bytes)).unwrap();
        self.construct(module).unwrap();
        module
    }

    /// Device memory with these contents.
    pub fn buffer(&self, bytes: &[u8]) -> DeviceAddr {
        let address = self.allocate(Allocation::new(MemoryKind::Device, bytes.len())).unwrap();
        self.finished(|queue| self.upload(queue, bytes, address));
        address
    }

    /// Runs work on a new queue, and syncs it.
    #[track_caller]
    pub fn finished<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = Queue::IDLE;
        let result = work(&mut queue);
        self.sync(&mut queue).unwrap();
        assert_eq!(queue, Queue::IDLE);
        result
    }

    #[track_caller]
    pub fn queue_copy(&self, queue: &mut Queue, route: Route, len: usize) {
        // SAFETY: cases keep their host buffers until they have synced.
        unsafe { self.copy(queue, route, len) }.unwrap();
    }

    #[track_caller]
    pub fn upload(&self, queue: &mut Queue, bytes: &[u8], to: DeviceAddr) {
        let from = HostAddr::from_ptr(bytes.as_ptr());
        self.queue_copy(queue, Route::ToDevice { from, to }, bytes.len());
    }

    #[track_caller]
    pub fn download(&self, queue: &mut Queue, from: DeviceAddr, bytes: &mut [u8]) {
        let to = HostAddr::from_ptr(bytes.as_mut_ptr());
        self.queue_copy(queue, Route::FromDevice { from, to }, bytes.len());
    }

    #[track_caller]
    pub fn read(&self, from: DeviceAddr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.finished(|queue| self.download(queue, from, &mut bytes));
        bytes
    }

    #[track_caller]
    pub fn word(&self, from: DeviceAddr) -> u64 {
        u64::from_ne_bytes(self.read(from, 8).try_into().unwrap())
    }

    /// Queues a kernel on one thread.
    pub fn call(&self, queue: &mut Queue, kernel: KernelId, arguments: &[usize]) -> Result<()> {
        let arguments = &arguments.iter().map(|&word| word as u64).collect::<Vec<_>>();
        let size = LaunchSize { teams: [1, 0, 0], threads: [1, 0, 0], ..Default::default() };
        // SAFETY: the suite's kernels touch only what they are given.
        unsafe {
            self.launch(queue, &Launch { kernel, arguments, convention: Default::default(), size })
        }
    }
}
