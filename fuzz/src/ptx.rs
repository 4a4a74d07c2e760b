//! Bytes as an image for the virtual GPU: read, parsed, linked, translated, and run if sure to end.
//!
//! An error must name a line of the text. No kernel may crash the process, whatever it does.

use std::sync::Arc;

use simrun_gpu_engine::{Gpu, Launch, Memory, Program};
use simrun_ptx::{Definition, Module, Operand};

/// Panics if the input breaks a promise.
pub fn run(input: &[u8]) {
    kernels_run(input);
}

/// Does the same, and returns how many kernels ran to their end.
pub fn kernels_run(input: &[u8]) -> usize {
    let read = || {
        let texts = simrun_ptx::embedded::modules_in(input).ok()?;
        let parse = |text: String| {
            let lines = text.split('\n').count();
            simrun_ptx::parse(text).map_err(|error| assert!((1..=lines).contains(&error.line))).ok()
        };
        texts.into_iter().map(parse).collect::<Option<Vec<_>>>()
    };
    let Some(modules) = crate::in_proportion(input, read) else { return 0 };
    let is_finite = modules.iter().all(is_sure_to_end);
    let names: Vec<_> =
        modules.iter().flat_map(|it| &it.symbols).map(|it| it.name.clone()).collect();
    let memory = Arc::<Memory>::default();
    if input.len().is_multiple_of(2) {
        memory.start_checking();
    }
    let gpu = Gpu::new(Arc::clone(&memory), 0);
    let Ok(program) = Program::load(&gpu, modules) else { return 0 };
    if program.translate_all().is_err() || !is_finite {
        return 0;
    }
    let array = memory.allocate(0, 4096).expect("there is room");
    let launch = |kernel| Launch {
        kernel,
        grid: [2, 1, 1],
        block: [40, 1, 1],
        shared_bytes: 64,
        parameters: array.to_ne_bytes().repeat(8),
        seed: Some(0),
        print: Arc::new(|_| ()),
    };
    names
        .iter()
        .filter_map(|name| program.kernel(name))
        .filter(|it| gpu.run(launch(it.clone())).fault.is_none())
        .count()
}

/// Whether a module only jumps forwards, and has too few calls for a large tree of them.
fn is_sure_to_end(module: &Module) -> bool {
    let has_loops_in_the_library =
        ["norm", "_jn", "_yn"].iter().any(|name| module.text.contains(name));
    let mut is_finite = !has_loops_in_the_library;
    for symbol in &module.symbols {
        let Definition::Function(function) = &symbol.definition else { continue };
        let calls = function.instructions.iter().filter(|it| module.opcode(it).starts_with("call"));
        is_finite &= function.is_entry || calls.count() <= 1;
        for (index, instruction) in (0..).zip(&function.instructions) {
            Operand::List(instruction.operands.clone()).visit(&mut |operand| {
                is_finite &= !matches!(operand, Operand::Label(it) if function.labels[*it as usize] <= index);
            });
        }
    }
    is_finite
}

/// Small modules that between them have each kind of declaration and instruction.
pub fn seeds() -> Vec<Vec<u8>> {
    const DECLARATIONS: &str = r#".version 8.5
.target sm_80, debug
.address_size 64
.file 1 "/src" "k.c"
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.extern .func (.param .b64 r) malloc(.param .b64 a);
.extern .func free(.param .b64 a);
.extern .func (.param .f64 r) __nv_frexp(.param .f64 a, .param .b64 b);
.weak .func (.param .b64 r) f(.param .align 4 .b8 s[12]) { .reg .b64 t; mov.b64 t, s; ld.local.u32 t, [t+4]; st.param.b64 [r], t; ret; }
.const .align 2 .b8 text[] = {37, 53, 46, 42, 102, 37, 115, 0};
.visible .global .u64 table[3] = {f, generic(text)+1, 0xFF00(text)};
.extern .shared .align 8 .b8 dynamic[];
.entry k(.param .u64 .ptr .global .align 8 p) .maxntid 64, 1, 1 {
.reg .b64 %rd<4>; .reg .b32 %r<4>; .reg .b16 %h<2>; .reg .pred %p<2>; .reg .v2 .u32 v; .param .b64 %P<3>;
.shared .u32 tile[64]; .local .align 16 .b8 depot[32];
.loc 1 2 3
ld.param.u64 %rd1, [p]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 16, %rd1; setp.lt.u32 %p1, %r1, 7;
"#;
    let bodies = [
        "add.cc.u32 %r2, %r1, -1; madc.hi.s32 %r2, %r2, 3, 4; bfe.s64 %rd3, %rd2, %r1, 9; div.s32 %r2, %r2, %r1;
         shf.l.wrap.b32 %r2, %r1, %r2, 33; prmt.b32 %r2, %r1, %r2, 0x8421; vsub.s32.u32.u32.add %r2, %r1, 1, 2;",
        "cvt.rz.f32.s32 %r2, %r1; fma.rm.ftz.sat.f32 %r2, %r2, 0f3F800000, 1.5e-3; cvt.rn.f16.f32 %h1, %r2;
         sqrt.rp.f64 %rd3, 0d4000000000000000; max.f16x2 %r2, %r2, %r1; set.ltu.or.f32.f64 %r2, %rd3, 1, !%p1;
         cvt.rni.sat.s8.f16 %r2, %h1; ex2.approx.f32 %r2, %r2; mov.b32 {%h0, _}, %r2;",
        "ld.global.nc.v2.u32 v, [%rd2+8]; st.shared.u16 [tile+2], v.y; st.local.v2.b64 [depot], {1, %rd1};
         atom.cas.b32 %r2, [%rd2], %r1, 1; red.shared.add.f32 [dynamic], 1.0; ld.volatile.s8 %rd3, [text+1];
         cvta.local.u64 %rd3, depot; isspacep.local %p0, %rd3; alloca.u64 %rd3, 24, 8; membar.gl;",
        "@%p1 bra a; shfl.sync.bfly.b32 %r2|%p0, %r1, 1, 31, 0xffffff80; a: vote.sync.ballot.b32 %r2, %p1, -1;
         bar.red.popc.u32 %r2, 1, 64, %p1; t: .branchtargets b, c; selp.u32 %r2, 0, 1, %p1; brx.idx %r2, t;
         b: @!%p1 exit; c: barrier.sync.aligned 0; match.all.sync.b64 %r2, %rd1, -1;",
        "{ .param .align 4 .b8 s[12]; st.param.b32 [s+4], %r1; ld.u64 %rd3, [table];
           q: .callprototype (.param .b64 _) _ (.param .b8 _[12]); call (%P0), %rd3, (s), q; }
         call.uni (%P0), malloc, (24); call (%P1), __nv_frexp, (%rd1, %P0); call free, (%P0);
         st.v2.u64 [%rd2], {1, 0}; st.u64 [%rd1+2048], 2; st.u64 [%rd1+2064], text; add.u64 %rd3, %rd1, 2048;
         call (%P2), vprintf, (text, %rd3);",
        "a: add.u32 %r1, %r1, 1; b: @%p1 bra a; @!%p0 bra b; bar.sync 0; bra a;",
    ];
    bodies
        .map(|body| {
            format!("{DECLARATIONS}{body}\n}}\n.section .debug_info {{ .b8 1 }}\n").into_bytes()
        })
        .into()
}
