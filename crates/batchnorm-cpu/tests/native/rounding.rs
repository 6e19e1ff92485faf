//! Half-precision outputs are rounded to nearest, with ties to even.

use batchnorm_core::{Element, Layout, Op, View, ViewMut, bf16, f16};

use crate::each_isa;
use crate::step::run;

/// `y` is the shift, which goes through the f32s just below, at and just above the middle between
/// each two neighbouring values of `T`.
fn rounds_like<T: Element<Param = f32>>(from_bits: fn(u16) -> T, round: fn(f32) -> T) {
    let between = |bits: u16| (from_bits(bits).to_f64() + from_bits(bits + 1).to_f64()) / 2.0;
    let middles = (0..0x7fff).map(|bits| between(bits) as f32).filter(|middle| middle.is_normal());
    let near = middles.flat_map(|middle| [middle.next_down(), middle, middle.next_up()]);
    // Larger shifts would go through f64.
    let shift: Vec<f32> = near.filter(|&it| it < 1e18).flat_map(|it| [it, -it]).collect();
    let layout = Layout::channels_last(&[1, shift.len()]).unwrap();
    let (x, zeros) = (vec![T::default(); shift.len()], vec![0f32; shift.len()]);
    for native in each_isa() {
        let mut y = x.clone();
        let (x_view, y_view) =
            (View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        run(&native, Op::inference(x_view, y_view, &zeros, &zeros).shift(&shift)).unwrap();
        let wrong = shift.iter().zip(&y).find(|&(&shift, &y)| y != round(shift));
        assert!(wrong.is_none(), "{wrong:?} on {native:?}");
    }
}

#[test]
fn to_bf16() {
    rounds_like(bf16::from_bits, bf16::from_f32);
}

#[test]
fn to_f16() {
    rounds_like(f16::from_bits, f16::from_f32);
}
