//! Random constructs over overlapping ranges, with random faults, agree with the model.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use proptest::collection::vec;
use proptest::prelude::*;
use simrun_core::{Cause, MapFlags, Ran, Result};
use simrun_plugin_api::{ErrorKind, MemoryKind};
use simrun_test_support::fake::*;
use simrun_test_support::model::*;

use crate::subject::Subject;

#[derive(Clone, Debug)]
enum Step {
    Enter(Vec<Item>),
    Exit(Vec<Item>),
    Update { items: Vec<Item>, to_device: bool },
    Launch(Vec<Item>),
    WriteOnHost(Range<usize>),
    Associate(Range<usize>),
    Disassociate(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => vec(entering(), 1..4).prop_map(Step::Enter),
        4 => vec(leaving(), 1..4).prop_map(Step::Exit),
        2 => (vec(leaving(), 1..3), any::<bool>())
            .prop_map(|(items, to_device)| Step::Update { items, to_device }),
        4 => vec(entering(), 1..4).prop_map(Step::Launch),
        2 => range().prop_map(Step::WriteOnHost),
        1 => range().prop_map(Step::Associate),
        1 => range().prop_map(|words| Step::Disassociate(words.start)),
    ]
}

struct Run {
    subject: Arc<Subject>,
    model: Model,
    /// A number that no word has held yet. Each step has a hundred of them.
    fresh: u64,
}

impl Run {
    /// Takes the model to `intended`, as far as the runtime's outcome allows.
    fn settle(&mut self, outcome: Result<Ran>, intended: std::result::Result<Model, Mistake>) {
        match (outcome.as_ref().map_err(|error| error.cause()), intended) {
            (Ok(Ran::OnDevice), Ok(intended)) => self.model = intended,
            (Err(Cause::Device { .. }), Ok(intended)) => self.model.interrupt(&intended),
            (Err(Cause::NotPresent | Cause::PartlyMapped), Err(Mistake)) => {}
            (_, intended) => panic!("{outcome:?}, and the model says {:?}", intended.map(drop)),
        }
    }

    fn after(
        &self,
        change: impl FnOnce(&mut Model) -> std::result::Result<(), Mistake>,
    ) -> std::result::Result<Model, Mistake> {
        let mut model = self.model.clone();
        change(&mut model).map(|()| model)
    }

    /// Makes items what a program could write: each pointer has one value, and leads to its item.
    /// An implicit item is left out where OpenMP does not say which mapping it gets.
    fn prepare(&mut self, mut items: Vec<Item>) -> Vec<Item> {
        items.retain(|it| !it.modifiers.implicit || self.model.meeting(&it.words).count() < 2);
        let mut pointers = Vec::new();
        for item in &mut items {
            item.attach.take_if(|attach| pointers.contains(&attach.pointer));
            if let Some(Attach { pointer, .. }) = item.attach {
                pointers.push(pointer);
                self.write_on_host(pointer, self.subject.address(item.words.start).0 as u64);
            }
        }
        items
    }

    fn write_on_host(&mut self, word: usize, value: u64) {
        self.subject.host[word].store(value, SeqCst);
        self.model.host[word] = Value::Is(value);
    }

    fn take(&mut self, step: Step) {
        let subject = self.subject.clone();
        let (rig, runtime) = (&subject.rig, &subject.rig.runtime);
        self.fresh += 100;
        match step {
            Step::Enter(items) => {
                let items = self.prepare(items);
                self.settle(
                    rig.enter(&subject.items(&items)),
                    self.after(|it| it.enter(&items, false)),
                );
            }
            Step::Exit(items) => {
                self.settle(rig.exit(&subject.items(&items)), self.after(|it| it.exit(&items)));
            }
            Step::Update { items, to_device } => {
                let direction = if to_device { MapFlags::TO } else { MapFlags::FROM };
                let mut decoded = subject.items(&items);
                decoded
                    .iter_mut()
                    .for_each(|it| it.flags = it.flags & MapFlags::PRESENT | direction);
                let outcome = runtime.update(&construct(0, &decoded));
                self.settle(outcome, self.after(|it| it.update(&items, to_device)));
            }
            Step::Launch(items) => {
                let items = self.prepare(items);
                self.launch(items);
            }
            Step::WriteOnHost(words) => {
                words.for_each(|word| self.write_on_host(word, self.fresh + word as u64));
            }
            Step::Associate(words) => {
                let (host, len) = (subject.address(words.start), 8 * words.len());
                let Ok(Some(buffer)) = runtime.allocate(0, MemoryKind::Device, len + 1) else {
                    return;
                };
                let is_done = runtime.associate(0, host, len, buffer).is_ok();
                assert_eq!(is_done, self.model.associate(words).is_ok());
                if !is_done {
                    runtime.free(0, MemoryKind::Device, buffer).unwrap();
                }
            }
            Step::Disassociate(start) => {
                let buffer = subject.on_device(start);
                let is_done = runtime.disassociate(0, subject.address(start)).is_ok();
                assert_eq!(is_done, self.model.disassociate(start).is_ok());
                if is_done {
                    runtime.free(0, MemoryKind::Device, buffer.unwrap()).unwrap();
                }
            }
        }
    }

