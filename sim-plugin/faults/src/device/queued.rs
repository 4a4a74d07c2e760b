//! The way of queued work through the layer: its turn, its verdict and its time.

use std::sync::atomic::Ordering::Relaxed;

use simrun_plugin_api::{Error, ErrorKind, Queue, Result, Route};
use simrun_sim_config::{Action, Feature, Op, StepKind, Subject};

use super::FaultyDevice;
use crate::context;
use crate::lane::Lane;
use crate::work::Work;

impl FaultyDevice {
    /// The wrapped device's queue, once it has all of the work so far.
    pub(super) fn drained<'a>(&self, lane: &'a mut Lane) -> Result<&'a mut Queue> {
        lane.drain(&*self.inner, || self.alive().map(drop)).map(|()| &mut lane.inner)
    }

    pub(super) fn step(&self, kind: StepKind, name: &str, size: u64) -> Option<usize> {
        let turns = self.layer.turns.as_ref()?;
        let (construct, device) = (context::construct(), self.index);
        turns.step(Action { construct, device, kind, name: name.to_owned(), size })
    }

    /// Does an operation in this thread's turn. A construct keeps the turn afterwards.
    pub(super) fn in_turn(
        &self,
        op: Op,
        subject: Subject<'_>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.step(StepKind::Op(op), subject.name(), subject.size);
        let outcome = work();
        if context::construct().is_none() {
            self.layer.turns.iter().for_each(|turns| turns.release());
        }
        outcome
    }

    fn check_offered(&self, work: Work) -> Result<()> {
        let settings = |index: u32| self.layer.config.devices.get(index as usize);
        let has = |index, feature| settings(index).is_none_or(|device| device.has(feature));
        match work.route() {
            None if !has(self.index, Feature::Fill) => Err(Error::unsupported()),
            Some(Route::ToPeer { peer, .. }) => {
                if !(has(self.index, Feature::PeerAccess) && has(peer, Feature::PeerAccess)) {
                    return Err(Error::unsupported());
                }
                // This device is not the one that is lost.
                let its_fault = |error| {
                    Error::injected(ErrorKind::Failed, format!("its peer is gone: {error}"))
                };
                self.layer.check_alive(peer).map_err(its_fault)
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// As for [`Work::queue`].
    pub(super) unsafe fn transfer(&self, queue: &mut Queue, work: Work) -> Result<()> {
        let Self { inner, index, layer, .. } = self;
        let variable = &context::take_variable();
        self.check_offered(work)?;
        let subject = Subject { size: work.size() as u64, variable, ..Subject::default() };
        self.in_turn(work.op(), subject, || {
            let verdict = layer.judge(*index, work.op(), subject)?;
            let time = work.link(layer.settings(*index)).time(subject.size);
            let time = layer.pace.charge(*index, time.saturating_add(verdict.delay));
            let lane = Lane::of(queue);
            let may_wait = verdict.corrupt.is_none() && layer.turns.is_none();
            if may_wait && !time.is_zero() && !work.is_optional() && !self.has_crashed.load(Relaxed)
            {
                // SAFETY: the caller's promise.
                unsafe { lane.defer(work, time) };
                return Ok(());
            }
            let queue = self.drained(lane)?;
            std::thread::sleep(time);
            // SAFETY: the caller's promise.
            unsafe {
                work.queue(self.alive()?, queue)?;
                verdict.corrupt.map_or(Ok(()), |choice| work.corrupt(&**inner, queue, choice))
            }
        })
    }
}
