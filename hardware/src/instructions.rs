//! Running each arithmetic instruction of PTX on a real and on the virtual GPU, with the same operands.

use std::path::Path;
use std::process::Command;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use rand_pcg::Pcg64Mcg;
use rand_pcg::rand_core::{RngCore, SeedableRng};
use serde::{Deserialize, Serialize};
use simrun_plugin_api::{
    Allocation, Device, DeviceAddr, HostAddr, Image, Launch, LaunchSize, MemoryKind, ModuleId,
    Plugin, Queue, Requirements, Route,
};

use crate::differences::Difference;

/// The file of the bundle that holds a kernel for each case.
pub const FILE: &str = "instructions.ptx";

const FIRST_KERNEL_LINE: usize = 4;
const REGISTERS: [&str; 5] = ["d", "a", "b", "c", "e"];
const TEAMS: u32 = 8;
const THREADS: u32 = 128;

/// The words of one thread: the result, and then the operands.
type Lane = [u64; REGISTERS.len()];

/// A line of `instructions.txt`.
#[derive(Serialize, Deserialize)]
pub struct Case {
    /// The types of the result and the operands.
    types: Vec<String>,
    code: String,
    /// Why NVIDIA's assembler refuses it for this architecture. The virtual GPU is more lenient.
    refusal: Option<String>,
}

/// Writes the kernels of all the cases that `ptxas` accepts, and returns every case.
pub fn build(ptxas: &Path, architecture: &str, output: &Path) -> Result<Vec<Case>> {
    let lines = include_str!("../instructions.txt").lines().filter(|line| !line.starts_with('#'));
    let parse = |line: &str| {
        let (types, code) = line.split_once(": ").with_context(|| format!("bad case {line:?}"))?;
        Ok(Case {
            types: types.split(' ').map(Into::into).collect(),
            code: code.into(),
            refusal: None,
        })
    };
    let mut cases = lines.map(parse).collect::<Result<Vec<_>>>()?;
    // Later GPUs run the PTX of this one, and need no newer driver for it.
    let number = architecture.trim_matches(|it: char| !it.is_ascii_digit()).parse::<u32>();
    let number = number.with_context(|| format!("{architecture:?} has no compute capability"))?;
    let target = format!("sm_{}", number.min(90));
    loop {
        fs::write(output, ptx(&cases, &target))?;
        let mut command = Command::new(ptxas);
        let assembled =
            command.args(["-O0", "-arch", &target, "-o", "/dev/null"]).arg(output).output()?;
        if assembled.status.success() {
            return Ok(cases);
        }
        let (errors, mut has_refused) = (String::from_utf8_lossy(&assembled.stderr), false);
        for (line, cause) in errors.lines().filter_map(refusal_in) {
            if let Some(case) =
                line.checked_sub(FIRST_KERNEL_LINE).and_then(|index| cases.get_mut(index))
            {
                has_refused |= case.refusal.replace(cause.into()).is_none();
            }
        }
        ensure!(has_refused, "ptxas failed:\n{errors}");
    }
}

/// The kernels of the cases. Each has one line, which `ptxas` names in its errors.
fn ptx(cases: &[Case], target: &str) -> String {
    let header = format!(".version 7.8\n.target {target}\n.address_size 64");
    let kernels = cases.iter().enumerate().map(|(index, case)| case.kernel(index));
    iter::once(header).chain(kernels).collect::<Vec<_>>().join("\n")
}

/// The line and the cause in a message such as `ptxas a.ptx, line 7; error   : Illegal modifier`.
fn refusal_in(message: &str) -> Option<(usize, &str)> {
    let (line, rest) = message.split_once(", line ")?.1.split_once("; ")?;
    let (severity, cause) = rest.split_once(": ")?;
    Some((line.parse().ok()?, cause)).filter(|_| !severity.starts_with("warning"))
}

impl Case {
    /// Its kernel on one line, with the registers that the engine's own tests declare.
    fn kernel(&self, index: usize) -> String {
        if self.refusal.is_some() {
            return String::new();
        }
        let load = |((name, of), offset): ((&str, &String), usize)| match &**of {
            "pred" => format!(
                ".reg .pred {name}; ld.u32 %r1, [own+{offset}]; setp.ne.u32 {name}, %r1, 0;"
            ),
            _ => format!(".reg .{of} {name}; ld.{of} {name}, [own+{offset}];"),
        };
        let loads: String =
            REGISTERS.into_iter().zip(&self.types).zip((0..).step_by(8)).map(load).collect();
        let store = match &*self.types[0] {
            "pred" => "selp.u32 %r1, 1, 0, d; st.u32 [own], %r1;".into(),
            of => format!("st.{of} [own], d;"),
        };
        format!(
            ".visible .entry k{index}(.param .u64 environment, .param .u64 lanes) {{ \
             .reg .b64 own; .reg .b32 %r<9>; .reg .b16 %h<9>; .reg .pred %p<9>; \
             ld.param.u64 own, [lanes]; mov.u32 %r1, %ctaid.x; mov.u32 %r2, %tid.x; \
             mad.lo.u32 %r1, %r1, {THREADS}, %r2; mad.wide.u32 own, %r1, {}, own; \
             {loads} {} {store} ret; }}",
            size_of::<Lane>(),
            self.code
        )
    }

