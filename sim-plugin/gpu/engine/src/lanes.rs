//! A warp's registers, and the steps that work on all their lanes at once.
//!
//! A register is a row of 32 cells, and each lane keeps to its own column. Every write is masked, so
//! lanes that have diverged can use the same rows for different things.
//!
//! The loops here are plain Rust, which the compiler turns into vector instructions. [`vectorised`]
//! compiles a step once for each generation of them, and picks one when the step is made.

use std::arch::x86_64::{__m128i, _mm_movemask_epi8};

use crate::block::Context;
use crate::fault::StepResult;
use crate::instructions::Result;
use crate::warp::WarpState;

/// The threads in a warp.
pub(crate) const LANES: usize = 32;

/// A set of lanes, with one bit for each.
pub(crate) type Mask = u32;

/// The lanes of a mask, in ascending order.
#[inline(always)]
pub(crate) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first_lane(mask))?;
        mask &= mask - 1;
        Some(lane)
    })
}

#[inline(always)]
pub(crate) fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

/// The lanes for which a condition holds.
#[inline(always)]
pub(crate) fn lanes_where(holds: impl Fn(usize) -> bool) -> Mask {
    Row::from_fn(|lane| holds(lane).into_cell()).mask()
}

/// The number of each lane, in a form that the compiler knows nothing about. It would treat lane zero
/// apart, and then assemble its vectors from pieces, which stalls the processor.
#[inline(always)]
fn lane_numbers() -> &'static Row<u32> {
    static NUMBERS: Row<u32> = {
        let (mut row, mut lane) = (Row([0; LANES]), 0);
        while lane < LANES {
            row.0[lane] = lane as u32;
            lane += 1;
        }
        row
    };
    std::hint::black_box(&NUMBERS)
}

/// One value for each lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(align(64))]
pub(crate) struct Row<C>(pub(crate) [C; LANES]);

impl<C: Copy + Default> Row<C> {
    #[inline(always)]
    pub(crate) fn splat(cell: C) -> Self {
        Self([cell; LANES])
    }

    #[inline(always)]
    pub(crate) fn from_fn(cell: impl Fn(usize) -> C) -> Self {
        let mut row = Self::splat(C::default());
        for lane in 0..LANES {
            row.0[lane] = cell(lane);
        }
        row
    }
}

/// Some lanes, in the two forms that steps need.
#[derive(Clone, Copy)]
pub(crate) struct Selection {
    mask: Mask,
    /// The same as a predicate, unless it has all lanes. Given the mask's bits instead, the compiler
    /// makes 32 branches of each masked write.
    flags: Row<u8>,
}

impl Selection {
    pub(crate) const ALL: Self = Self { mask: Mask::MAX, flags: Row([0; LANES]) };

    #[inline(always)]
    pub(crate) fn set(&mut self, mask: Mask) {
        self.mask = mask;
        if mask != Mask::MAX {
            // Each byte of the mask is copied eight times, and each copy keeps one of its bits.
            let spread = |byte: u8| (u64::from(byte) * (u64::MAX / 0xff)) & 0x8040_2010_0804_0201;
            let bits = mask.to_le_bytes().map(|byte| spread(byte).to_le_bytes());
            self.flags = Row::from_fn(|lane| (bits.as_flattened()[lane] != 0).into_cell());
        }
    }
}

impl<C: Cell> Row<C> {
    /// Takes the cells of some lanes from another row.
    #[inline(always)]
    pub(crate) fn update(&mut self, lanes: &Selection, from: &Self) {
        if lanes.mask == Mask::MAX {
            *self = *from;
        } else {
            *self = Self::from_fn(
                #[inline(always)]
                |lane| C::blend(lanes.flags.0[lane], from.0[lane], self.0[lane]),
            );
        }
    }
}

impl Row<u64> {
    /// Whether each lane's cell is `first` plus `step` times its number.
    #[inline(always)]
    pub(crate) fn is_in_line(&self, first: u64, step: u32) -> bool {
        // A `fold` would not be inlined, and so be compiled only for the oldest processors.
        let (numbers, mut differences) = (lane_numbers(), 0);
        for lane in 0..LANES {
            differences |= self.0[lane] ^ first.wrapping_add((numbers.0[lane] * step).into());
        }
        differences == 0
    }
}

