//! Follows what the runtime does.

mod construct;
mod copies;
mod memory;

pub use construct::Construct;
pub use memory::{Allocation, allocation_near, forget_devices, was_freed};
use simrun_findings::checker::Note;
use simrun_findings::{Sink, SourcePlace};

use crate::thread::{self, Thread};
use crate::{SINK, host};

#[unsafe(no_mangle)]
extern "C" fn simrun_check_note(note: &Note<'_>, sink: Sink) {
    SINK.get_or_init(|| sink);
    if matches!(note, Note::Began { .. })
        && thread::IS_OFF.load(std::sync::atomic::Ordering::Relaxed)
    {
        crate::wording::give_up(format_args!(
            "check this process: it was forked while another thread was busy"
        ));
    }
    thread::keeping_errno(|| thread::with(|thread| take(thread, note)));
}

fn take(thread: &mut Thread, note: &Note<'_>) {
    let Thread { construct, strand, .. } = thread;
    match (*note, construct.as_mut()) {
        (Note::Declared { host, len }, _) => host::globals::declare(host, len),
        (Note::Began { device, directive, file, line }, _) => {
            let site = file.get().map(|file| SourcePlace { file: file.into(), line });
            *construct = Some(Construct::begin(device, directive, site, strand));
        }
        (Note::Item { base, begin, len, to, from, name }, Some(construct)) => {
            construct.add_item(base, begin..begin + len, (to, from), name.get());
        }
        (Note::Launching, Some(construct)) => construct.launch(strand),
        (Note::Finished, Some(construct)) => construct.finish(),
        (Note::Ended, _) => construct.take().into_iter().for_each(|it| it.end(strand)),
        (Note::Allocated { device, address, len, view }, _) => {
            memory::allocate(device, address..address + len, view.addr());
        }
        (Note::Freed { device, address }, construct) => {
            let Some(bytes) = memory::free(device, address) else { return };
            construct.into_iter().for_each(|construct| construct.forget(&bytes));
            strand.forget(bytes);
        }
        (Note::Mapped { device, host, address, len, view, name }, construct) => {
            let site = construct.as_ref().and_then(|construct| construct.site.clone());
            memory::map(device, host..host + len, (address, view.addr()), name.get(), site);
            construct.into_iter().for_each(|construct| construct.count(device, address));
        }
        (Note::Counted { device, address }, Some(construct)) => construct.count(device, address),
        (Note::Unmapped { device, address }, _) => memory::unmap(device, address),
        (Note::Copied { from, to, len }, construct) => {
            copies::copy(Some(from), to, len, construct, strand)
        }
        (Note::Filled { device, address, len }, construct) => {
            let to = simrun_findings::checker::End::Device(device, address);
            copies::copy(None, to, len, construct, strand);
        }
        (_, None) => {}
    }
}
