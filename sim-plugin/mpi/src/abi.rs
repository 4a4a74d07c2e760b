//! What differs between the binary interfaces of MPICH and Open MPI, and the questions that the hooks ask.

use std::ffi::c_int;
use std::sync::OnceLock;

use simrun_events::mpi;
use simrun_sys::loaded::{self, Handle};

/// A communicator, a datatype or a request: an `int` in MPICH, and a pointer in Open MPI.
pub type MpiHandle = usize;

/// The values in a library's `mpi.h`.
pub struct Abi {
    pub handle_bytes: usize,
    pub status_bytes: usize,
    pub status_ignore: usize,
    pub in_place: usize,
    pub proc_null: c_int,
    pub root: c_int,
    /// `MPI_COMBINER_NAMED`. The others follow it in the same order in both libraries.
    pub first_combiner: c_int,
    pub order_c: c_int,
    /// `MPI_DISTRIBUTE_BLOCK`, which `CYCLIC` and `NONE` follow.
    pub distribute_block: c_int,
    cartesian: c_int,
    graph: c_int,
}

const MPICH: Abi = Abi {
    handle_bytes: 4,
    status_bytes: 20,
    status_ignore: 1,
    in_place: usize::MAX,
    proc_null: -1,
    root: -3,
    first_combiner: 1,
    order_c: 56,
    distribute_block: 121,
    cartesian: 2,
    graph: 1,
};
const MPICH_BYTE: MpiHandle = 0x4c00_010d;

const OPEN_MPI: Abi = Abi {
    handle_bytes: 8,
    status_bytes: 24,
    status_ignore: 0,
    in_place: 1,
    proc_null: -2,
    root: -4,
    first_combiner: 0,
    order_c: 0,
    distribute_block: 0,
    cartesian: 1,
    graph: 2,
};

const DISTRIBUTED_GRAPH: c_int = 3;

/// Calls a function of the library, given its name without `PMPI_`. It gives `None` if the function
/// fails or is missing. Every argument is passed as a word, which suits an `int` too.
macro_rules! ask {
    ($mpi:expr, $name:literal $(, $argument:expr)*) => {{
        static FOUND: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        FOUND.get_or_init(|| $mpi.library.find(concat!("PMPI_", $name), None)).and_then(|function| {
            type Function = unsafe extern "C-unwind" fn(usize, ...) -> std::ffi::c_int;
            (std::mem::transmute::<usize, Function>(function)($($argument as usize),*) == 0).then_some(())
        })
    }};
}
pub(crate) use ask;

/// The program's MPI library. Its methods take only handles that the program has just given to MPI.
pub struct Mpi {
    pub abi: Abi,
    pub library: Handle,
    /// An address in the library that has the C functions.
    pub code: usize,
    /// `MPI_BYTE`.
    pub byte: MpiHandle,
}

/// The calling process's place in a communicator.
pub struct Group {
    pub rank: usize,
    pub size: usize,
    /// The size of the other group, in an intercommunicator.
    pub remote_size: Option<usize>,
}

impl Mpi {
    /// The loaded library, if it has one of the two interfaces.
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Mpi> = OnceLock::new();
        if FOUND.get().is_none() {
            // An interpreter may have loaded it where the global search does not look.
            let local = || {
                let name = loaded::find_map(|it| mpi::is_library(&it).then_some(it.name))?;
                Self::in_library(Handle::of_loaded(name.to_str().ok()?)?)
            };
            _ = FOUND.set(Self::in_library(Handle::GLOBAL).or_else(local)?);
        }
        FOUND.get()
    }

    fn in_library(library: Handle) -> Option<Self> {
        let (abi, byte) = match library.find("ompi_mpi_byte", None) {
            Some(byte) => (OPEN_MPI, byte),
            None => library.find("MPIR_Dup_fn", None).map(|_| (MPICH, MPICH_BYTE))?,
        };
        Some(Self { abi, library, code: library.find("PMPI_Init", None)?, byte })
    }

    /// An element of an array of handles.
    ///
    /// # Safety
    /// The array must have that element.
    pub unsafe fn handle_at(&self, array: usize, index: usize) -> MpiHandle {
        // SAFETY: the caller's promise.
        unsafe {
            match self.abi.handle_bytes {
                4 => *(array as *const u32).add(index) as usize,
                _ => *(array as *const usize).add(index),
            }
        }
    }

    pub fn group(&self, communicator: MpiHandle) -> Option<Group> {
        let [mut rank, mut size, mut is_inter, mut remote]: [c_int; 4] = [0; 4];
        // SAFETY: these are the standard's prototypes.
        unsafe {
            ask!(self, "Comm_rank", communicator, &raw mut rank)?;
            ask!(self, "Comm_size", communicator, &raw mut size)?;
            ask!(self, "Comm_test_inter", communicator, &raw mut is_inter)?;
            if is_inter != 0 {
                ask!(self, "Comm_remote_size", communicator, &raw mut remote)?;
            }
        }
        let remote_size = (is_inter != 0).then_some(remote as usize);
        Some(Group { rank: rank as usize, size: size as usize, remote_size })
    }

    /// The positions of the neighbours that a process sends to, and of those that it receives from.
    /// At the edge of a Cartesian grid, some positions have no neighbour and are left out.
    pub fn neighbours(&self, communicator: MpiHandle) -> Option<[Vec<usize>; 2]> {
        let [mut kind, mut first, mut second, mut unused]: [c_int; 4] = [0; 4];
        let all = |count: c_int| (0..count as usize).collect::<Vec<_>>();
        // SAFETY: these are the standard's prototypes.
        unsafe {
            ask!(self, "Topo_test", communicator, &raw mut kind)?;
            if kind == self.abi.cartesian {
                ask!(self, "Cartdim_get", communicator, &raw mut first)?;
                let mut ranks = vec![0 as c_int; 2 * first as usize];
                for (dimension, pair) in ranks.chunks_mut(2).enumerate() {
                    let pair = pair.as_mut_ptr();
                    ask!(self, "Cart_shift", communicator, dimension, 1, pair, pair.add(1))?;
                }
                let real: Vec<_> =
                    (0..ranks.len()).filter(|at| ranks[*at] != self.abi.proc_null).collect();
                Some([real.clone(), real])
            } else if kind == self.abi.graph {
                let rank = self.group(communicator)?.rank;
                ask!(self, "Graph_neighbors_count", communicator, rank, &raw mut first)?;
                Some([all(first), all(first)])
            } else if kind == DISTRIBUTED_GRAPH {
                let (sources, destinations) = (&raw mut first, &raw mut second);
                ask!(
                    self,
                    "Dist_graph_neighbors_count",
                    communicator,
                    sources,
                    destinations,
                    &raw mut unused
                )?;
                Some([all(second), all(first)])
            } else {
                None
            }
        }
    }

    /// How many bytes a receive has brought.
    ///
    /// # Safety
    /// `status` must be the address of the status that MPI has filled for it.
    pub unsafe fn received_bytes(&self, status: usize) -> Option<usize> {
        let (mut was_cancelled, mut bytes): (c_int, i64) = (0, 0);
        // SAFETY: the caller's promise, and these are the standard's prototypes.
        unsafe {
            ask!(self, "Test_cancelled", status, &raw mut was_cancelled)?;
            if was_cancelled == 0 {
                ask!(self, "Get_elements_x", status, self.byte, &raw mut bytes)?;
            }
        }
        bytes.try_into().ok()
    }
}