impl Row<u8> {
    /// The lanes in which a predicate is true.
    #[inline(always)]
    pub(crate) fn mask(&self) -> Mask {
        // SAFETY: any bytes are a vector, and every x86-64 processor has the instruction.
        unsafe {
            let [low, high] = std::mem::transmute::<[u8; LANES], [__m128i; 2]>(self.0);
            (_mm_movemask_epi8(low) | _mm_movemask_epi8(high) << 16) as Mask
        }
    }
}

/// The kinds of row. Each kind has a stack of its own, so that the columns always line up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A predicate: all bits set, or none.
    Flag,
    /// A value of up to 32 bits. The bits above a shorter value mean nothing.
    Narrow,
    /// A value of 64 bits.
    Wide,
}

/// One number for each [`Class`].
pub(crate) type PerClass = [usize; 3];

/// A register of the running function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) class: Class,
    pub(crate) index: usize,
}

/// What an instruction can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Register(Slot),
    Constant(u64),
}

impl From<Slot> for Value {
    fn from(slot: Slot) -> Self {
        Self::Register(slot)
    }
}

/// The registers of all the functions that a warp's lanes are in.
#[derive(Default)]
pub(crate) struct Registers {
    flags: Vec<Row<u8>>,
    narrow: Vec<Row<u32>>,
    pub(crate) wide: Vec<Row<u64>>,
    /// Where the running function's registers start.
    pub(crate) base: PerClass,
}

impl Registers {
    /// Makes sure that there are this many rows.
    #[inline]
    pub(crate) fn reserve(&mut self, rows: PerClass) {
        #[inline]
        fn grow<C: Cell>(file: &mut Vec<Row<C>>, rows: usize) {
            if file.len() < rows {
                file.resize(rows, Row::splat(C::default()));
            }
        }
        grow(&mut self.flags, rows[Class::Flag as usize]);
        grow(&mut self.narrow, rows[Class::Narrow as usize]);
        grow(&mut self.wide, rows[Class::Wide as usize]);
    }

    /// The first rows of each class.
    pub(crate) fn first(&self, [flags, narrow, wide]: PerClass) -> impl std::hash::Hash {
        (&self.flags[..flags], &self.narrow[..narrow], &self.wide[..wide])
    }

    #[inline(always)]
    pub(crate) fn row<C: Cell>(&self, index: usize) -> &Row<C> {
        &C::file(self)[self.base[C::CLASS as usize] + index]
    }

    #[inline(always)]
    pub(crate) fn row_mut<C: Cell>(&mut self, index: usize) -> &mut Row<C> {
        let base = self.base[C::CLASS as usize];
        &mut C::file_mut(self)[base + index]
    }

    /// One lane of any value. A predicate is 0 or 1.
    #[inline(always)]
    pub(crate) fn get(&self, value: Value, lane: usize) -> u64 {
        match value {
            Value::Constant(bits) => bits,
            Value::Register(Slot { class, index }) => match class {
                Class::Flag => u64::from(self.row::<u8>(index).0[lane] & 1),
                Class::Narrow => self.row::<u32>(index).0[lane].into(),
                Class::Wide => self.row::<u64>(index).0[lane],
            },
        }
    }

    /// Sets one lane of any register.
    #[inline(always)]
    pub(crate) fn set(&mut self, Slot { class, index }: Slot, lane: usize, bits: u64) {
        match class {
            Class::Flag => self.row_mut(index).0[lane] = u8::from_bits(bits),
            Class::Narrow => self.row_mut(index).0[lane] = u32::from_bits(bits),
            Class::Wide => self.row_mut(index).0[lane] = bits,
        }
    }
}

/// What the rows of one [`Class`] are made of.
pub(crate) trait Cell: Copy + Default + Send + Sync + 'static {
    const CLASS: Class;
    fn from_bits(bits: u64) -> Self;
    /// The first cell if a flag is all ones, and the second if it is zero.
    fn blend(flag: u8, new: Self, old: Self) -> Self;
    fn file(registers: &Registers) -> &[Row<Self>];
    fn file_mut(registers: &mut Registers) -> &mut [Row<Self>];
}

macro_rules! cells {
    ($($cell:ty: $class:ident in $file:ident, |$bits:ident| $from_bits:expr;)*) => {$(
        impl Cell for $cell {
            const CLASS: Class = Class::$class;
            #[inline(always)]
            fn from_bits($bits: u64) -> Self { $from_bits }
            #[inline(always)]
            fn blend(flag: u8, new: Self, old: Self) -> Self { old ^ (old ^ new) & flag as i8 as Self }
            #[inline(always)]
            fn file(registers: &Registers) -> &[Row<Self>] { &registers.$file }
            #[inline(always)]
            fn file_mut(registers: &mut Registers) -> &mut [Row<Self>] { &mut registers.$file }
        }
    )*};
}