    fn lanes(&self, random: &mut Pcg64Mcg) -> Vec<Lane> {
        let mut lane =
            || std::array::from_fn(|at| self.types.get(at).map_or(0, |of| operand(of, random)));
        (0..TEAMS * THREADS).map(|_| lane()).collect()
    }

    /// PTX does not say which NaN an instruction gives.
    fn is_nan(&self, result: u64) -> bool {
        match &*self.types[0] {
            "f64" => f64::from_bits(result).is_nan(),
            "f32" => f32::from_bits(result as u32).is_nan(),
            "b16" if self.code.contains(".bf16") => result & 0x7fff > 0x7f80,
            "b16" if self.code.contains(".f16") => result & 0x7fff > 0x7c00,
            _ => false,
        }
    }

    /// Whether PTX leaves the exact result for these operands to the GPU.
    fn is_unspecified(&self, [_, _, b, ..]: Lane) -> bool {
        let divides = self.code.starts_with("div.") || self.code.starts_with("rem.");
        self.code.contains(".approx")
            || self.code.contains(".full")
            || divides && self.types[0].starts_with('b') && b == 0
    }

    /// Compares the results of the real and the virtual GPU for the same operands.
    fn difference(
        &self,
        operands: &[Lane],
        real: &[Lane],
        simulated: &[Lane],
    ) -> Option<Difference> {
        let results = |at: usize| (real[at][0], simulated[at][0]);
        let differs = |at: &usize| {
            let (real, simulated) = results(*at);
            real != simulated && !(self.is_nan(real) && self.is_nan(simulated))
        };
        let all: Vec<_> = (0..operands.len()).filter(differs).collect();
        let wrong = all.iter().find(|at| !self.is_unspecified(operands[**at]));
        let at = *wrong.or(all.first())?;
        let (shown, (real, simulated)) = (&operands[at][1..self.types.len()], results(at));
        Some(Difference {
            subject: format!(
                "`{}` for {} of {} operands, such as {shown:x?}",
                self.code,
                all.len(),
                operands.len()
            ),
            real: format!("{real:x}"),
            simulated: format!("{simulated:x}"),
            is_allowed: wrong.is_none(),
        })
    }
}

/// A value of a type that is often one at which arithmetic has a special case.
fn operand(of: &str, random: &mut Pcg64Mcg) -> u64 {
    const NUMBERS: [f64; 12] = [
        0.0,
        0.5,
        1.0,
        2.5,
        65504.0,
        2147483648.0,
        1e19,
        1e-40,
        1e-310,
        3e38,
        f64::INFINITY,
        f64::NAN,
    ];
    let (choice, bits) = (random.next_u32() % 4, random.next_u64());
    let size = if choice == 1 {
        NUMBERS[(bits >> 1) as usize % NUMBERS.len()]
    } else {
        (bits >> 44) as f64 / 999.0
    };
    let number = if bits & 1 == 0 { size } else { -size };
    let word = match (of, choice) {
        ("pred", _) => bits & 1,
        (_, 0) => bits,
        ("f64", _) => number.to_bits(),
        ("f32", _) => (number as f32).to_bits().into(),
        (_, 1) => (1u64 << (bits % 64)).wrapping_sub(bits >> 63),
        _ => (bits % 72).wrapping_sub(3),
    };
    match of {
        "b16" => word & 0xffff,
        "b32" | "f32" => word & 0xffff_ffff,
        _ => word,
    }
}

/// A plugin's first GPU, with the kernels loaded.
struct Gpu {
    device: Box<dyn Device>,
    module: ModuleId,
    memory: DeviceAddr,
}

impl Gpu {
    fn start(plugin: &dyn Plugin, ptx: &[u8]) -> Result<Self> {
        let device = plugin.start(0, Requirements::empty())?;
        let image = Image { bytes: ptx, origin: FILE, device_number: 0, device_count: 1 };
        let module = device.load(&image)?;
        let bytes = (TEAMS * THREADS) as usize * size_of::<Lane>();
        Ok(Self {
            module,
            memory: device.allocate(Allocation::new(MemoryKind::Device, bytes))?,
            device,
        })
    }

