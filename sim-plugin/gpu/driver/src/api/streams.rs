//! Streams and events.

use std::sync::Arc;

use super::Out;
use crate::cuda::status::*;
use crate::cuda::{Outcome, flag};
use crate::driver::{Handle, State};
use crate::stream::{Event, Point, Work};

/// It takes the stream, a status and the caller's own word.
type Callback = unsafe extern "C" fn(Handle, u32, usize);

/// Where an event was last recorded, if it was. Unlike recording it, this works from any context.
fn point_of(state: &mut State, event: Handle) -> Outcome<Option<Point>> {
    state.current()?;
    let point =
        state.events.get(&event).map(|event| event.recorded.as_ref().map(|(point, _)| *point));
    point.ok_or_else(|| state.refuse(INVALID_HANDLE, "the event does not exist"))
}

api! {
    fn cuStreamCreate(driver, out: Out<Handle>, flags: u32) {
        let context = driver.current()?;
        driver.require(flags <= flag::STREAM_NON_BLOCKING, INVALID_VALUE, "the flags are unknown")?;
        out.set(driver.create_stream(context, flags != flag::STREAM_NON_BLOCKING))?
    }

    fn cuStreamDestroy_v2(driver, stream: Handle) {
        driver.destroy_stream(stream)?
    }

    fn cuStreamSynchronize(driver, stream: Handle) {
        driver.in_context_of(stream, |driver| {
            let (_, stream) = driver.stream(stream)?;
            driver.finish_stream(stream)
        })?
    }

    fn cuStreamQuery(driver, stream: Handle) {
        driver.in_context_of(stream, |driver| {
            let (_, stream) = driver.stream(stream)?;
            let end = driver.streams.end_of(stream);
            driver.query(end)
        })?
    }

    fn cuStreamWaitEvent(driver, stream: Handle, event: Handle, flags: u32) {
        driver.in_context_of(stream, |driver| {
            let (_, stream) = driver.stream(stream)?;
            driver.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
            if let Some(point) = point_of(driver, event)? {
                driver.enqueue(stream, Work::Wait(point))?;
            }
            Ok(())
        })?
    }

    fn cuStreamAddCallback(driver, stream: Handle, callback: Option<Callback>, word: usize, flags: u32) {
        let ((_, own), callback) = (driver.stream(stream)?, callback.ok_or(INVALID_VALUE)?);
        driver.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        // SAFETY: the caller has given the function for this.
        driver.enqueue(own, Work::Callback(Box::new(move || unsafe { callback(stream, 0, word) })))?
    }

    fn cuEventCreate(driver, out: Out<Handle>, flags: u32) {
        let (context, handle) = (driver.current()?, driver.new_handle());
        out.set(handle)?;
        let is_timed = flags & flag::EVENT_DISABLE_TIMING == 0;
        driver.events.insert(handle, Event { context, is_timed, recorded: None })
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        driver.event(event)?;
        driver.events.remove(&event)
    }

    fn cuEventRecord(driver, event: Handle, stream: Handle) {
        driver.in_context_of(stream, |driver| {
            driver.event(event)?;
            let ((_, stream), time) = (driver.stream(stream)?, Arc::default());
            let point = driver.enqueue(stream, Work::Mark(Arc::clone(&time)))?;
            driver.event(event)?.recorded = Some((point, time));
            Ok(())
        })?
    }

    fn cuEventSynchronize(driver, event: Handle) {
        let point = point_of(driver, event)?;
        // NVIDIA's driver returns at once, but a caller that waits for nothing has made a mistake.
        let point = point.ok_or_else(|| driver.refuse(INVALID_VALUE, "the event was never recorded"))?;
        driver.run_until(point)?
    }

    fn cuEventQuery(driver, event: Handle) {
        point_of(driver, event)?.map_or(Ok(()), |point| driver.query(point))?
    }

    fn cuEventElapsedTime(driver, milliseconds: Out<f32>, start: Handle, end: Handle) {
        let mut time_of = |event| match driver.event(event)? {
            Event { is_timed: true, recorded: Some((_, time)), .. } => time.get().copied().ok_or(NOT_READY),
            _ => Err(INVALID_HANDLE),
        };
        let (start, end) = (time_of(start)?, time_of(end)?);
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)?
    }
}

/// LLVM's libomptarget asks for the first version of this function, which differs in nothing here.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuEventDestroy(event: Handle) -> u32 {
    // SAFETY: no pointer is passed.
    unsafe { cuEventDestroy_v2(event) }
}