    /// The kernel checks its arguments and all of memory, and then writes every mapped word.
    fn launch(&mut self, items: Vec<Item>) {
        let (subject, fresh) = (self.subject.clone(), self.fresh);
        let entered = self.after(|model| model.enter(&items, true));
        let Ok(mut inside) = entered.clone() else {
            return self.settle(subject.rig.target(0, &subject.items(&items)), entered);
        };
        // The end of the region concerns the mappings that its start found.
        let mut leaving = items.clone();
        for item in &mut leaving {
            if let Some(old) = self.model.meeting(&item.words.clone()).next() {
                item.words =
                    item.words.start.max(old.words.start)..item.words.end.min(old.words.end);
            }
        }

        let written = Arc::new(Mutex::new(None));
        let seen = (Arc::downgrade(&subject), inside.clone(), written.clone());
        let starts: Vec<_> = (items.iter().zip(&leaving))
            .map(|(whole, found)| (whole.words.start, found.words.start))
            .collect();
        subject.rig.set_kernel(move |arguments| {
            let (subject, mut model) = (seen.0.upgrade().unwrap(), seen.1.clone());
            subject.check(&mut model);
            let expected = starts.iter().map(|&(start, found)| {
                let on_device = subject.on_device(found).map(|it| it.0 - 8 * (found - start));
                on_device.unwrap_or(subject.address(start).0) as u64
            });
            assert_eq!(arguments, expected.collect::<Vec<_>>());
            for at in (0..WORDS).filter(|at| !is_pointer(*at)) {
                let Some(address) = subject.on_device(at) else { continue };
                word(address.0 as u64).store(fresh + at as u64, SeqCst);
                model.device[at] = Value::Is(fresh + at as u64);
            }
            *seen.2.lock().unwrap() = Some(model);
        });
        subject.rig.machine.log.lock().unwrap().clear();
        let outcome = subject.rig.target(0, &subject.items(&items));
        if subject.rig.calls("launch").is_empty() {
            return self.settle(outcome, entered);
        }

        inside = written.lock().unwrap().take().unwrap_or(inside);
        self.model = inside;
        let is_the_kernels = |error: &simrun_core::Error| error.to_string().contains(": kernel ");
        if outcome.as_ref().is_err_and(is_the_kernels) {
            leaving.iter_mut().for_each(|item| item.modifiers.from = false);
            return self.model.exit(&leaving).unwrap();
        }
        self.settle(outcome, self.after(|model| model.exit(&leaving)));
    }
}

proptest! {
    #![proptest_config(config(1500))]

    #[test]
    fn contents_counts_and_allocations_agree(
        has_events: bool,
        has_batches: bool,
        queues_kernels: bool,
        steps in vec((step(), prop::option::weighted(0.2, 1..8usize)), 1..30),
    ) {
        let subject = Subject::new(has_events, has_batches, queues_kernels);
        let mut run = Run { subject, model: Model::default(), fresh: 0 };
        for (step, failing_call) in steps {
            run.subject.rig.fail("", failing_call.unwrap_or(0), ErrorKind::Failed);
            run.take(step);
            run.subject.check(&mut run.model);
            prop_assert_eq!(run.subject.rig.state().2, 0, "events");
        }
    }
}
