//! Random graphs of images that call each other, under the core, against a model of their binding.
//!
//! Each image counts its calls, so a result tells which copy of each image a kernel reached.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use proptest::collection::vec;
use proptest::prelude::*;
use simrun_core::*;
use simrun_plugin_api::{HostAddr, LaunchSize, Requirements};
use simrun_test_support::fake::{MANDATORY, Rig, construct, machine, map, words};

use crate::{isolation, plugin};

const NODES: usize = 4;
const DEVICES: usize = 3;

/// An image: which others it calls, one bit each, and whether it has a kernel or no entry at all.
#[derive(Clone, Copy, Debug)]
struct Node {
    calls: usize,
    has_kernel: bool,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Register(usize),
    Unregister(usize),
    Launch { node: usize, device: usize },
}

fn callees(node: usize, calls: usize) -> impl Iterator<Item = usize> {
    (0..NODES).filter(move |other| *other != node && calls >> other & 1 == 1)
}

fn image(node: usize, calls: usize) -> &'static [u8] {
    static IMAGES: [[OnceLock<Vec<u8>>; 1 << NODES]; NODES] =
        [const { [const { OnceLock::new() }; _] }; _];
    IMAGES[node][calls].get_or_init(|| {
        let terms: String = callees(node, calls).map(|it| format!(" + call_{it}()")).collect();
        let source = format!(
            "long call_0(void), call_1(void), call_2(void), call_3(void);
             long call_{node}(void) {{ static long calls; return (++calls << 16 * {node}){terms}; }}
             void kernel(void *environment, long *result) {{ *result = call_{node}(); }}"
        );
        let flags = "-shared -fPIC -nostdlib -Wl,-Bsymbolic";
        std::fs::read(simrun_test_support::build("clang-19", flags, &source)).unwrap()
    })
}

/// An image on one device.
struct Instance {
    node: usize,
    is_registered: bool,
    /// The instances that it calls, or the first node that it found none of.
    bound: std::result::Result<Vec<usize>, usize>,
    calls: u64,
}

#[derive(Default)]
struct DeviceModel {
    pending: Vec<usize>,
    instances: Vec<Instance>,
}

impl DeviceModel {
    fn find(&self, node: usize) -> Option<usize> {
        self.instances.iter().position(|it| it.node == node && it.is_registered)
    }

    fn catch_up(&mut self, graph: &[Node]) {
        for node in std::mem::take(&mut self.pending) {
            let loaded =
                |it| self.find(it).filter(|it| self.instances[*it].bound.is_ok()).ok_or(it);
            let bound = callees(node, graph[node].calls).map(loaded).collect();
            self.instances.push(Instance { node, is_registered: true, bound, calls: 0 });
        }
    }

    fn call(&mut self, index: usize) -> std::result::Result<u64, usize> {
        let instance = &mut self.instances[index];
        instance.calls += 1;
        let (own, bound) = (instance.calls << (16 * instance.node), instance.bound.clone()?);
        bound.into_iter().try_fold(own, |sum, callee| Ok(sum + self.call(callee)?))
    }
}

fn graph() -> impl Strategy<Value = Vec<Node>> {
    // Mostly towards lower nodes, so that many orders work; sometimes with cycles.
    let node = (0..1usize << NODES, prop::bool::weighted(0.1), prop::bool::weighted(0.7));
    vec(node, NODES).prop_map(|nodes| {
        let node = |(index, (calls, is_free, has_kernel)): (usize, (usize, bool, bool))| Node {
            calls: calls & if is_free { !(1 << index) } else { (1 << index) - 1 },
            has_kernel,
        };
        nodes.into_iter().enumerate().map(node).collect()
    })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (0..NODES).prop_map(Step::Register),
        1 => (0..NODES).prop_map(Step::Unregister),
        4 => (0..NODES, 0..DEVICES).prop_map(|(node, device)| Step::Launch { node, device }),
    ]
}

proptest! {
    #![proptest_config(simrun_test_support::model::config(40))]

    #[test]
    fn each_kernel_reaches_the_images_registered_before_it_on_its_own_device(
        isolation in isolation(),
        graph in graph(),
        keys in Just([0x100, 0x200, 0x300, 0x400].map(HostAddr)).prop_shuffle(),
        steps in vec(step(), 1..60),
    ) {
        let sim = PluginSlot { name: "sim".into(), plugin: Ok(Arc::new(plugin(isolation, DEVICES))) };
        let runtime = Rig::beside(vec![sim], machine(0), MANDATORY).runtime;
        let (mut is_registered, mut models) = ([false; NODES], <[DeviceModel; DEVICES]>::default());
        for step in steps {
            match step {
                Step::Register(node) if !is_registered[node] => {
                    let (Node { calls, has_kernel }, host) = (graph[node], keys[node]);
                    let kernel = Symbol { kind: SymbolKind::Kernel, name: "kernel".into(), host, size: 0 };
                    let (images, symbols) = (vec![image(node, calls)], has_kernel.then_some(kernel));
                    let library =
                        Library::new(node.to_string(), images, Vec::from_iter(symbols), Requirements::empty());
                    runtime.register(host, library).unwrap();
                    is_registered[node] = true;
                    models.iter_mut().for_each(|model| model.pending.push(node));
                }
                Step::Unregister(node) => {
                    runtime.unregister(keys[node]);
                    is_registered[node] = false;
                    for model in &mut models {
                        model.pending.retain(|it| *it != node);
                        model.instances.iter_mut().for_each(|it| it.is_registered &= it.node != node);
                    }
                }
                Step::Launch { node, device } if is_registered[node] && graph[node].has_kernel => {
                    let (model, result) = (&mut models[device], words([0]));
                    let items = [map(&result, MapFlags::FROM)];
                    let ran = runtime.target(&construct(device as i64, &items), keys[node], LaunchSize::default());
                    model.catch_up(&graph);
                    match (ran, model.call(model.find(node).unwrap())) {
                        (Ok(Ran::OnDevice), Ok(expected)) => prop_assert_eq!(result[0].load(SeqCst), expected),
                        (Err(error), Err(missing)) => {
                            prop_assert!(error.to_string().contains(&format!("`call_{missing}`")), "{error}");
                        }
                        other => prop_assert!(false, "the runtime and the model say {other:?}"),
                    }
                }
                _ => {}
            }
        }
    }
}
