//! The routines of BLAS levels 1 to 3, under their Fortran and their CBLAS names.
//!
//! A routine uses only the elements that its documentation names: not the gaps that a stride or a
//! leading dimension leaves, the other triangle, a unit diagonal, or an operand whose factor is zero.

use std::ffi::c_int;

use simrun_events::checker::BufferUse;
use simrun_sys::intercept::{Call, Hook};

use super::hook::{is_watching, uses};

/// A routine's parameters in Fortran's order, and what it does with them. A vector's stride and a
/// matrix's leading dimension follow its address, as `_`. In a complex routine, `real` marks a real factor.
type Routine = (&'static str, fn(&Arguments<'_>));

#[rustfmt::skip]
fn routine(name: &str) -> Option<Routine> {
    Some(match name {
        "nrm2" | "asum" | "amax" => ("n x _", |it| it.read(it.vector("x", "n"))),
        "dot" | "dotu_sub" | "dotc_sub" => ("n x _ y _", |it| ["x", "y"].into_iter().for_each(|name| it.read(it.vector(name, "n")))),
        "scal" => ("n alpha x _", |it| it.scale(it.vector("x", "n"))),
        "sscal" | "dscal" => ("n real:alpha x _", |it| it.scale(it.vector("x", "n"))),
        "axpy" => ("n alpha x _ y _", |it| it.add(&[it.vector("x", "n")], it.vector("y", "n"))),
        "copy" => ("n x _ y _", |it| it.exchange(BufferUse::Copy, &["x"], &["y"])),
        "swap" => ("n x _ y _", |it| it.exchange(BufferUse::Copy, &["x", "y"], &["x", "y"])),
        "rot" | "rotm" | "srot" | "drot" => ("n x _ y _", |it| it.exchange(it.values(), &["x", "y"], &["x", "y"])),

        "gemv" => ("trans m n alpha a _ x _ beta y _", |it| it.general_times_vector(it.matrix("a", "m", "n"))),
        "gbmv" => ("trans m n kl ku alpha a _ x _ beta y _", |it| it.general_times_vector(it.matrix("a", "m", "n").band(it.size("kl"), it.size("ku")))),
        "symv" | "hemv" => ("uplo n alpha a _ x _ beta y _", symmetric_times_vector),
        "sbmv" | "hbmv" => ("uplo n k alpha band _ x _ beta y _", symmetric_times_vector),
        "spmv" | "hpmv" => ("uplo n alpha packed x _ beta y _", symmetric_times_vector),
        "trmv" | "trsv" => ("uplo trans diag n a _ x _", triangle_times_vector),
        "tbmv" | "tbsv" => ("uplo trans diag n k band _ x _", triangle_times_vector),
        "tpmv" | "tpsv" => ("uplo trans diag n packed x _", triangle_times_vector),
        "ger" | "geru" | "gerc" => ("m n alpha x _ y _ a _", |it| it.add(&[it.vector("x", "m"), it.vector("y", "n")], it.matrix("a", "m", "n"))),
        "syr" => ("uplo n alpha x _ a _", rank_one_update),
        "her" => ("uplo n real:alpha x _ a _", rank_one_update),
        "spr" => ("uplo n alpha x _ packed", rank_one_update),
        "hpr" => ("uplo n real:alpha x _ packed", rank_one_update),
        "syr2" | "her2" => ("uplo n alpha x _ y _ a _", rank_two_update),
        "spr2" | "hpr2" => ("uplo n alpha x _ y _ packed", rank_two_update),

        "gemm" => ("trans transb m n k alpha a _ b _ beta c _", |it| it.add(&[it.operand("a", "m", "k", "trans"), it.operand("b", "k", "n", "transb")], it.matrix("c", "m", "n"))),
        "symm" | "hemm" => ("side uplo m n alpha a _ b _ beta c _", |it| it.add(&[it.side_triangle(), it.matrix("b", "m", "n")], it.matrix("c", "m", "n"))),
        "syrk" => ("uplo trans n k alpha a _ beta c _", rank_k_update),
        "herk" => ("uplo trans n k real:alpha a _ real:beta c _", rank_k_update),
        "syr2k" => ("uplo trans n k alpha a _ b _ beta c _", rank_2k_update),
        "her2k" => ("uplo trans n k alpha a _ b _ real:beta c _", rank_2k_update),
        "trmm" | "trsm" => ("side uplo trans diag m n alpha a _ b _", |it| {
            let b = it.matrix("b", "m", "n");
            (!it.is_zero("alpha") && !b.is_empty()).then(|| it.read(it.side_triangle()));
            it.scale(b);
        }),
        _ => return None,
    })
}