    fn run(&self, index: usize, operands: &[Lane]) -> Result<Vec<Lane>> {
        let (Self { device, module, memory }, mut lanes) = (self, operands.to_vec());
        let launch = Launch {
            kernel: device.kernel(*module, &format!("k{index}"))?,
            arguments: &[memory.0 as u64],
            convention: Default::default(),
            size: LaunchSize {
                teams: [TEAMS, 1, 1],
                threads: [THREADS, 1, 1],
                ..Default::default()
            },
        };
        let (host, len) = (HostAddr::from_ptr(lanes.as_mut_ptr()), size_of_val(operands));
        let mut queue = Queue::IDLE;
        // SAFETY: the lanes outlive the sync, and the kernel uses only its own memory.
        let queued = unsafe {
            (device.copy(&mut queue, Route::ToDevice { from: host, to: *memory }, len))
                .and_then(|()| device.launch(&mut queue, &launch))
                .and_then(|()| {
                    device.copy(&mut queue, Route::FromDevice { from: *memory, to: host }, len)
                })
        };
        queued.and(device.sync(&mut queue))?;
        Ok(lanes)
    }
}

/// Runs the cases on the first GPU of both plugins, and returns those whose results differ.
pub fn compare(
    cases: &[Case],
    ptx: &[u8],
    real: &dyn Plugin,
    simulated: &dyn Plugin,
) -> Result<Vec<Difference>> {
    let (real, simulated) = (Gpu::start(real, ptx)?, Gpu::start(simulated, ptx)?);
    let (mut random, mut differences) = (Pcg64Mcg::seed_from_u64(1), Vec::new());
    let accepted: Vec<_> =
        cases.iter().enumerate().filter(|(_, it)| it.refusal.is_none()).collect();
    for &(index, case) in &accepted {
        let operands = case.lanes(&mut random);
        let run = |gpu: &Gpu| {
            gpu.run(index, &operands).with_context(|| format!("cannot run `{}`", case.code))
        };
        differences.extend(case.difference(&operands, &run(&real)?, &run(&simulated)?));
    }
    let refused = cases.len() - accepted.len();
    println!("instructions: {} compared, {refused} that ptxas refuses left out", accepted.len());
    Ok(differences)
}

#[cfg(test)]
mod tests {
    use simrun_gpu_driver::testing::WatchedDriver;
    use simrun_plugin_cuda::CudaPlugin;

    use super::*;

    #[test]
    fn a_gpu_that_computes_something_else_is_reported() {
        let cases = ["add.u32 d, a, b;", "mov.b32 d, d;"].map(|code| Case {
            types: vec!["b32".into(); 3],
            code: code.into(),
            refusal: None,
        });
        // The first runs no kernel, so it leaves each result as it was.
        let drivers = [WatchedDriver::default(), WatchedDriver::default()];
        drivers[0].on_launch(|_, _| Ok(()));
        let [idle, working] = drivers.each_ref().map(|it| CudaPlugin::with_driver(it.path()));
        let differences =
            compare(&cases, ptx(&cases, "sm_80").as_bytes(), &idle, &working).unwrap();
        let [only] = &differences[..] else { panic!("{} differences", differences.len()) };
        assert!(only.subject.starts_with("`add.u32 d, a, b;` for ") && !only.is_allowed);
    }

    /// Whether these results for the operands `[7, b]` differ, and if so whether that is allowed.
    fn allowed(of: &str, code: &str, b: u64, results: [u64; 2]) -> Option<bool> {
        let case = Case { types: vec![of.into(); 3], code: code.into(), refusal: None };
        let [real, simulated] = results.map(|result| [[result, 7, b, 0, 0]]);
        case.difference(&[[0, 7, b, 0, 0]], &real, &simulated).map(|it| it.is_allowed)
    }

    #[test]
    fn only_what_ptx_leaves_open_may_differ() {
        assert_eq!(allowed("b32", "div.u32 d, a, b;", 2, [3, 3]), None);
        assert_eq!(allowed("b32", "div.u32 d, a, b;", 2, [3, 4]), Some(false));
        assert_eq!(allowed("b32", "div.u32 d, a, b;", 0, [3, 4]), Some(true));
        assert_eq!(allowed("f32", "div.rn.f32 d, a, b;", 0, [3, 4]), Some(false));
        assert_eq!(allowed("f32", "div.full.f32 d, a, b;", 2, [3, 4]), Some(true));
        assert_eq!(allowed("f32", "add.f32 d, a, b;", 2, [0x7fff_ffff, 0xffc0_0000]), None);
        assert_eq!(allowed("b16", "add.u16 d, a, b;", 2, [0x7fff, 0xfe00]), Some(false));
    }
}
