//! Streams, events, and when queued work runs.
//!
//! Work runs when somebody waits for it, on the thread that waits. So a program that leaves out a wait
//! sees the old data, and the streams of different threads run at once.
//!
//! A correct program may also expect progress without waiting in the driver: it may poll, or its
//! kernel may wait for one on another stream. A query therefore starts a stream on a thread of its own,
//! and so does a timer once the stream has been left alone for [`UNATTENDED_FOR`].

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use simrun_sys::thread::spawn;

use crate::client::stop_untested;
use crate::cuda::Outcome;
use crate::cuda::status::*;
use crate::device::this_thread;
use crate::driver::{Driver, Handle, IS_IN_CALLBACK, State, guarded};
use crate::memory::{End, Transfer};
use crate::module::QueuedLaunch;

/// How long work waits for somebody to ask for it.
const UNATTENDED_FOR: Duration = Duration::from_millis(250);
/// How often the timer looks.
const TICK: Duration = Duration::from_millis(50);
/// `CU_STREAM_LEGACY`, which names the default stream as a null handle does.
const LEGACY_STREAM: Handle = 1;

/// A piece of a stream's work.
pub enum Work {
    Transfer(Transfer),
    Kernel(Box<QueuedLaunch>),
    /// The stream goes on only when another has come this far.
    Wait(Point),
    /// An event notes the time.
    Mark(Arc<OnceLock<Instant>>),
    Callback(Box<dyn FnOnce() + Send>),
    /// Nothing is left to do.
    Cancelled,
}

/// The moment when a stream has finished its first `count` pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    stream: Handle,
    count: u64,
}

struct Stream {
    context: Handle,
    /// Whether it and its context's default stream wait for each other.
    is_blocking: bool,
    pending: VecDeque<Work>,
    queued: u64,
    finished: u64,
    /// The thread that is running its next piece of work.
    runner: Option<u64>,
    /// Whether a thread has been started for it.
    has_thread: bool,
    /// When it last made progress, or got work while it had none.
    attended_at: Instant,
    /// A destroyed stream stays until its work is done.
    is_destroyed: bool,
}

/// The streams of all contexts.
#[derive(Default)]
pub struct Streams {
    all: BTreeMap<Handle, Stream>,
    /// The pageable memory that queued copies will write, each with the end of its copy.
    downloads: VecDeque<(Range<usize>, Point)>,
    has_timer: bool,
}

/// A point in a stream, once it has been recorded.
pub struct Event {
    pub context: Handle,
    pub is_timed: bool,
    pub recorded: Option<(Point, Arc<OnceLock<Instant>>)>,
}

impl Streams {
    /// The context of each stream that has not been destroyed, by its handle.
    pub fn owners(&self) -> impl Iterator<Item = (Handle, Handle)> {
        self.all.iter().filter(|(_, it)| !it.is_destroyed).map(|(handle, it)| (*handle, it.context))
    }

    /// The end of all that has been queued on a stream.
    pub fn end_of(&self, stream: Handle) -> Point {
        Point { stream, count: self.all.get(&stream).map_or(0, |it| it.queued) }
    }

    fn is_reached(&self, point: Point) -> bool {
        self.all.get(&point.stream).is_none_or(|stream| stream.finished >= point.count)
    }

    /// The ends of the unfinished streams that pass a test.
    fn unfinished(&self, is_wanted: impl Fn(Handle, &Stream) -> bool) -> Vec<Point> {
        let wanted = self
            .all
            .iter()
            .filter(|(handle, it)| it.finished < it.queued && is_wanted(**handle, it));
        wanted.map(|(handle, _)| self.end_of(*handle)).collect()
    }

    /// Drops a context's copies to pageable memory, which nobody has waited for and which may be gone.
    pub fn cancel_downloads(&mut self, context: Handle) {
        let streams = self.all.values_mut().filter(|stream| stream.context == context);
        for work in streams.flat_map(|stream| &mut stream.pending) {
            if matches!(work, Work::Transfer(Transfer { to: End::Pageable(_), .. })) {
                *work = Work::Cancelled;
            }
        }
    }

    pub fn remove_all(&mut self, context: Handle) {
        self.all.retain(|_, stream| stream.context != context);
    }

    fn remove_if_done(&mut self, stream: Handle) {
        if self.all.get(&stream).is_some_and(|it| it.is_destroyed && it.finished == it.queued) {
            self.all.remove(&stream);
        }
    }