fn symmetric_times_vector(it: &Arguments<'_>) {
    it.add(&[it.stored_triangle(), it.vector("x", "n")], it.vector("y", "n"));
}

fn triangle_times_vector(it: &Arguments<'_>) {
    it.read(it.stored_triangle());
    it.scale(it.vector("x", "n"));
}

fn rank_one_update(it: &Arguments<'_>) {
    it.add(&[it.vector("x", "n")], it.stored_triangle());
}

fn rank_two_update(it: &Arguments<'_>) {
    it.add(&[it.vector("x", "n"), it.vector("y", "n")], it.stored_triangle());
}

fn rank_k_update(it: &Arguments<'_>) {
    it.add(&[it.operand("a", "n", "k", "trans")], it.triangle("c", "n"));
}

fn rank_2k_update(it: &Arguments<'_>) {
    it.add(&["a", "b"].map(|name| it.operand(name, "n", "k", "trans")), it.triangle("c", "n"));
}

/// How a routine is called, and on which numbers.
#[derive(Clone, Copy)]
struct Convention {
    is_cblas: bool,
    is_complex: bool,
    /// The size of a real number, or of each half of a complex one.
    real_bytes: usize,
}

/// The hook for a symbol, if it is one of these routines.
pub fn hook(symbol: &str) -> Option<Hook> {
    let (name, is_cblas) = symbol
        .strip_prefix("cblas_")
        .map(|it| (it, true))
        .or_else(|| Some((symbol.strip_suffix('_')?, false)))?;
    // The letter that gives the operands' type comes second in `idamax`, `dznrm2` and `scasum`.
    let is_second = name.ends_with("amax")
        || matches!(name.get(1..), Some("cnrm2" | "znrm2" | "casum" | "zasum"));
    let (letter, name) = name.get(usize::from(is_second)..)?.split_at_checked(1)?;
    let real_bytes = [("sc", 4), ("dz", 8)].into_iter().find(|it| it.0.contains(letter))?.1;
    let convention = Convention { is_cblas, is_complex: "cz".contains(letter), real_bytes };
    // `dsdot` and `sdsdot` mix precisions. Libraries disagree on how Fortran gets a complex result.
    let (parameters, describe) =
        routine(name).filter(|_| name != "dot" || !convention.is_complex)?;
    let places = places(parameters, convention);
    // Fortran adds the length of each text, and some routines end with arguments that are not listed.
    let arguments = places.len() + 4;
    Some(Box::new(move |call| {
        if is_watching() {
            describe(&Arguments { call, places: &places, convention });
            // SAFETY: no routine has more arguments than that, or more than two floating-point ones.
            unsafe { call.forward_unhooked(arguments) };
        }
    }))
}

/// Where a parameter is passed.
#[derive(Clone, Copy)]
struct Place {
    name: &'static str,
    /// Its position among the floating-point arguments if it is a real factor of CBLAS, or else among the others.
    position: usize,
    is_real: bool,
}

fn places(parameters: &'static str, convention: Convention) -> Vec<Place> {
    let has_layout = convention.is_cblas && !parameters.starts_with("n ");
    let mut counts = [0, 0];
    let place = |word: &'static str| {
        let name = word.trim_start_matches("real:");
        let is_real = matches!(name, "alpha" | "beta") && (name != word || !convention.is_complex);
        let count = &mut counts[usize::from(is_real && convention.is_cblas)];
        *count += 1;
        Place { name, position: *count - 1, is_real }
    };
    has_layout.then_some("layout").into_iter().chain(parameters.split(' ')).map(place).collect()
}

