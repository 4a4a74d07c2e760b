//! The four constructs: choosing their device, and what becomes of their failures.

use simrun_plugin_api::{DeviceAddr, ErrorKind, HostAddr, KernelId, Launch, LaunchSize, Note};

use crate::devices::{Active, Slot};
use crate::mapping::{self, Entered};
use crate::runtime::mandatory;
use crate::stream::Stream;
use crate::{
    Construct, DeviceEvent, Directive, Error, MapFlags, MapItem, Milestone, Operation, Policy,
    Result, Runtime, Work,
};

/// Where a construct takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ran {
    /// On its device.
    OnDevice,
    /// On the host: the caller runs the host's version of the region.
    OnHost,
}

/// An error from any of these means that the program must stop.
impl Runtime {
    /// `#pragma omp target`
    pub fn target(
        &self,
        construct: &Construct<'_>,
        region: HostAddr,
        size: LaunchSize,
    ) -> Result<Ran> {
        self.run(Directive::Target, construct, |device| {
            self.events.milestone(Milestone::Launching);
            launch(device, construct, region, size).inspect_err(|failure| {
                if let Failure::NothingRan(_) = failure {
                    self.events.milestone(Milestone::LaunchRefused);
                }
            })
        })
    }

    /// `#pragma omp target enter data`. Gives `returned` the index and device address of each item
    /// that asks for it.
    pub fn enter_data(
        &self,
        construct: &Construct<'_>,
        mut returned: impl FnMut(usize, DeviceAddr),
    ) -> Result<Ran> {
        self.run(Directive::EnterData, construct, |device| {
            let mut entered = mapping::Entered::default();
            entered.enter(&mut Stream::new(device), construct, Directive::EnterData)?;
            let asking = (0..).zip(construct.items).filter(|(_, item)| item.has(MapFlags::RETURN));
            for (&address, (index, _)) in entered.addresses.iter().zip(asking) {
                returned(index, DeviceAddr(address as usize));
            }
            Ok(())
        })
    }

    /// `#pragma omp target exit data`
    pub fn exit_data(&self, construct: &Construct<'_>) -> Result<Ran> {
        self.run(Directive::ExitData, construct, |device| {
            Ok(mapping::exit_data(&mut Stream::new(device), construct)?)
        })
    }

    /// `#pragma omp target update`
    pub fn update(&self, construct: &Construct<'_>) -> Result<Ran> {
        self.run(Directive::Update, construct, |device| {
            Ok(mapping::update(&mut Stream::new(device), construct)?)
        })
    }

    fn run(
        &self,
        directive: Directive,
        construct: &Construct<'_>,
        work: impl FnOnce(Active<'_>) -> std::result::Result<(), Failure>,
    ) -> Result<Ran> {
        let Construct { site, items, .. } = *construct;
        let locate = |error: Error| error.at(site);
        let Some(slot) = self.choose(construct).map_err(locate)? else { return Ok(Ran::OnHost) };
        let Some(device) = self.activate(slot).map_err(locate)? else { return Ok(Ran::OnHost) };
        device.note(Note::Begin, || site.describe());
        device.emit(|| {
            DeviceEvent::Began(directive, site, items.iter().map(MapItem::describe).collect())
        });
        let outcome = work(device);
        device.emit(|| DeviceEvent::Ended(directive));
        device.note(Note::End, || Some(""));
        match outcome {
            Ok(()) => Ok(Ran::OnDevice),
            Err(Failure::NothingRan(error)) => {
                self.retire(slot, error, locate).map(|()| Ran::OnHost).map_err(locate)
            }
            Err(Failure::KernelRan(error)) => Err(locate(slot.blame(error))),
        }
    }

    /// A construct's device, or none for the host.
    fn choose(&self, construct: &Construct<'_>) -> Result<Option<&Slot>> {
        self.survey();
        let missing = match self.devices.get(construct.device) {
            Ok(Some(slot)) => return Ok(Some(slot)),
            _ if self.policy() == Policy::Disabled => return Ok(None),
            _ if self.devices.count() == 0 => None,
            Ok(None) => return Ok(None),
            Err(error) => Some(error),
        };
        let key = missing.as_ref().map(Error::to_string).unwrap_or_default();
        let explain = || {
            missing.unwrap_or_else(|| self.devices.explain_absence(&self.registry, &self.events))
        };
        if self.policy() == Policy::Mandatory {
            return Err(mandatory(explain()));
        }
        self.warn_once(key, || self.fall_back(explain()));
        Ok(None)
    }
}

// A target region on its device: map, launch, wait, unmap.

/// A construct's failure, by whether the host could still run the construct from its start.
enum Failure {
    NothingRan(Error),
    /// The kernel may have had effects, so it must not run a second time.
    KernelRan(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::NothingRan(error)
    }
}

fn launch(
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

    device.emit(|| {
        let (arguments, convention) = (&entered.addresses, construct.convention);
        let chosen =
            device.backend.launch_size(&Launch { kernel: id, arguments, convention, size });
        DeviceEvent::Sized(kernel.name(), chosen.unwrap_or(size))
    });
    let execute = || execute(&mut stream, construct, &mut entered, (id, kernel.name()), size);
    match device.work(|_| Work::Kernel(kernel.name(), size), execute) {
        Ok(()) => entered.exit(&mut stream, construct).map_err(Failure::KernelRan),
        Err(failure) => {
            entered.abandon(device, construct.items, matches!(failure, Failure::KernelRan(_)));
            Err(failure)
        }
    }
}

/// Runs the kernel to its end. The stream is idle afterwards, whatever happens.
fn execute(
    stream: &mut Stream<'_>,
    construct: &Construct<'_>,
    entered: &mut Entered,
    (kernel, name): (KernelId, &str),
    size: LaunchSize,
) -> Result<(), Failure> {
    let arguments = &mut entered.addresses;
    stream.device.slot.loader.translate_function_pointers(construct.items, arguments);
    let convention = construct.convention;
    let queued = stream.launch(&Launch { kernel, arguments, convention, size });
    let fetched = (entered.prefetches.iter().take_while(|_| queued.is_ok()))
        .try_for_each(|result| stream.prefetch(result.address, result.len));
    let finished = fetched.and(stream.sync_backend());
    let describe = |error| Operation::Kernel(name.to_owned()).failed(error);
    match queued {
        Err(error) if error.kind != ErrorKind::KernelFault => {
            Err(Failure::NothingRan(describe(error)))
        }
        queued => queued.and(finished).map_err(|error| Failure::KernelRan(describe(error))),
    }
}
