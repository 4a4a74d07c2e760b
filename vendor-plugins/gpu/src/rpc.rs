//! Tells whether an image calls the host through RPC, as the I/O of LLVM's GPU C library does. No host
//! thread serves such calls, so the kernel would wait for ever.
//!
//! The calls go through one variable, the client. Clang 22's device runtime defines the client in most
//! programs, so an image is refused only if its code or data refers to it.

use std::ops::Range;

use goblin::elf::section_header::SHN_UNDEF;
use goblin::elf::{Elf, SectionHeader, Sym};
use simrun_image::{PTX_SECTION, Target, section_named};
use simrun_plugin_api::{Error, ErrorKind, Result};

/// The client, as named up to LLVM 19 and from 20.
const CLIENTS: [&str; 2] = ["__llvm_libc_rpc_client", "__llvm_rpc_client"];

/// The device runtime's only user of the client. An unoptimised image may keep it though nothing calls
/// it, so a reference to it counts as a use, and a reference from it does not.
const HOST_CALL: &str = "__llvm_omp_host_call";

/// Fails if an image for any GPU uses RPC.
pub fn refuse_rpc(image: &[u8]) -> Result<()> {
    let in_elf =
        |find: fn(&[u8], &Elf) -> Option<&'static str>| find(image, &Elf::parse(image).ok()?);
    let used = match Target::of(image) {
        Target::Ptx(_) => use_in_ptx(image),
        Target::VirtualCubin(_) => section_named(image, PTX_SECTION).and_then(use_in_ptx),
        Target::Cubin(_) => in_elf(|_, elf| use_in_cubin(elf)),
        Target::Amd(_) => in_elf(use_in_code_object),
        _ => None,
    };
    let Some(symbol) = used else { return Ok(()) };
    Err(Error::new(
        ErrorKind::BadImage,
        format!(
            "the image calls the host through RPC ({symbol}), which is not supported: \
         link it without the GPU C library"
        ),
    ))
}

fn as_rpc_symbol(name: &str) -> Option<&'static str> {
    CLIENTS.into_iter().chain([HOST_CALL]).find(|symbol| *symbol == name)
}

fn use_in_ptx(ptx: &[u8]) -> Option<&'static str> {
    let mut is_in_host_call = false;
    for line in str::from_utf8(ptx).ok()?.lines() {
        if is_in_host_call {
            // The compiler indents all of a function but the end of its body or declaration.
            is_in_host_call = !line.starts_with(['}', ';']);
        } else if line.contains("__llvm_") {
            let code = line.split("//").next().unwrap_or_default().trim();
            let symbol_in = |code| ptx_words(code).find_map(as_rpc_symbol);
            match code.split_once('=') {
                Some((_, initial)) if symbol_in(initial).is_some() => return symbol_in(initial),
                // A directive only declares the name, or describes it for a debugger.
                _ if code.starts_with('.') => {
                    is_in_host_call = code.contains(".func")
                        && symbol_in(code) == Some(HOST_CALL)
                        && !code.ends_with(';');
                }
                _ if symbol_in(code).is_some() => return symbol_in(code),
                _ => {}
            }
        }
    }
    None
}

/// The names and numbers in a line of PTX.
pub fn ptx_words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '$')
}

/// A cubin has a section for each function, and a relocation for each address in it.
fn use_in_cubin(elf: &Elf) -> Option<&'static str> {
    let name_of = |symbol: Sym| as_rpc_symbol(elf.strtab.get_at(symbol.st_name)?);
    let host_call = elf.syms.iter().find(|symbol| name_of(*symbol) == Some(HOST_CALL));
    for (list, relocations) in &elf.shdr_relocs {
        let index = elf.section_headers[*list].sh_info as usize;
        let Some(section) = elf.section_headers.get(index) else { continue };
        if !section.is_alloc() || host_call.is_some_and(|function| function.st_shndx == index) {
            continue;
        }
        // From sm_90 on, code takes addresses from one table of constants, which all functions share.
        let name = elf.shdr_strtab.get_at(section.sh_name).unwrap_or_default();
        let may_be_host_calls = host_call.is_some() && name.starts_with(".nv.constant");
        let mut used = relocations.iter().filter_map(|it| name_of(elf.syms.get(it.r_sym)?));
        if let Some(symbol) = used.find(|symbol| *symbol == HOST_CALL || !may_be_host_calls) {
            return Some(symbol);
        }
    }
    None
}

fn use_in_code_object(image: &[u8], elf: &Elf) -> Option<&'static str> {
    elf.dynsyms.iter().enumerate().find_map(|(index, symbol)| {
        let name = as_rpc_symbol(elf.dynstrtab.get_at(symbol.st_name)?)?;
        is_used(image, elf, index, &symbol).then_some(name)
    })
}

/// Whether the code or data of an AMD code object refers to the variable with this name.
pub fn amd_image_uses(image: &[u8], name: &str) -> bool {
    Elf::parse(image).is_ok_and(|elf| {
        elf.dynsyms.iter().enumerate().any(|(index, symbol)| {
            elf.dynstrtab.get_at(symbol.st_name) == Some(name)
                && is_used(image, &elf, index, &symbol)
        })
    })
}

/// AMD's linker drops the functions that nothing calls, and leaves a relocation only for an address in
/// data. Code computes an address from its own.
fn is_used(image: &[u8], elf: &Elf, index: usize, symbol: &Sym) -> bool {
    let addresses = symbol.st_value..symbol.st_value.saturating_add(symbol.st_size);
    let mut code = elf.section_headers.iter().filter(|section| section.is_executable());
    let is_own = |addend: i64| addresses.contains(&(addend as u64));
    symbol.st_shndx == SHN_UNDEF as usize
        || elf.dynrelas.iter().any(|it| it.r_sym == index || it.r_addend.is_some_and(is_own))
        || code.any(|section| computes_address(image, section, &addresses))
}

/// Whether AMD code has an `s_getpc_b64`, and soon after it an `s_add_u32` of a constant that leads to
/// one of the addresses.
fn computes_address(image: &[u8], section: &SectionHeader, addresses: &Range<u64>) -> bool {
    /// Leaves out the register that an instruction writes.
    const ANY_DESTINATION: u32 = 0xff80_ffff;
    /// `s_getpc_b64` for gfx8 and gfx9, for the generations around them, and from gfx11 on.
    const GET_PC: [u32; 3] = [0xbe80_1c00, 0xbe80_1f00, 0xbe80_4700];
    const ANY_REGISTERS: u32 = 0xff80_ff00;
    const ADD_CONSTANT: u32 = 0x8000_ff00;
    /// On gfx12, a sign extension and waits lie between the two.
    const MAX_WORDS: usize = 6;

    let bytes = section.file_range().and_then(|range| image.get(range)).unwrap_or_default();
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    (1..words.len()).filter(|next| GET_PC.contains(&(words[next - 1] & ANY_DESTINATION))).any(
        |next| {
            let mut pairs = words[next..].windows(2).take(MAX_WORDS);
            pairs.find(|pair| pair[0] & ANY_REGISTERS == ADD_CONSTANT).is_some_and(|pair| {
                let here = section.sh_addr.wrapping_add(4 * next as u64);
                addresses.contains(&here.wrapping_add_signed((pair[1] as i32).into()))
            })
        },
    )
}
