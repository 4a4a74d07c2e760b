//! The routines of MPI that take buffers, in all their forms, and the hook for each.

use simrun_sys::intercept::{Call, Hook};
use simrun_sys::signal;

use crate::abi::Mpi;
use crate::arguments::{Arguments, programs_caller};
use crate::buffer::{Block, Role, Role::*};
use crate::collectives::Division::*;
use crate::requests::{self, Statuses};

/// Collects a call's buffers. It may stop early, once it has them all.
type Describe = fn(&mut Arguments<'_>) -> Option<()>;

/// What follows the arguments that all forms of a routine share.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    /// Nothing, in its blocking form.
    Plain,
    /// A status, in its blocking form.
    WithStatus,
    /// An info object, in its persistent form.
    Collective,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Blocking,
    NonBlocking,
    Persistent,
}

/// A routine's family, the number of arguments that its forms share, and its buffers.
#[rustfmt::skip]
fn routine(name: &str) -> Option<(Family, usize, Describe)> {
    use Family::*;
    Some(match name {
        "send" | "bsend" | "ssend" | "rsend" => (Plain, 6, |it| it.message(0, Send, 3)),
        "recv" => (WithStatus, 6, |it| it.message(0, Receive, 3)),
        "mrecv" => (WithStatus, 4, |it| it.only(0, Receive)),
        "sendrecv" => (WithStatus, 11, |it| it.exchange((0, 3), (5, 8), Receive)),
        "sendrecv_replace" => (WithStatus, 8, |it| it.exchange((0, 3), (0, 5), Receive)),
        "psend" => (Collective, 7, |it| it.partitions(Expose)),
        "precv" => (Collective, 7, |it| it.partitions(Fill)),
        "pack" => (Plain, 7, |it| it.pack((0, Send), (3, Fill), Block::new(it.count(1), it.word(2)))),
        "unpack" => (Plain, 7, |it| it.pack((3, Fill), (0, Send), Block::new(it.count(4), it.word(5)))),

        "bcast" => (Collective, 5, |it| it.broadcast()),
        "gather" => (Collective, 8, |it| it.gather(Even)),
        "gatherv" => (Collective, 9, |it| it.gather(Varying)),
        "scatter" => (Collective, 8, |it| it.scatter(Even)),
        "scatterv" => (Collective, 9, |it| it.scatter(Varying)),
        "allgather" => (Collective, 7, |it| it.all_gather(Even)),
        "allgatherv" => (Collective, 8, |it| it.all_gather(Varying)),
        "alltoall" => (Collective, 7, |it| it.all_to_all(Even)),
        "alltoallv" => (Collective, 9, |it| it.all_to_all(Varying)),
        "alltoallw" => (Collective, 9, |it| it.all_to_all(Typed)),
        "neighbor_allgather" => (Collective, 7, |it| it.neighbour_all_gather(Even)),
        "neighbor_allgatherv" => (Collective, 8, |it| it.neighbour_all_gather(Varying)),
        "neighbor_alltoall" => (Collective, 7, |it| it.neighbour_all_to_all(Even)),
        "neighbor_alltoallv" => (Collective, 9, |it| it.neighbour_all_to_all(Varying)),
        "neighbor_alltoallw" => (Collective, 9, |it| it.neighbour_all_to_all(TypedWide)),
        "reduce" => (Collective, 7, |it| it.reduce()),
        "allreduce" | "scan" => (Collective, 6, |it| it.all_reduce()),
        "exscan" => (Collective, 6, |it| it.scan_exclusively()),
        "reduce_scatter" => (Collective, 6, |it| it.reduce_and_scatter(Varying)),
        "reduce_scatter_block" => (Collective, 6, |it| it.reduce_and_scatter(Even)),
        "reduce_local" => (Plain, 5, |it| it.reduce_locally()),

        "file_write" | "file_write_all" | "file_write_shared" | "file_write_ordered" => (WithStatus, 4, |it| it.only(1, Send)),
        "file_write_at" | "file_write_at_all" => (WithStatus, 5, |it| it.only(2, Send)),
        "file_read" | "file_read_all" | "file_read_shared" | "file_read_ordered" => (WithStatus, 4, |it| it.only(1, Receive)),
        "file_read_at" | "file_read_at_all" => (WithStatus, 5, |it| it.only(2, Receive)),

        // What `MPI_Get` will bring counts as written at once, since nothing may use it meanwhile.
        "put" => (Plain, 8, |it| it.message(0, Send, 3)),
        "get" => (Plain, 8, |it| it.message(0, Fill, 3)),
        "rput" | "accumulate" => (Plain, 9, |it| it.message(0, Send, 3)),
        "rget" => (Plain, 9, |it| it.message(0, Fill, 3)),
        "raccumulate" => (Plain, 10, |it| it.message(0, Send, 3)),
        "win_create" => (Plain, 6, |it| it.window()),
        _ => return None,
    })
}

