//! Makes `kernels/generated.cuh`, and checks that the committed copy is up to date.

use batchnorm_core::{Activation, Arg, DType, Derivative, GradSums, Moments, SavedArray};
use itertools::Itertools;

use crate::abi::{CONSTANTS, Declare, FLAGS, Pointer, VECTOR_BYTES, structs};
use crate::plan::Variant;

macro_rules! scalars {
    ($($type:ty = $name:literal),*) => {
        $(impl Declare for $type {
            fn declare(name: &str) -> String {
                format!("{} {name}", $name)
            }
        })*
    };
}

scalars!(i8 = "char", u8 = "u8", u32 = "u32", u64 = "u64", f64 = "double");
scalars!(Moments = "Moments", GradSums = "GradSums");

impl<T: Declare> Declare for Pointer<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("*{name}"))
    }
}

impl<T: Declare, const N: usize> Declare for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

/// One of core's records of doubles, in the form of [`structs`].
macro_rules! record {
    ($name:ident: $($field:ident),*) => {{
        let mut fields = [$((std::mem::offset_of!($name, $field), stringify!($field))),*];
        fields.sort_unstable();
        (stringify!($name), size_of::<$name>(), fields.map(|(_, it)| f64::declare(it)).to_vec())
    }};
}

fn enumeration(name: &str, values: impl IntoIterator<Item = (impl ToString, usize)>) -> String {
    let line = |(name, value): (String, _)| format!("    {} = {value},\n", name.to_uppercase());
    let lines = values.into_iter().map(|(name, value)| line((name.to_string(), value)));
    format!("enum {name} {{\n{}}};\n", lines.format(""))
}

fn header() -> String {
    let macros = Variant::all()[0].definitions().map(|(name, _)| format!("    EACH({name})"));
    let narrowest = DType::ALL.map(DType::size).into_iter().min().unwrap();
    let constants = CONSTANTS.iter().copied().chain([("MAX_LANES", VECTOR_BYTES / narrowest)]);
    let derivatives = [
        ("one", Derivative::One),
        ("from_output", Derivative::FromOutput),
        ("from_input", Derivative::FromInput),
    ];
    let saved = [
        ("saved_mean", SavedArray::Mean),
        ("saved_remainder", SavedArray::Remainder),
        ("saved_variance", SavedArray::Variance),
        ("saved_inverse", SavedArray::InverseDeviation),
    ];
    let mut parts = vec![
        "// Made by `src/generate.rs` from `src/abi.rs`, which documents it. Do not edit it.\n"
            .into(),
        format!(
            "// The macros that choose a variant, as `src/plan/variant.rs` describes. In the emulator they\n\
             // are variables, so that one build serves all: never use them where C++ needs a constant.\n\
             #define FOR_VARIANT_MACROS(EACH) \\\n{}\n",
            macros.join(" \\\n")
        ),
        [("char", 8), ("short", 16), ("int", 32), ("long long", 64)]
            .map(|(name, bits)| format!("typedef unsigned {name} u{bits};\n"))
            .concat(),
        constants.map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect(),
        enumeration("DType", DType::ALL.map(|it| (it, it as usize))),
        enumeration("Activation", Activation::ALL.map(Activation::name).into_iter().zip(0..)),
        enumeration("Derivative", derivatives.map(|(name, it)| (name, it as usize))),
        enumeration("Tensor", Arg::TENSORS.into_iter().zip(0..)),
        enumeration("SavedArray", saved.map(|(name, it)| (name, it as usize))),
        enumeration("Flag", FLAGS.iter().map(|&(name, bit)| (name, bit as usize))),
    ];
    let records = [
        record!(Moments: count, mean, remainder, variance),
        record!(GradSums: count, dshift, dscale),
    ];
    parts.extend(records.into_iter().chain(structs()).map(|(name, bytes, fields)| {
        let fields = fields.join(";\n    ");
        format!("struct {name} {{\n    {fields};\n}};\nstatic_assert(sizeof({name}) == {bytes});\n")
    }));
    parts.join("\n")
}

#[test]
fn the_generated_header_is_up_to_date() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/generated.cuh");
    expect_test::expect_file![path].assert_eq(&header());
}