    /// Has a thread of the driver's run a stream, unless one does.
    fn start_in_background(&mut self, handle: Handle) {
        let Some(stream) = self.all.get_mut(&handle).filter(|stream| !stream.has_thread) else {
            return;
        };
        stream.has_thread = true;
        start_thread(c"simrun-stream", move |driver| {
            loop {
                let end = driver.streams.end_of(handle);
                if driver.streams.is_reached(end) || driver.advance(end, false).is_err() {
                    break;
                }
            }
            driver.streams.all.get_mut(&handle).into_iter().for_each(|it| it.has_thread = false);
        });
    }
}

/// These threads end when they have nothing to do, so they never keep a program alive.
fn start_thread(name: &'static CStr, job: impl FnOnce(&mut Driver) + Send + 'static) {
    spawn(name, || guarded(|| job(&mut Driver::lock()))).unwrap_or_else(|cause| {
        stop_untested(format_args!("the virtual GPU cannot start a thread: {cause}"))
    });
}

/// Starts the streams that have been left alone, for as long as any has work.
fn run_timer(driver: &mut Driver) {
    loop {
        driver.unlocked(|| std::thread::sleep(TICK));
        let is_live = |stream: &Stream| driver.contexts[&stream.context].sticky.is_none();
        if driver.is_shut_down || driver.streams.unfinished(|_, it| is_live(it)).is_empty() {
            driver.streams.has_timer = false;
            return;
        }
        let is_overdue =
            |it: &Stream| it.runner.is_none() && it.attended_at.elapsed() > UNATTENDED_FOR;
        for point in driver.streams.unfinished(|_, it| is_live(it) && is_overdue(it)) {
            driver.streams.start_in_background(point.stream);
        }
    }
}

impl State {
    pub(crate) fn create_stream(&mut self, context: Handle, is_blocking: bool) -> Handle {
        let (handle, attended_at) = (self.new_handle(), Instant::now());
        let (pending, queued, finished, runner, has_thread, is_destroyed) = Default::default();
        let stream = Stream {
            context,
            is_blocking,
            pending,
            queued,
            finished,
            runner,
            has_thread,
            attended_at,
            is_destroyed,
        };
        self.streams.all.insert(handle, stream);
        handle
    }

    pub(crate) fn destroy_stream(&mut self, handle: Handle) -> Outcome {
        self.require_owner(self.owner_of_stream(handle))?;
        self.streams.all.entry(handle).and_modify(|stream| stream.is_destroyed = true);
        self.streams.remove_if_done(handle);
        Ok(())
    }

    fn owner_of_stream(&self, handle: Handle) -> Option<Handle> {
        self.streams.all.get(&handle).filter(|it| !it.is_destroyed).map(|it| it.context)
    }

    /// Requires a stream of the current context, which must not be lost. Returns the context, and the
    /// stream's own handle.
    pub(crate) fn stream(&mut self, handle: Handle) -> Outcome<(Handle, Handle)> {
        let context = self.current()?;
        if handle <= LEGACY_STREAM {
            return Ok((context, self.contexts[&context].default_stream));
        }
        self.require_owner(self.owner_of_stream(handle)).map(|()| (context, handle))
    }

    /// The work of other streams that new work on this one must follow. A default stream waits for
    /// all the blocking streams of its context, and they wait for it.
    fn predecessors(&self, handle: Handle) -> Vec<Point> {
        let Some(stream) = self.streams.all.get(&handle).filter(|it| it.is_blocking) else {
            return Vec::new();
        };
        let default = self.contexts[&stream.context].default_stream;
        self.streams.unfinished(|other, it| {
            let is_blocking = it.context == stream.context && it.is_blocking;
            is_blocking && other != handle && [handle, other].contains(&default)
        })
    }

    /// Whether new work on a stream would have nothing to wait for.
    pub(crate) fn is_idle(&self, stream: Handle) -> bool {
        self.streams.is_reached(self.streams.end_of(stream)) && self.predecessors(stream).is_empty()
    }

    /// Adds work to a stream, and returns the point after it.
    pub(crate) fn enqueue(&mut self, handle: Handle, work: Work) -> Outcome<Point> {
        let download = match work {
            Work::Transfer(Transfer { to: End::Pageable(at), len, .. }) => Some(at..at + len),
            _ => None,
        };
        let waits = self.predecessors(handle).into_iter().map(Work::Wait);
        let streams = &mut self.streams;
        let stream = streams.all.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        if stream.finished == stream.queued {
            stream.attended_at = Instant::now();
        }
        for work in waits.chain([work]) {
            stream.pending.push_back(work);
            stream.queued += 1;
        }
        let point = streams.end_of(handle);
        while streams.downloads.front().is_some_and(|(_, end)| streams.is_reached(*end)) {
            streams.downloads.pop_front();
        }
        streams.downloads.extend(download.map(|range| (range, point)));
        if !self.probe.is_on && !std::mem::replace(&mut streams.has_timer, true) {
            start_thread(simrun_gpu_engine::TIMER_THREAD, run_timer);
        }
        Ok(point)
    }

