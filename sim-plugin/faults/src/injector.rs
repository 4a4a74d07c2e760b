//! The verdict on each operation of one plugin: which faults strike it, and what they do.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use simrun_events::tally::{self, Count};
use simrun_events::{Call, Event, Op, Subject};
use simrun_plugin_api::{Error, ErrorKind, Result};
use simrun_scenario::config::{Effect, Fault, When};

use crate::{Layer, context, draw};

/// The status of a program that is ended for hanging, as from timeout(1).
const HUNG: i32 = 124;

pub struct Injector {
    pub layer: Arc<Layer>,
    devices: Vec<Counts>,
}

/// One device's history.
struct Counts {
    /// The calls of each operation.
    calls: [AtomicU64; Op::Sync as usize + 1],
    /// For each fault, the calls that its filter has admitted.
    admitted: Vec<AtomicU64>,
    lost: OnceLock<Error>,
}

/// What becomes of an operation that goes ahead.
#[derive(Default)]
pub struct Verdict {
    pub delay: Duration,
    /// Decides which byte is damaged, if one is.
    pub corrupt: Option<u64>,
}

impl Injector {
    pub fn new(layer: Arc<Layer>) -> Self {
        let counts = |_| Counts {
            calls: Default::default(),
            admitted: layer.config.faults.iter().map(|_| AtomicU64::new(0)).collect(),
            lost: OnceLock::new(),
        };
        Self { devices: layer.config.devices.iter().map(counts).collect(), layer }
    }

    /// Fails if a fault has lost the device.
    pub fn check_alive(&self, device: u32) -> Result<()> {
        let lost = self.devices.get(device as usize).and_then(|counts| counts.lost.get());
        lost.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// As [`Injector::judge`], for an operation that takes its delay before it begins.
    pub fn admit(&self, device: u32, op: Op, subject: Subject<'_>) -> Result<Verdict> {
        self.judge(device, op, subject).inspect(|verdict| self.layer.wait(device, verdict.delay))
    }

    /// Counts an operation, and lets the faults that strike it take effect in order.
    pub fn judge(&self, device: u32, op: Op, subject: Subject<'_>) -> Result<Verdict> {
        self.check_alive(device)?;
        let counts = &self.devices[device as usize];
        let nth = counts.calls[op as usize].fetch_add(1, Relaxed) + 1;
        let call = Call { device, op, nth, subject, site: "" };
        if self.layer.config.census {
            self.note(call, None);
        }
        // Every fault counts the call, even if an earlier one makes it fail.
        let faults = self.layer.config.faults.iter().enumerate();
        let striking: Vec<_> = faults.filter(|fault| self.strikes(*fault, &call)).collect();

        let mut verdict = Verdict::default();
        for (position, fault) in striking {
            tally::fired(position);
            self.note(call, Some(position));
            let failure = match fault.effect {
                Effect::Delay(delay) => {
                    verdict.delay = verdict.delay.saturating_add(delay);
                    continue;
                }
                Effect::Corrupt => {
                    verdict.corrupt = Some(draw(self.layer.config.seed, (device, op, nth)));
                    continue;
                }
                Effect::Hang(limit) => hang(call, limit),
                Effect::Fail => injected(ErrorKind::Failed, &format!("makes `{op}` fail")),
                Effect::LoseDevice => {
                    let lost = || injected(ErrorKind::Lost, &format!("loses the device at `{op}`"));
                    counts.lost.get_or_init(lost).clone()
                }
            };
            self.layer.wait(device, verdict.delay);
            return Err(failure);
        }
        Ok(verdict)
    }

    fn strikes(&self, (position, fault): (usize, &Fault), call: &Call<'_>) -> bool {
        if fault.op != call.op
            || fault.device.is_some_and(|device| device != call.device)
            || fault.rank.is_some_and(|rank| rank != self.layer.rank)
            || !fault.filter.admits(&call.subject)
        {
            return false;
        }
        let count = self.devices[call.device as usize].admitted[position].fetch_add(1, Relaxed) + 1;
        match fault.when {
            When::Always => true,
            When::Nth(nth) => count == nth,
            When::FromNth(nth) => count >= nth,
            When::Probability(chance) => {
                let number =
                    draw(self.layer.config.seed, (position, self.layer.rank, call.device, count));
                ((number >> 11) as f64) < chance * (1u64 << 53) as f64
            }
        }
    }

    fn note(&self, call: Call<'_>, fault: Option<usize>) {
        let call = Call { site: &context::site(), ..call };
        (self.layer.emit)(&fault.map_or(Event::Called(call), |fault| Event::Struck(fault, call)));
    }
}

fn injected(kind: ErrorKind, deed: &str) -> Error {
    Error::injected(kind, format!("injected fault: the scenario {deed}"))
}

/// Other threads go on meanwhile, and may end the program first.
fn hang(call: Call<'_>, limit: Duration) -> ! {
    std::thread::sleep(limit);
    // SAFETY: a null stream means all streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    let call = Call { site: &context::site(), ..call };
    tally::count(Count::Stops);
    simrun_sys::print(
        "error",
        format_args!("timed out: {call} hung for {limit:?} (injected fault)"),
    );
    // SAFETY: ending the process has no preconditions. Exit handlers could wait for this thread.
    unsafe { libc::_exit(HUNG) }
}
