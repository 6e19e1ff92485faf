//! Backward takes a ReLU's derivative from forward's bits, whatever the shape and the layout of `dy`.

use Format::{Blocked, ChannelsFirst as First, ChannelsLast as Last};
use batchnorm_core::{Activation, Arg, Format, Layout, Op, Saved, View, ViewMut};
use batchnorm_testkit::ordinary;

use crate::each_isa;
use crate::step::run;

#[test]
fn backward_needs_no_y() {
    let mixed =
        [[9, 96, 8, 8], [2, 96, 32, 41]].map(|it| [(it, [First, Last]), (it, [Last, First])]);
    // Planes and rows that end in a partial vector.
    let ragged = [[3, 5, 7, 7], [9, 35, 7, 7], [2, 3, 61, 67], [5, 1001, 1, 3]];
    let ragged = ragged.map(|it| [(it, [First; 2]), (it, [Last; 2])]);
    let blocked =
        [[2, 16, 57, 57], [3, 32, 7, 7]].map(|it| [8, 16].map(|by| (it, [Blocked(by); 2])));
    for native in each_isa() {
        for &(dims, formats) in mixed.iter().chain(&ragged).chain(&blocked).flatten() {
            let [layout, other] = formats.map(|format| Layout::dense(&dims, 1, format).unwrap());
            let (x, dy) =
                (ordinary::<f32>(Arg::X, &layout, 1), ordinary::<f32>(Arg::Dy, &other, 1));
            let (x, mut y, mut saved) = (View::new(&x, &layout).unwrap(), dy.clone(), Saved::new());
            let forward = Op::forward(x, ViewMut::new(&mut y, &other).unwrap());
            run(&native, forward.activation(Activation::Relu).save(&mut saved)).unwrap();

            let (mut dx, mut g, wrong_y) = (dy.clone(), dy.clone(), vec![-1f32; y.len()]);
            let backward = Op::backward(x, View::new(&dy, &other).unwrap(), &saved)
                .output(View::new(&wrong_y, &other).unwrap())
                .dx(ViewMut::new(&mut dx, &layout).unwrap())
                .dresidual(ViewMut::new(&mut g, &layout).unwrap());
            run(&native, backward).unwrap();
            let passed = dy.iter().zip(&y).filter(|(_, y)| **y > 0.0).map(|(dy, _)| f64::from(*dy));
            let error = passed.sum::<f64>() - g.iter().map(|&g| f64::from(g)).sum::<f64>();
            assert!(error.abs() < 1e-6, "{error} for {dims:?} in {formats:?} on {native:?}");
        }
    }
}
