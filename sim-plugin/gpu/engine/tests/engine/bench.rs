//! A test bench: one kernel that takes the address of an array of words.

use std::sync::{Arc, Mutex};

use simrun_gpu_engine::*;

pub const HEADER: &str = ".version 8.5\n.target sm_80\n.address_size 64\n";

/// A module whose kernel `k` runs `body`. There, `data` is the array, `id` the thread's number in the
/// grid, `tid` that in its block, and `own` the address of the word at `id`.
pub fn kernel(declarations: &str, body: &str) -> String {
    format!(
        "{HEADER}.file 1 \"k.c\"\n{declarations}
        .visible .entry k(.param .u64 array) {{
          .reg .b64 data, own, %rd<9>; .reg .b32 id, tid, %r<9>; .reg .b16 %h<9>; .reg .pred %p<9>;
          ld.param.u64 data, [array];
          mov.u32 tid, %tid.x;
          mad.lo.u32 id, %ctaid.x, %ntid.x, tid;
          mad.wide.u32 own, id, 8, data;
          {body}
        }}"
    )
}

pub struct Bench {
    pub memory: Arc<Memory>,
    pub gpu: Arc<Gpu>,
    pub launch: Launch,
    printed: Arc<Mutex<Vec<u8>>>,
}

impl Bench {
    pub fn of(module: &str) -> Self {
        Self::in_memory(Memory::default(), module)
    }

    pub fn checked(module: &str) -> Self {
        let memory = Memory::default();
        memory.start_checking();
        Self::in_memory(memory, module)
    }

    fn in_memory(memory: Memory, module: &str) -> Self {
        let memory = Arc::new(memory);
        let gpu = Gpu::new(memory.clone(), 0);
        let module = simrun_ptx::parse(module).unwrap_or_else(|error| panic!("{error}"));
        let program = Program::load(&gpu, vec![module]).unwrap_or_else(|error| panic!("{error}"));
        let printed = Arc::<Mutex<Vec<u8>>>::default();
        let output = printed.clone();
        let launch = Launch {
            kernel: program.kernel("k").unwrap(),
            grid: [1; 3],
            block: [32, 1, 1],
            shared_bytes: 0,
            parameters: Vec::new(),
            seed: None,
            print: Arc::new(move |text| output.lock().unwrap().extend(text)),
        };
        Self { memory, gpu, launch, printed }
    }

    pub fn new(declarations: &str, body: &str) -> Self {
        Self::of(&kernel(declarations, body))
    }

    pub fn sized(mut self, blocks: u32, threads: u32) -> Self {
        (self.launch.grid[0], self.launch.block[0]) = (blocks, threads);
        self
    }

    /// Runs the kernel on a copy of some words, and returns what they become.
    pub fn outcome(&self, words: &[u64]) -> (Vec<u64>, Outcome) {
        let array = self.memory.allocate(0, size_of_val(words)).unwrap();
        let view = self.memory.view(array, size_of_val(words)).unwrap();
        // SAFETY: the view has room for the words, and is used only while no kernel runs.
        let on_device =
            || unsafe { std::slice::from_raw_parts_mut(view.as_ptr().cast(), words.len()) };
        on_device().copy_from_slice(words);
        view.note_written(size_of_val(words), None);
        let outcome =
            self.gpu.run(Launch { parameters: array.to_ne_bytes().into(), ..self.launch.clone() });
        self.memory.free(array);
        (on_device().into(), outcome)
    }

    pub fn run(&self, words: &[u64]) -> Vec<u64> {
        let (words, outcome) = self.outcome(words);
        assert!(outcome.fault.is_none() && outcome.violations.is_empty(), "{outcome:?}");
        words
    }

    pub fn violations(&self, words: &[u64]) -> Vec<Violation> {
        let (_, Outcome { violations, fault }) = self.outcome(words);
        assert!(fault.is_none(), "{fault:?}");
        violations
    }

    pub fn fault(&self, words: &[u64]) -> Box<Fault> {
        self.outcome(words).1.fault.expect("the kernel should fail")
    }

    pub fn printed(&self) -> String {
        String::from_utf8(self.printed.lock().unwrap().clone()).unwrap()
    }
}
