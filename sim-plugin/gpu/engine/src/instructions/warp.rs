//! Instructions that look beyond their own lane: at the other lanes, or at the launch.
//!
//! By the time that one of these runs, the lanes that it names have been gathered.

use std::time::SystemTime;

use simrun_ptx::{Operand, Type};

use super::{B32, B64, PRED, Result, Translator, integer_of};
use crate::block::Context;
use crate::fault::{Cause, stop};
use crate::lanes::{
    Cell, LANES, Mask, Row, Scalar, Slot, Source, Value, first_lane, lanes_of, lanes_where,
};
use crate::program::DYNAMIC_SLOT;
use crate::warp::WarpState;

/// How a shuffle finds the lane to read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

impl Shuffle {
    /// The lane that another reads, given the instruction's last two operands. If that would lie outside
    /// its segment of the warp, it reads itself, and the result is its own number plus [`LANES`].
    #[inline(always)]
    fn partner(self, lane: u32, b: u32, c: u32) -> u32 {
        let (b, segment) = (b & 31, c >> 8 & 31);
        let first = lane & segment;
        let bound = (first | c & 31 & !segment) as i32;
        let partner = match self {
            Self::Up => lane as i32 - b as i32,
            Self::Down => (lane + b) as i32,
            Self::Butterfly => (lane ^ b) as i32,
            Self::Index => (first | b & !segment) as i32,
        };
        let is_inside = if self == Self::Up { bound <= partner } else { partner <= bound };
        if is_inside { partner as u32 } else { lane + LANES as u32 }
    }
}

/// A special register that has one value for a whole warp.
type Uniform = fn(&mut WarpState, &mut Context<'_>, usize) -> u64;

/// The time in nanoseconds. A seeded run must not depend on the real one.
fn time(warp: &mut WarpState, context: &mut Context<'_>, _: usize) -> u64 {
    warp.time_reads += 1;
    match context.grid.launch.seed {
        Some(_) => warp.time_reads * 1000,
        None => SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64),
    }
}

/// The 32-bit count of cycles, on which LLVM's locks back off. It races ahead, so that they lose no
/// time, and so that a thread which waits for a lock soon repeats its state.
fn cycles(warp: &mut WarpState, _: &mut Context<'_>, _: usize) -> u64 {
    warp.cycles = warp.cycles.wrapping_add(1 << 28);
    warp.cycles.into()
}