cells! {
    u8: Flag in flags, |bits| (bits != 0).into_cell();
    u32: Narrow in narrow, |bits| bits as u32;
    u64: Wide in wide, |bits| bits;
}

/// A type that instructions compute with.
pub(crate) trait Scalar: Copy + 'static {
    type Cell: Cell;
    /// Whether it is used enough to be worth compiling its steps several times.
    const IS_COMMON: bool = size_of::<Self>() != 2;
    fn from_cell(cell: Self::Cell) -> Self;
    fn into_cell(self) -> Self::Cell;
}

macro_rules! scalars {
    ($($scalar:ty: $cell:ty, |$it:ident| $from:expr, $into:expr;)*) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Scalar for $scalar {
            type Cell = $cell;
            #[inline(always)]
            fn from_cell($it: $cell) -> Self { $from }
            #[inline(always)]
            fn into_cell(self) -> $cell { let $it = self; $into }
        }
    )*};
}

scalars! {
    bool: u8, |it| (it as i8) < 0, 0u8.wrapping_sub(it as u8);
    u8: u32, |it| it as u8, it as u32;
    u16: u32, |it| it as u16, it as u32;
    i16: u32, |it| it as i16, it as u32;
    u32: u32, |it| it, it;
    i32: u32, |it| it as i32, it as u32;
    u64: u64, |it| it, it;
    i64: u64, |it| it as i64, it as u64;
    f32: u32, |it| f32::from_bits(it), it.to_bits();
    f64: u64, |it| f64::from_bits(it), it.to_bits();
}

/// A [`Value`] that is known to be of one class.
pub(crate) enum Source<C> {
    Register(usize),
    Constant(Box<Row<C>>),
}

impl<C: Cell> Source<C> {
    /// Fails if the value is a register of another class.
    pub(crate) fn new(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Register(slot) => Self::Register(index_of::<C>(slot)?),
            Value::Constant(bits) => Self::Constant(Box::new(Row::splat(C::from_bits(bits)))),
        })
    }

    #[inline(always)]
    pub(crate) fn read<'a>(&'a self, registers: &'a Registers) -> &'a Row<C> {
        match self {
            Self::Register(index) => registers.row(*index),
            Self::Constant(row) => row,
        }
    }
}

/// The index of a register that must be of one class.
pub(crate) fn index_of<C: Cell>(slot: Slot) -> Result<usize> {
    (slot.class == C::CLASS).then_some(slot.index).ok_or("an operand has the wrong size".into())
}

/// A part of an instruction, to be done for a warp's active lanes.
pub(crate) trait Action:
    Fn(&mut WarpState, &mut Context<'_>) -> StepResult + Send + Sync + 'static
{
}

impl<F> Action for F where
    F: Fn(&mut WarpState, &mut Context<'_>) -> StepResult + Send + Sync + 'static
{
}

/// Boxes an action, compiled for the widest vectors that this processor has. The closure must be
/// marked `#[inline(always)]`, or it is compiled only once, for the oldest processors.
pub(crate) fn vectorised(action: impl Action) -> Box<dyn Action> {
    // A closure gets the features of the function that it is written in.
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,bmi2")]
    fn with_avx512(action: impl Action) -> Box<dyn Action> {
        Box::new(move |warp: &mut WarpState, context: &mut Context<'_>| action(warp, context))
    }
    #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
    fn with_avx2(action: impl Action) -> Box<dyn Action> {
        Box::new(move |warp: &mut WarpState, context: &mut Context<'_>| action(warp, context))
    }
    match Vectors::of_this_processor() {
        // SAFETY: the processor has the features.
        Vectors::Avx512 => unsafe { with_avx512(action) },
        // SAFETY: likewise.
        Vectors::Avx2 => unsafe { with_avx2(action) },
        Vectors::Sse2 => Box::new(action),
    }
}

enum Vectors {
    Sse2,
    Avx2,
    Avx512,
}

impl Vectors {
    fn of_this_processor() -> Self {
        macro_rules! has {
            ($($feature:tt)*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        match (has!("avx2" "fma" "bmi1" "bmi2"), has!("avx512f" "avx512bw" "avx512dq" "avx512vl")) {
            (true, true) => Self::Avx512,
            (true, false) => Self::Avx2,
            (false, _) => Self::Sse2,
        }
    }
}