/// The elements of an operand: in each column, those from `above` rows above the diagonal to `below`
/// rows below it. A vector is one row.
#[derive(Clone, Copy)]
struct Elements {
    address: usize,
    rows: isize,
    columns: isize,
    above: isize,
    below: isize,
    /// The distance from one column to the next.
    stride: isize,
    storage: Storage,
    /// Whether each row lies in one piece, and not each column.
    is_row_major: bool,
}

#[derive(Clone, Copy)]
enum Storage {
    Full,
    /// Each diagonal is a row.
    Band,
    /// The columns of a triangle follow each other without gaps.
    Packed,
}

impl Elements {
    fn band(self, below: isize, above: isize) -> Self {
        Self { below, above, storage: Storage::Band, ..self }
    }

    fn is_empty(&self) -> bool {
        self.rows <= 0 || self.columns <= 0
    }

    /// Visits the index of the first element and the number of elements of each piece.
    fn for_each_piece(mut self, mut visit: impl FnMut(isize, isize)) {
        if self.is_row_major {
            (self.rows, self.columns, self.above, self.below) =
                (self.columns, self.rows, self.below, self.above);
        }
        let Self { rows, columns, above, below, stride, storage, .. } = self;
        if matches!(storage, Storage::Full) && stride == rows && above >= columns && below >= rows {
            return visit(0, rows.max(0) * columns.max(0));
        }
        for column in 0..columns {
            let (first, end) = ((column - above).max(0), (column + below + 1).min(rows));
            let row_zero = match storage {
                Storage::Full => column * stride,
                Storage::Band => column * stride + above.max(0) - column,
                Storage::Packed if below <= 0 => column * (column + 1) / 2,
                Storage::Packed => column * (2 * rows - column - 1) / 2,
            };
            visit(row_zero + first, (end - first).max(0));
        }
    }
}

/// The arguments of a call, by their names in the table.
struct Arguments<'a> {
    call: &'a Call,
    places: &'a [Place],
    convention: Convention,
}