impl Translator<'_> {
    /// The value of a special register.
    pub(super) fn special(&mut self, name: &str, of: Type) -> Result<Value> {
        let (vector, dimension) = match name.split_once('.') {
            Some((vector, axis)) => (vector, ["x", "y", "z"].iter().position(|it| *it == axis)),
            None => (name, None),
        };
        let own = if matches!(name, "%clock64" | "%globaltimer") { B64 } else { B32 };
        let d = self.temporary(own);
        let uniform: Uniform = match (vector, dimension) {
            ("%ntid", Some(_)) => |_, context, axis| context.grid.launch.block[axis].into(),
            ("%ctaid", Some(_)) => |_, context, axis| context.block[axis].into(),
            ("%nctaid", Some(_)) => |_, context, axis| context.grid.launch.grid[axis].into(),
            _ if name == "%warpid" => |warp, _, _| warp.index as u64,
            _ if name == "%nwarpid" => |_, context, _| {
                u64::from(context.grid.settings.threads_per_multiprocessor) / LANES as u64
            },
            _ if name == "%smid" => |_, context, _| {
                context.block_number % u64::from(context.grid.settings.multiprocessors)
            },
            _ if name == "%nsmid" => |_, context, _| context.grid.settings.multiprocessors.into(),
            _ if name == "%dynamic_smem_size" => {
                |_, context, _| context.grid.shared[DYNAMIC_SLOT].len() as u64
            }
            _ if name == "%clock" => cycles,
            _ if matches!(name, "%clock64" | "%globaltimer" | "%globaltimer_lo") => time,
            _ if matches!(name, "%clock_hi" | "%globaltimer_hi") => {
                |warp, context, _| time(warp, context, 0) >> 32
            }
            _ => {
                self.lane_register(name, dimension.filter(|_| vector == "%tid"), d)?;
                return self.resized(d.into(), own, of);
            }
        };
        let axis = dimension.unwrap_or(0);
        self.push_vectorised::<u64>(
            #[inline(always)]
            move |warp: &mut WarpState, context: &mut Context<'_>| {
                match uniform(warp, context, axis) {
                    value if own == B64 => {
                        warp.registers.row_mut(d.index).update(&warp.selection, &Row::splat(value))
                    }
                    value => warp
                        .registers
                        .row_mut(d.index)
                        .update(&warp.selection, &Row::splat(value as u32)),
                }
                Ok(())
            },
        );
        self.resized(d.into(), own, of)
    }

    /// Reads a special register that differs between lanes: one axis of `%tid`, or one with a name.
    fn lane_register(&mut self, name: &str, axis: Option<usize>, d: Slot) -> Result {
        let below = |lane: usize| !(Mask::MAX << lane);
        let fixed = match name {
            "%lanemask_eq" => Row::from_fn(|lane| 1 << lane),
            "%lanemask_lt" => Row::from_fn(below),
            "%lanemask_ge" => Row::from_fn(|lane| !below(lane)),
            "%lanemask_le" => Row::from_fn(|lane| below(lane) | 1 << lane),
            "%lanemask_gt" => Row::from_fn(|lane| !(below(lane) | 1 << lane)),
            _ if name == "%laneid" || axis.is_some() => Row::from_fn(|lane| lane as u32),
            _ => {
                return Err(format!(
                    "`{name}` is not declared, and is no supported special register"
                )
                .into());
            }
        };
        self.push_vectorised::<u32>(
            #[inline(always)]
            move |warp: &mut WarpState, _: &mut Context<'_>| {
                let row = axis.map_or(&fixed, |axis| &warp.threads[axis]);
                warp.registers.row_mut(d.index).update(&warp.selection, row);
                Ok(())
            },
        );
        Ok(())
    }

    pub(super) fn collective(&mut self) -> Result {
        // Without `.sync`, an instruction names no lanes, and means those that are active.
        let is_synchronised = self.take("sync");
        let (operands, members) = match self.operands {
            [operands @ .., members] if is_synchronised => (operands, self.source(members, B32)?),
            operands => (operands, Value::Constant(u64::MAX)),
        };
        match (self.name, operands) {
            ("shfl", [d, a, b, c]) => self.shuffle(d, [a, b, c]),
            ("vote" | "match" | "redux", [d, a]) => self.gather(d, a, members),
            ("bar" | "barrier", [d, ..]) => self.barrier_result(d),
            ("activemask", [_]) if self.take("b32") => {
                let (d, []) = self.typed(B32, [])?;
                self.across_lanes(d, |warp, _| warp.active.into());
                Ok(())
            }
            ("nanosleep", [_]) if self.take("u32") => {
                self.push(|warp: &mut WarpState, _: &mut Context<'_>| {
                    warp.note_poll(0, 0);
                    Ok(())
                });
                Ok(())
            }
            ("trap" | "brkpt", []) => {
                self.push(|warp: &mut WarpState, _: &mut Context<'_>| {
                    stop(first_lane(warp.active), Cause::Trap)
                });
                Ok(())
            }
            _ => self.unknown(),
        }
    }

    /// Adds a step that computes the results of all active lanes before it writes any.
    fn across_lanes(
        &mut self,
        d: Slot,
        result: impl Fn(&WarpState, usize) -> u64 + Send + Sync + 'static,
    ) {
        self.push(move |warp: &mut WarpState, _: &mut Context<'_>| {
            let mut results = [0; LANES];
            lanes_of(warp.active).for_each(|lane| results[lane] = result(warp, lane));
            lanes_of(warp.active).for_each(|lane| warp.registers.set(d, lane, results[lane]));
            Ok(())
        });
    }

    fn shuffle(&mut self, destination: &Operand, [a, b, c]: [&Operand; 3]) -> Result {
        let mode = self.take_with(|mode| match mode {
            "up" => Some(Shuffle::Up),
            "down" => Some(Shuffle::Down),
            "bfly" => Some(Shuffle::Butterfly),
            "idx" => Some(Shuffle::Index),
            _ => None,
        });
        let Some(mode) = mode.filter(|_| self.take("b32")) else { return self.unknown() };
        let is_wide = self.function.instructions[self.instruction as usize].is_wide_shuffle;
        let of = if is_wide { B64 } else { B32 };
        let (d, in_range) = self.destinations(destination, of)?;
        let [a, b, c] = [self.source(a, of)?, self.source(b, B32)?, self.source(c, B32)?];
        // Most shuffles have the same partners each time.
        let partners = match (b, c) {
            (Value::Constant(b), Value::Constant(c)) => {
                let partner = |lane| mode.partner(lane as u32, b as u32, c as u32);
                Source::Constant(Box::new(Row::from_fn(partner)))
            }
            _ => {
                let (lane, partners) = (self.temporary(B32), self.temporary(B32));
                self.lane_register("%laneid", None, lane)?;
                // A formula is vectorised only if its mode is a constant.
                macro_rules! for_modes {
                    ($($mode:ident)*) => { match mode {$(
                        Shuffle::$mode => self.ternary(partners, lane.into(), b, c, |lane, b, c| {
                            Shuffle::$mode.partner(lane, b, c)
                        })?,
                    )*} };
                }
                for_modes!(Up Down Butterfly Index);
                Source::Register(partners.index)
            }
        };
        match is_wide {
            true => self.permute::<u64>(d, a, partners, in_range),
            false => self.permute::<u32>(d, a, partners, in_range),
        }
    }

    /// Gives each lane the value of its [partner](Shuffle::partner).
    fn permute<C: Cell>(
        &mut self,
        d: Slot,
        a: Value,
        partners: Source<u32>,
        in_range: Option<Slot>,
    ) -> Result {
        let a = Source::<C>::new(a)?;
        self.push_vectorised::<u32>(
            #[inline(always)]
            move |warp: &mut WarpState, _: &mut Context<'_>| {
                let (a, partners) = (a.read(&warp.registers), partners.read(&warp.registers));
                let values = Row::from_fn(|lane| a.0[partners.0[lane] as usize % LANES]);
                if let Some(in_range) = in_range {
                    let flags = Row::from_fn(|lane| (partners.0[lane] < LANES as u32).into_cell());
                    warp.registers.row_mut(in_range.index).update(&warp.selection, &flags);
                }
                warp.registers.row_mut(d.index).update(&warp.selection, &values);
                Ok(())
            },
        );
        Ok(())
    }

    /// `vote`, `match` and `redux`, whose result depends on the operand in all the member lanes.
    fn gather(&mut self, destination: &Operand, a: &Operand, members: Value) -> Result {
        const MODES: [&str; 10] =
            ["all", "any", "uni", "ballot", "add", "min", "max", "and", "or", "xor"];
        let Some(mode) = self.take_with(|it| MODES.into_iter().find(|mode| *mode == it)) else {
            return self.unknown();
        };
        let named = self.take_type()?;
        let (of, result) = if self.name == "vote" { (PRED, named) } else { (named, B32) };
        let (a, (d, all_match)) = (self.source(a, of)?, self.destinations(destination, result)?);
        let members =
            move |warp: &WarpState, lane| warp.registers.get(members, lane) as Mask & warp.active;
        let having = move |warp: &WarpState, value| {
            lanes_where(|other| warp.registers.get(a, other) == value)
        };
        let agreeing = move |warp: &WarpState, lane| {
            having(warp, warp.registers.get(a, lane)) & members(warp, lane)
        };
        let all_agree = move |warp: &WarpState, lane| agreeing(warp, lane) == members(warp, lane);
        let ballot = move |warp: &WarpState, lane| having(warp, 1) & members(warp, lane);
        if let Some(all_match) = all_match {
            self.across_lanes(all_match, move |warp, lane| all_agree(warp, lane).into());
        }
        let combine: fn(i128, i128) -> i128 = match (self.name, mode) {
            ("redux", "add") => |a, b| a + b,
            ("redux", "min") => i128::min,
            ("redux", "max") => i128::max,
            ("redux", "and") => |a, b| a & b,
            ("redux", "or") => |a, b| a | b,
            ("redux", "xor") => |a, b| a ^ b,
            _ => {
                match (self.name, mode) {
                    ("vote", "all") => self.across_lanes(d, move |warp, it| {
                        (ballot(warp, it) == members(warp, it)).into()
                    }),
                    ("vote", "any") => {
                        self.across_lanes(d, move |warp, it| (ballot(warp, it) != 0).into())
                    }
                    ("vote", "uni") => {
                        self.across_lanes(d, move |warp, it| all_agree(warp, it).into())
                    }
                    ("vote", "ballot") => {
                        self.across_lanes(d, move |warp, it| ballot(warp, it).into())
                    }
                    ("match", "any") => {
                        self.across_lanes(d, move |warp, it| agreeing(warp, it).into())
                    }
                    ("match", "all") => {
                        self.across_lanes(d, move |warp, it| match all_agree(warp, it) {
                            true => members(warp, it).into(),
                            false => 0,
                        })
                    }
                    _ => return self.unknown(),
                }
                return Ok(());
            }
        };
        self.across_lanes(d, move |warp, lane| {
            let values = lanes_of(members(warp, lane))
                .map(|other| integer_of(warp.registers.get(a, other), of));
            values.reduce(combine).unwrap_or(0) as u64
        });
        Ok(())
    }

    /// The result of `bar.red`, once the barrier has counted the votes.
    fn barrier_result(&mut self, destination: &Operand) -> Result {
        self.modifiers.retain(|it| !["cta", "aligned", "red"].contains(it));
        let result: fn([u32; 2]) -> u64 = match self.take_any(&["popc", "and", "or"]) {
            Some("popc") => |[yes, _]| yes.into(),
            Some("and") => |[_, no]| (no == 0).into(),
            Some(_) => |[yes, _]| (yes > 0).into(),
            None => return self.unknown(),
        };
        let of = self.take_type()?;
        let d = self.destination(destination, of)?;
        self.across_lanes(d, move |warp, _| result(warp.votes));
        Ok(())
    }
}