impl Arguments<'_> {
    fn only(&mut self, position: usize, role: Role) -> Option<()> {
        self.add_plain(position, role);
        Some(())
    }

    /// A buffer that goes to or comes from the rank at `peer`.
    fn message(&mut self, position: usize, role: Role, peer: usize) -> Option<()> {
        self.is_process(peer).then(|| self.add_plain(position, role))
    }

    fn exchange(
        &mut self,
        sent: (usize, usize),
        received: (usize, usize),
        role: Role,
    ) -> Option<()> {
        self.message(sent.0, Send, sent.1);
        self.message(received.0, role, received.1)
    }

    fn partitions(&mut self, role: Role) -> Option<()> {
        let block = Block::new(self.int(1) as isize * self.word(2) as isize, self.word(3));
        self.is_process(4).then(|| self.add(0, role, [block]))
    }

    /// The packed buffer's size and position follow its address. Both libraries pack without gaps or headers.
    fn pack(&mut self, typed: (usize, Role), packed: (usize, Role), block: Block) -> Option<()> {
        let size = (block.count > 0).then(|| self.mpi.measures(block.datatype))??.size as isize;
        let bytes_before = self.count_at(packed.0 + 2, 0);
        self.add(typed.0, typed.1, [block]);
        self.add(
            packed.0,
            packed.1,
            [Block { bytes_before, ..Block::new(block.count * size, self.mpi.byte) }],
        );
        Some(())
    }

    fn window(&mut self) -> Option<()> {
        self.add(0, Expose, [Block::new(self.word(1) as isize, self.mpi.byte)]);
        Some(())
    }
}

/// The hook for one of the library's symbols, if it needs one.
pub fn hook(mpi: &'static Mpi, symbol: &str) -> Option<Hook> {
    // Open MPI 4 has the persistent collectives under `MPIX_`. Names in capitals are Fortran's.
    let name =
        symbol.split_once('_').filter(|_| symbol.contains(char::is_lowercase))?.1.to_lowercase();
    let (name, is_large) = name.strip_suffix("_c").map_or((&*name, false), |name| (name, true));
    if let "init" | "init_thread" | "session_init" = name {
        return Some(Box::new(keep_signal_handlers));
    }
    if let Some(hook) = requests::hook(mpi, name) {
        return Some(hook);
    }
    let blocking = name
        .strip_prefix('i')
        .map(Into::into)
        .unwrap_or_else(|| name.replacen("file_i", "file_", 1));
    let forms = [
        (Some(name), Form::Blocking),
        (Some(&*blocking), Form::NonBlocking),
        (name.strip_suffix("_init"), Form::Persistent),
    ];
    let (form, (family, shared, describe)) =
        forms.into_iter().find_map(|(name, form)| Some((form, routine(name?)?)))?;
    // MPICH leaves the count in the status of these at zero.
    let describe: Describe = match name {
        "isendrecv" => |it| it.exchange((0, 3), (5, 8), Fill),
        "isendrecv_replace" => |it| it.exchange((0, 3), (0, 5), Fill),
        _ => describe,
    };
    let routine = Routine { mpi, family, form, shared, is_large, describe };
    // SAFETY: the table follows the standard's prototypes.
    Some(Box::new(move |call| unsafe { routine.run(call) }))
}

struct Routine {
    mpi: &'static Mpi,
    family: Family,
    form: Form,
    shared: usize,
    is_large: bool,
    describe: Describe,
}

impl Routine {
    /// # Safety
    /// The call must be of this routine.
    unsafe fn run(&self, call: &mut Call) {
        let Self { mpi, family, form, shared, is_large, describe } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            let mut arguments = Arguments::new(mpi, call, is_large);
            describe(&mut arguments);
            let (positions, buffers): (Vec<_>, Vec<_>) = arguments.buffers.into_iter().unzip();
            let caller = programs_caller(call);
            for (position, buffer) in positions.into_iter().zip(&buffers) {
                call.set_argument(position, buffer.address_for_mpi());
                if form != Form::Persistent {
                    buffer.note_start(caller);
                }
            }
            if form == Form::Blocking {
                let statuses =
                    (family == Family::WithStatus).then(|| Statuses::new(mpi, call, shared, 1));
                let has_succeeded =
                    call.forward_unhooked(shared + usize::from(statuses.is_some())) as i32 == 0;
                let received = || statuses.as_ref().filter(|_| has_succeeded)?.received_bytes(0);
                return buffers.iter().for_each(|buffer| buffer.note_end(received, caller));
            }
            let request =
                shared + usize::from(form == Form::Persistent && family == Family::Collective);
            if call.forward_unhooked(request + 1) as i32 == 0 {
                requests::add(
                    mpi.handle_at(call.argument(request), 0),
                    buffers,
                    form == Form::Persistent,
                );
            }
        }
    }
}

/// MPI loads libraries that take over the signals of a crash, through which a device that has already
/// started learns that the host has used its memory.
fn keep_signal_handlers(call: &mut Call) {
    // SAFETY: none of the routines that start MPI has more arguments.
    signal::keeping_handlers(|| unsafe { call.forward(4) });
}