impl Arguments<'_> {
    fn place(&self, name: &str) -> Option<Place> {
        self.places.iter().copied().find(|it| it.name == name)
    }

    /// An integer. If the library's have 64 bits, this is the lower half.
    fn integer_at(&self, position: usize) -> isize {
        // SAFETY: the table follows the prototypes, and Fortran passes the address of each argument.
        unsafe {
            let word = self.call.argument(position);
            (if self.convention.is_cblas { word as c_int } else { *(word as *const c_int) })
                as isize
        }
    }

    fn size(&self, name: &str) -> isize {
        self.place(name).map_or(0, |it| self.integer_at(it.position))
    }

    /// Whether an option has the value that Fortran gives as a letter, and CBLAS as a number.
    fn is(&self, name: &str, letter: u8, number: isize) -> bool {
        self.place(name).is_some_and(|Place { position, .. }| match self.convention.is_cblas {
            true => self.integer_at(position) == number,
            // SAFETY: the table follows the prototypes.
            false => unsafe { *(self.call.argument(position) as *const u8) }
                .eq_ignore_ascii_case(&letter),
        })
    }

    fn element_bytes(&self) -> usize {
        self.convention.real_bytes << u8::from(self.convention.is_complex)
    }

    /// Whether a factor is zero. A routine that lacks it behaves as if it were one.
    fn is_zero(&self, name: &str) -> bool {
        let Some(Place { position, is_real, .. }) = self.place(name) else { return false };
        let real_bytes = self.convention.real_bytes;
        let is_zero = |bytes: &[u8]| match *bytes {
            [ref rest @ .., sign] => sign << 1 == 0 && rest.iter().all(|it| *it == 0),
            [] => true,
        };
        if is_real && self.convention.is_cblas {
            return is_zero(&self.call.float_bytes(position)[..real_bytes]);
        }
        let len = if is_real { real_bytes } else { self.element_bytes() };
        // SAFETY: the table follows the prototypes.
        let (address, bytes) = unsafe {
            let address = self.call.argument(position);
            (address, std::slice::from_raw_parts(address as *const u8, len))
        };
        uses(address, len, BufferUse::Compute { element: len }, self.call.caller());
        bytes.chunks(real_bytes).all(is_zero)
    }

    fn matrix(&self, name: &str, rows: &str, columns: &str) -> Elements {
        let position = self.place(name).expect("the table names its operands").position;
        let (rows, columns, is_packed) = (self.size(rows), self.size(columns), name == "packed");
        Elements {
            // SAFETY: the table follows the prototypes.
            address: unsafe { self.call.argument(position) },
            rows,
            columns,
            above: columns,
            below: rows,
            stride: if is_packed { 0 } else { self.integer_at(position + 1).abs() },
            storage: if is_packed { Storage::Packed } else { Storage::Full },
            is_row_major: self.is("layout", 0, 101),
        }
    }

    fn vector(&self, name: &str, len: &str) -> Elements {
        Elements { rows: 1, below: 1, is_row_major: false, ..self.matrix(name, len, len) }
    }

    fn is_plain(&self, transposition: &str) -> bool {
        self.is(transposition, b'N', 111)
    }

    /// A matrix that has these sizes once its option has been applied.
    fn operand(&self, name: &str, rows: &str, columns: &str, transposition: &str) -> Elements {
        if self.is_plain(transposition) {
            self.matrix(name, rows, columns)
        } else {
            self.matrix(name, columns, rows)
        }
    }

    fn triangle(&self, name: &str, order: &str) -> Elements {
        let whole = self.matrix(name, order, order);
        let whole = if name == "band" { whole.band(self.size("k"), self.size("k")) } else { whole };
        let other_side = -isize::from(self.is("diag", b'U', 132));
        if self.is("uplo", b'U', 121) {
            Elements { below: other_side, ..whole }
        } else {
            Elements { above: other_side, ..whole }
        }
    }

    /// The triangle of a routine of level 2, however that is stored.
    fn stored_triangle(&self) -> Elements {
        self.triangle(
            ["band", "packed"].into_iter().find(|it| self.place(it).is_some()).unwrap_or("a"),
            "n",
        )
    }

    fn side_triangle(&self) -> Elements {
        self.triangle("a", if self.is("side", b'L', 141) { "m" } else { "n" })
    }

    fn values(&self) -> BufferUse {
        BufferUse::Compute { element: self.element_bytes() }
    }

    fn report(&self, elements: Elements, how: BufferUse) {
        let size = self.element_bytes() as isize;
        elements.for_each_piece(|first, count| {
            uses(
                elements.address.wrapping_add_signed(first * size),
                (count * size) as usize,
                how,
                self.call.caller(),
            );
        });
    }

    fn read(&self, elements: Elements) {
        self.report(elements, self.values());
    }

    /// Elements that are replaced by a multiple of something that they go into.
    fn scale(&self, elements: Elements) {
        if !self.is_zero("alpha") {
            self.read(elements);
        }
        self.report(elements, BufferUse::Write);
    }

    /// `result` becomes `alpha` times the product of `factors`, plus `beta` times itself.
    fn add(&self, factors: &[Elements], result: Elements) {
        let has_product =
            !result.is_empty() && !factors.iter().any(Elements::is_empty) && !self.is_zero("alpha");
        factors.iter().filter(|_| has_product).for_each(|it| self.read(*it));
        let replaces = self.is_zero("beta");
        if !replaces && has_product {
            self.read(result);
        }
        // With no product, `beta` is mostly one, and the routine then returns at once.
        if replaces || has_product {
            self.report(result, BufferUse::Write);
        }
    }

    fn general_times_vector(&self, matrix: Elements) {
        let (x, y) = if self.is_plain("trans") { ("n", "m") } else { ("m", "n") };
        if !matrix.is_empty() {
            self.add(&[matrix, self.vector("x", x)], self.vector("y", y));
        }
    }

    fn exchange(&self, how: BufferUse, read: &[&str], written: &[&str]) {
        read.iter().for_each(|name| self.report(self.vector(name, "n"), how));
        written.iter().for_each(|name| self.report(self.vector(name, "n"), BufferUse::Write));
    }
}
