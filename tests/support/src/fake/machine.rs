//! The state that a fake plugin's devices share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use simrun_plugin_api::{Capabilities, DeviceAddr, Error, ErrorKind, Queue, Result};

type Hook = Arc<dyn Fn(&str) -> Result<()> + Send + Sync>;
type Kernel = Arc<dyn Fn(&[u64]) + Send + Sync>;
type Work = Box<dyn FnOnce(&Machine) + Send>;

pub struct Block {
    pub size: usize,
    pub(crate) _storage: Vec<u8>,
}

pub struct Module {
    pub origin: String,
    pub device_count: u32,
    /// Whether it has been constructed and not unloaded.
    pub is_usable: bool,
}

/// What a test sets up and inspects. Calls are logged as `DEVICE OPERATION[ DETAIL]`.
#[derive(Default)]
pub struct Machine {
    /// The number of its devices.
    pub devices: u32,
    /// It runs the images that start with `fake` and this.
    pub family: &'static str,
    /// What each device says of itself.
    pub capabilities: Capabilities,
    /// Whether devices can record events.
    pub has_events: bool,
    /// Whether devices can copy rows, copy to each other and fill.
    pub has_extras: bool,
    /// Whether devices take batches. They do the first half of each, so that the rest is tried too.
    pub has_batches: bool,
    /// The length of each batch that has been offered.
    pub batches: Mutex<Vec<usize>>,
    /// The failure that ended a batch, for the call that repeats that operation.
    pub refusal: Mutex<Option<Error>>,
    /// Every call so far.
    pub log: Mutex<Vec<String>>,
    /// Gets the log line of each call, and may block or fail it.
    pub hook: Mutex<Option<Hook>>,
    /// What every kernel does with its arguments.
    pub kernel: Mutex<Option<Kernel>>,
    /// The live allocations.
    pub memory: Mutex<BTreeMap<DeviceAddr, Block>>,
    /// The storage of the images' variables.
    pub globals: Mutex<Vec<Vec<u8>>>,
    /// Every image that has been loaded, by its id.
    pub modules: Mutex<Vec<Module>>,
    /// The work that each queue has yet to do.
    pub queues: Mutex<HashMap<u64, Vec<Work>>>,
    /// The queue of each event, by its id, until the event is released.
    pub events: Mutex<Vec<Option<u64>>>,
    /// The last handle that a queue was given.
    pub handles: Mutex<u64>,
}

impl Machine {
    pub(crate) fn call(&self, index: u32, what: &str) -> Result<()> {
        self.refusal.lock().unwrap().take().map_or(Ok(()), Err)?;
        let line = format!("{index} {what}");
        self.log.lock().unwrap().push(line.clone());
        let hook = self.hook.lock().unwrap().clone();
        hook.map_or(Ok(()), |hook| hook(&line))
    }

    /// Does a batch of `len` operations, given each one's index.
    pub(crate) fn batch(
        &self,
        len: usize,
        mut operation: impl FnMut(usize) -> Result<()>,
    ) -> Result<usize> {
        if !self.has_batches {
            return Err(Error::unsupported());
        }
        self.batches.lock().unwrap().push(len);
        let half = len.div_ceil(2);
        for index in 0..half {
            match operation(index) {
                Ok(()) => {}
                // Like a plugin that panics, a lost device cannot say how far it got.
                Err(error) if error.kind == ErrorKind::Lost => return Err(error),
                Err(error) => {
                    *self.refusal.lock().unwrap() = Some(error);
                    return Ok(index);
                }
            }
        }
        Ok(half)
    }

    pub(crate) fn queue(&self, queue: &mut Queue, work: impl FnOnce(&Self) + Send + 'static) {
        if *queue == Queue::IDLE {
            let mut handles = self.handles.lock().unwrap();
            *handles += 1;
            queue.0 = *handles;
        }
        self.queues.lock().unwrap().entry(queue.0).or_default().push(Box::new(work));
    }

    pub(crate) fn drain(&self, queue: u64) {
        // The lock stays held, so that a second waiter cannot overtake the work.
        let mut queues = self.queues.lock().unwrap();
        queues.remove(&queue).into_iter().flatten().for_each(|work| work(self));
    }

    /// Panics unless the bytes lie in one allocation or variable.
    pub fn assert_live(&self, at: DeviceAddr, len: usize) {
        let holds = |start: DeviceAddr, size: usize| len <= size.saturating_sub(at - start);
        let in_block = (self.memory.lock().unwrap().range(..=at).next_back())
            .is_some_and(|(start, block)| holds(*start, block.size));
        let in_variable = || {
            let globals = self.globals.lock().unwrap();
            globals.iter().any(|bytes| holds(DeviceAddr::from_ptr(bytes.as_ptr()), bytes.len()))
        };
        assert!(in_block || in_variable(), "the {len} bytes at {at} are not device memory");
    }
}
