//! Streams and events.

use crate::state::{State, Stream, finish, run_until};
use crate::status::*;

const NON_BLOCKING: u32 = 1;

impl State {
    fn owns_event(&mut self, event: usize) -> Outcome {
        self.owns(self.events.get(&event).map(|(gpu, _)| *gpu))
    }
}

api! {
    fn cuStreamCreate(state, out: &mut usize, flags: u32) {
        let mut stream = Stream::default();
        stream.gpu = state.current()?;
        state.require(flags == NON_BLOCKING, INVALID_VALUE, "it would wait for the default stream")?;
        *out = state.new_handle();
        state.streams.insert(*out, stream);
    }

    fn cuStreamDestroy_v2(state, stream: usize) {
        let owner = state.streams.get(&stream).map(|stream| stream.gpu);
        state.owns(owner)?;
        state.streams.remove(&stream);
    }

    fn cuStreamSynchronize(state, stream: usize) {
        state.stream_gpu(stream)?;
        drop(state);
        finish(stream)?
    }

    fn cuEventCreate(state, out: &mut usize, _flags: u32) {
        let gpu = state.current()?;
        *out = state.new_handle();
        state.events.insert(*out, (gpu, None));
    }

    fn cuEventDestroy_v2(state, event: usize) {
        state.owns_event(event)?;
        state.events.remove(&event);
    }

    fn cuEventRecord(state, event: usize, stream: usize) {
        state.owns_event(event)?;
        let gpu = state.stream_gpu(stream)?;
        let point = (stream, state.streams[&stream].queued);
        state.events.insert(event, (gpu, Some(point)));
    }

    fn cuEventSynchronize(state, event: usize) {
        state.owns_event(event)?;
        state.current()?;
        let point = state.events[&event].1;
        state.require(point.is_some(), INVALID_VALUE, "the event was never recorded")?;
        drop(state);
        point.map_or(Ok(()), |(stream, count)| run_until(stream, count))?
    }
}