    /// Says whether a point has been reached. If it has not, the work before it starts.
    pub(crate) fn query(&mut self, point: Point) -> Outcome {
        if self.streams.is_reached(point) {
            return Ok(());
        }
        self.streams.start_in_background(point.stream);
        Err(NOT_READY)
    }

    /// Requires an event of the current context.
    pub(crate) fn event(&mut self, handle: Handle) -> Outcome<&mut Event> {
        self.require_owner(self.events.get(&handle).map(|event| event.context))?;
        self.events.get_mut(&handle).ok_or(INVALID_HANDLE)
    }
}

impl Driver {
    /// Makes a call in the context that owns a stream, whichever is current.
    ///
    /// LLVM's libomptarget launches, waits and polls from threads that have another context or none, so
    /// NVIDIA's driver must allow that. Its manual does not promise it, so Simrun's own plugin is still
    /// held to the current context.
    pub fn in_context_of(
        &mut self,
        stream: Handle,
        call: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let is_strict = self.client.is_attached || self.probe.is_on;
        let Some(owner) = self.owner_of_stream(stream).filter(|_| !is_strict) else {
            return call(self);
        };
        self.push_context(owner)?;
        let outcome = call(self);
        self.pop_context();
        outcome
    }

    /// Runs a stream's work up to a point, or waits for the thread that is running it.
    pub fn run_until(&mut self, point: Point) -> Outcome {
        self.advance(point, true)
    }

    /// Runs all of a stream's work, and that of the streams which it would have to follow.
    pub fn finish_stream(&mut self, stream: Handle) -> Outcome {
        let ends = self.predecessors(stream).into_iter().chain([self.streams.end_of(stream)]);
        ends.into_iter().try_for_each(|end| self.run_until(end))
    }

    pub fn finish_context(&mut self, context: Handle) -> Outcome {
        let ends = self.streams.unfinished(|_, stream| stream.context == context);
        ends.into_iter().try_for_each(|end| self.run_until(end))
    }

    /// Completes the queued copies that write to some pageable memory.
    pub fn finish_downloads(&mut self, memory: Range<usize>) -> Outcome {
        let overlaps = |range: &Range<usize>| range.start < memory.end && memory.start < range.end;
        let downloads = self.streams.downloads.iter().filter(|(range, _)| overlaps(range));
        let ends: Vec<_> = downloads.map(|(_, end)| *end).collect();
        ends.into_iter().try_for_each(|end| self.run_until(end))
    }

    /// `is_in_call` says whether the thread is the program's, in one of its calls of the driver.
    fn advance(&mut self, point: Point, is_in_call: bool) -> Outcome {
        loop {
            let state = &mut **self;
            let Some(stream) = state.streams.all.get_mut(&point.stream) else { return Ok(()) };
            let (context, owner) = (stream.context, &state.contexts[&stream.context]);
            if let Some(status) = owner.sticky.or(state.is_shut_down.then_some(DEINITIALIZED)) {
                return Err(status);
            }
            if stream.finished >= point.count {
                return Ok(());
            }
            match stream.runner {
                None => stream.runner = Some(this_thread()),
                // A signal handler has interrupted the work, perhaps to call `exit`.
                Some(thread) if thread == this_thread() => return Err(NOT_PERMITTED),
                Some(_) => {
                    self.wait_for_progress();
                    continue;
                }
            }
            let (work, gpu) = (stream.pending.pop_front(), owner.gpu);
            let outcome = work.map_or(Ok(()), |work| self.perform(work, gpu, is_in_call));
            if let (Some(context), Err(status)) = (self.contexts.get_mut(&context), outcome) {
                context.sticky.get_or_insert(status);
            }
            if let Some(stream) = self.streams.all.get_mut(&point.stream) {
                (stream.runner, stream.attended_at) = (None, Instant::now());
                stream.finished += 1;
            }
            self.streams.remove_if_done(point.stream);
            self.announce_progress();
            outcome?;
        }
    }

    fn perform(&mut self, work: Work, gpu: usize, is_in_call: bool) -> Outcome {
        match work {
            Work::Transfer(transfer) => self.transfer(transfer, gpu, is_in_call)?,
            Work::Kernel(launch) => self.run_kernel(*launch, gpu, is_in_call)?,
            Work::Wait(point) => self.advance(point, is_in_call)?,
            Work::Mark(time) => _ = time.set(Instant::now()),
            Work::Callback(callback) => self.unlocked(|| {
                IS_IN_CALLBACK.set(true);
                callback();
                IS_IN_CALLBACK.set(false);
            }),
            Work::Cancelled => {}
        }
        Ok(())
    }
}
