use crate::*;

const HEADER: &str = ".version 8.5\n.target sm_80\n.address_size 64\n";

fn module(text: &str) -> Module {
    parse(format!("{HEADER}{text}")).unwrap()
}

fn function<'m>(module: &'m Module, name: &str) -> &'m Function {
    match &module.symbols.iter().find(|it| it.name == name).unwrap().definition {
        Definition::Function(function) => function,
        other => panic!("{other:?}"),
    }
}

#[test]
fn names_resolve_in_their_scopes() {
    let module = module(
        ".shared .u32 tile[4];
         .entry k(.param .u64 p) {
           .reg .b32 %r<3>; .reg .pred q;
           { .reg .b32 %r1; again: mov.b32 %r1, 010; bra again; }
           again: @!q ld.shared.u32 %r1, [tile+-4];
           bra again; bra end; end:
         }",
    );
    let k = function(&module, "k");
    let operands: Vec<_> = k.instructions.iter().map(|it| it.operands.clone()).collect();
    assert_eq!(operands[0], [Operand::Register(1), Operand::Integer(8)]);
    assert_eq!(
        operands[2],
        [Operand::Register(2), Operand::Address(Operand::Symbol(0).into(), -4)]
    );
    assert_eq!(k.instructions[2].guard, Some(Operand::Not(0)));
    assert_eq!(module.opcode(&k.instructions[2]), "ld.shared.u32");
    assert_eq!((&k.labels[..], &k.references[..]), (&[0, 2, 5][..], &[0][..]));
}

#[test]
fn initial_values_hold_numbers_and_addresses() {
    let module = module(
        ".global .f32 f[] = {1, -0.5, 0f40000000};
         .global .align 8 .u64 own[3] = {-1, generic(own)+8};
         .global .u8 packed[2] = {0xFF(f), 0xFF00(generic(f))};",
    );
    let variables: Vec<_> = (module.symbols.iter())
        .map(|it| if let Definition::Variable(it) = &it.definition { it } else { panic!() })
        .collect();
    assert_eq!(variables[0].initial, [1f32, -0.5, 2.0].map(f32::to_le_bytes).concat());
    assert_eq!((variables[0].size, variables[1].size), (12, 24));
    let own = Relocation { bytes: 8..16, symbol: 1, addend: 8, is_generic: true, shift: 0 };
    assert_eq!(variables[1].relocations, [own]);
    let high = Relocation { bytes: 1..2, symbol: 0, addend: 0, is_generic: true, shift: 8 };
    assert_eq!(variables[2].relocations[1], high);
}

#[test]
fn locations_know_their_file_and_their_caller() {
    let module = module(
        r#".func f { .loc 1 7 2
             .loc 2 30 1, function_name $L__info_string0, inlined_at 1 7 2
             ret; } /* { */
           .file 1 "/src" "caf\303\251.c"
           .section .debug_info { .b8 1 }"#,
    );
    let location = function(&module, "f").instructions[0].location.unwrap();
    let inner = module.locations[location as usize];
    let outer = module.locations[inner.inlined_at.unwrap() as usize];
    assert_eq!((inner.line, outer.line, &*module.files[&outer.file]), (30, 7, "/src/café.c"));
}

#[test]
fn malformed_text_is_refused_with_its_line() {
    let deep = format!(".func f {}", "{".repeat(100_000));
    for (text, line, cause) in [
        (".func f {\n bra nowhere;\n}", 5, "`nowhere` is not declared"),
        (".func f {\n add.s32 1 2;\n}", 5, "expected `,` or `;`, not `2`"),
        (".func f {\n ret;\n\n", 5, "the text ends where an instruction should follow"),
        (".func f { ret; }\n.func f { ret; }", 5, "`f` is defined twice"),
        (".global .u8 a[1] = {1, 2};", 4, "the value is larger than its variable"),
        (".global .u8 a[99999999999][99999999999];", 4, "the variable is larger than 1 TiB"),
        (".global .texref t;", 4, "expected a supported type, not `.texref`"),
        (".entry k .explicitcluster { ret; }", 4, "`.explicitcluster` is not supported"),
        (&deep, 4, "brackets nest more than 64 deep"),
    ] {
        let error = parse(format!("{HEADER}{text}")).unwrap_err();
        assert_eq!((error.line, &*error.cause), (line, cause));
    }
    let error = parse(".version 6.0\n.target sm_30\n.address_size 32\n").unwrap_err();
    let expected = "PTX line 3: only `.address_size 64` is supported, in `.address_size 32`";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn the_strongest_definition_wins() {
    let first =
        module(".weak .func w { ret; } .extern .func e; .func own { ret; } .extern .func u;");
    let second = module(
        ".visible .func w { ret; } .func own { ret; } .visible .func e; .alias e, own;
         .extern .func u; .entry k { call e; call u; }",
    );
    let linked = link(vec![first, second]).unwrap();
    let resolved = |index| linked.resolve(0, index);
    let id = |module, index| SymbolId { module, index };
    assert_eq!([0, 1, 2, 3].map(resolved), [id(1, 0), id(1, 1), id(0, 2), id(0, 3)]);
    assert_eq!(linked.reachable([id(1, 4)]), [id(1, 4), id(1, 1), id(0, 3)]);

    let twice = || module(".visible .global .u32 x;");
    let error = link(vec![twice(), twice()]).unwrap_err();
    assert_eq!(error.cause, "another module defines this name too");
}
