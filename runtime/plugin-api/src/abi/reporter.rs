//! How a plugin tells the runtime of a mistake in the program.

use super::Slice;

/// When the runtime is to report a finding.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Urgency {
    /// When the construct or routine that this thread is in returns. The finding can then name that
    /// construct and its variables. Inside a call from the runtime, only this is allowed.
    OnReturn = 0,
    /// At once.
    Now = 1,
    /// At once, and then the program ends, unless the user has suppressed the finding.
    Fatal = 2,
}

/// The runtime's function that takes findings. Any thread may call it, for as long as the process lives.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Reporter(unsafe extern "C" fn(u32, Slice<u8>, Slice<u8>, Slice<u8>));

/// The runtime's side of a [`Reporter`].
pub trait Receiver {
    /// Takes the arguments of [`Reporter::report`]. It must not panic.
    fn receive(urgency: Urgency, kind: &str, message: &str, details: &str);
}

impl Reporter {
    /// The reporter that leads to a receiver.
    pub const fn to<R: Receiver>() -> Self {
        unsafe extern "C" fn call<R: Receiver>(
            urgency: u32,
            kind: Slice<u8>,
            message: Slice<u8>,
            details: Slice<u8>,
        ) {
            let urgency = Urgency::from_repr(urgency).unwrap_or(Urgency::OnReturn);
            // SAFETY: the caller lends the texts for this call.
            let [kind, message, details] = [kind, message, details].map(|it| unsafe { it.text() });
            R::receive(urgency, &kind, &message, &details);
        }
        Self(call::<R>)
    }

    /// Reports a finding. `kind` is a name such as `out-of-bounds`, `message` says in one line what
    /// happened, and `details` is empty or a JSON object with the keys that `docs/plugins.md` lists.
    pub fn report(self, urgency: Urgency, kind: &str, message: &str, details: &str) {
        let [kind, message, details] = [kind, message, details].map(|it| Slice::of(it.as_bytes()));
        // SAFETY: the texts are valid during the call.
        unsafe { self.0(urgency as u32, kind, message, details) }
    }
}
