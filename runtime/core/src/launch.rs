//! A target region on its device: map, launch, wait, unmap.

use simrun_plugin_api::{ErrorKind, HostAddr, KernelId, Launch, LaunchSize};

use crate::devices::Active;
use crate::mapping::Entered;
use crate::stream::Stream;
use crate::{Construct, Directive, Error, Operation, Work};

/// A construct's failure, by whether the host could still run the construct from its start.
pub(crate) enum Failure {
    NothingRan(Error),
    /// The kernel may have had effects, so it must not run a second time.
    KernelRan(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::NothingRan(error)
    }
}

pub(crate) fn run(
    device: Active<'_>,
    construct: &Construct<'_>,
    region: HostAddr,
    size: LaunchSize,
) -> Result<(), Failure> {
    let kernel = device.slot.loader.kernel(device, region)?;
    let id = kernel.id()?;
    let mut stream = Stream::new(device);
    let mut entered = Entered::default();
    entered
        .enter(&mut stream, construct, Directive::Target)
        .map_err(|error| error.note(format!("while mapping for kernel {}", kernel.name())))?;

    let execute =
        || execute(&mut stream, construct, &mut entered.addresses, (id, kernel.name()), size);
    match device.work(|_| Work::Kernel(kernel.name(), size), execute) {
        Ok(()) => entered.exit(&mut stream, construct).map_err(Failure::KernelRan),
        Err(failure) => {
            entered.abandon(&mut stream, construct, matches!(failure, Failure::KernelRan(_)));
            Err(failure)
        }
    }
}

/// Runs the kernel to its end. The stream is idle afterwards, whatever happens.
fn execute(
    stream: &mut Stream<'_>,
    construct: &Construct<'_>,
    arguments: &mut [u64],
    (kernel, name): (KernelId, &str),
    size: LaunchSize,
) -> Result<(), Failure> {
    stream.device.slot.loader.translate_function_pointers(construct.items, arguments);
    let convention = construct.convention;
    let queued = stream.launch(&Launch { kernel, arguments, convention, size });
    let finished = stream.sync_backend();
    let describe = |error| Operation::Kernel(name.to_owned()).failed(error);
    match queued {
        Err(error) if error.kind != ErrorKind::KernelFault => {
            Err(Failure::NothingRan(describe(error)))
        }
        queued => queued.and(finished).map_err(|error| Failure::KernelRan(describe(error))),
    }
}
