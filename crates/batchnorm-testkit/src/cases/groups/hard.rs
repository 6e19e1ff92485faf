//! Values that defeat plain arithmetic, in all channels and in one among ordinary ones.

use batchnorm_core::Arg::{self, *};
use batchnorm_core::{Activation, DType, Format};
use itertools::iproduct;
use rand::RngExt;

use super::ACTIVATIONS;
use super::random::pick;
use crate::cases::Hazard;
use crate::cases::case::{Arrangement, BLOCKED_8, Case, FIRST, LAST, Mode};
use crate::cases::data::Pattern::{Clusters, Cycle, Jump, Normal, Ramp, Sparse, Spike};
use crate::cases::data::{Data, Rng};

const SHAPES: [(&[usize], Arrangement); 5] = [
    (&[2, 2, 1100], FIRST),
    (&[300, 11], LAST),
    (&[20, 7, 9], FIRST),
    (&[2, 11, 35], BLOCKED_8),
    (&[3, 3, 50], Arrangement::Slice { of: Format::ChannelsFirst, axis: 2, step: 2 }),
];

/// Large enough for several partial sums and threads.
const THREADED: [(&[usize], Arrangement); 2] = [(&[2, 2, 17_000], FIRST), (&[14_000, 5], LAST)];

pub(super) fn cases(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for input in inputs(rng) {
        let mut shapes: Vec<_> = iproduct!(SHAPES, Mode::EACH).collect();
        if input.dtype == DType::F32 && input.activation == Activation::Identity {
            shapes.push((pick(rng, &THREADED), Mode::TRAINING));
        } else {
            shapes.retain(|_| rng.random());
        }
        for ((dims, arrangement), mode) in shapes {
            let mut case =
                Case { dims: dims.to_vec(), ..input.clone() }.arranged(arrangement).mode(mode);
            case.only_channel = rng.random_ratio(2, 3).then(|| rng.random_range(0..dims[1]));
            case.in_place = rng.random();
            if rng.random() {
                case = case.updating();
            }
            // A channel that takes a slower path needs the epilogue and the mask there too.
            if case.hazard != Some(Hazard::NotFinite)
                && case.activation == Activation::Identity
                && rng.random_ratio(1, 3)
            {
                case = case.residual().activation(Activation::Relu);
            }
            cases.push(case);
        }
    }
    cases
}

fn input(name: &str, hazard: Hazard, data: &[(Arg, Data)]) -> Case {
    let case = Case::new(name, &[]).hazard(hazard);
    data.iter().fold(case, |case, &(arg, data)| case.data(arg, data))
}

fn inputs(rng: &mut Rng) -> Vec<Case> {
    let mut inputs = Vec::new();
    for dtype in DType::ALL {
        let all = [ill_conditioned(dtype), out_of_range(dtype, rng), not_finite(dtype)];
        inputs.extend(all.into_iter().flatten().map(|case| case.dtype(dtype)));
    }
    inputs
}

fn ill_conditioned(dtype: DType) -> Vec<Case> {
    // A mean at which the type still tells values a unit apart, and a spike that it can hold.
    let (far, high) = match dtype {
        DType::F64 => (1e14, 1e12),
        DType::F32 => (1e6, 1e6),
        DType::F16 => (500.0, 6e4),
        DType::BF16 => (100.0, 1e6),
    };
    let spike = |noise, value, along| Data::from(Spike { noise, value, along });
    let offset = |name, x| input(name, Hazard::Offset, &[(X, x)]);
    let outlier = |name, x| input(name, Hazard::Outlier, &[(X, x)]);
    vec![
        offset("far mean", Normal.times(1.0).plus(-far)),
        offset("mean of 15 deviations", Normal.times(1.0).plus(15.0)),
        offset("constant", Cycle(&[10000.3]).into()),
        offset("constant, epsilon 0", Cycle(&[0.1]).into()).epsilon(0.0),
        offset("one value off a constant", spike(0.0, 1.0, 0.6).plus(far)).epsilon(1e-12),
        input(
            "far mean of x and dy",
            Hazard::Offset,
            &[(X, Normal.times(1.0).plus(far)), (Dy, Normal.times(1.0).plus(100.0))],
        ),
        outlier("first value a spike", spike(1.0, high, 0.0)),
        outlier("last value a spike", spike(1.0, -high, 1.0)),
        outlier("zeros after a spike", spike(0.0, 77.7, 0.0)),
        outlier("ramp", Ramp.times(far).plus(far)),
        outlier("jump", Jump { height: far }.into()),
        input("sparse", Hazard::Outlier, &[(X, Sparse.times(50.0)), (Dy, Sparse.into())]),
    ]
}

fn out_of_range(dtype: DType, rng: &mut Rng) -> Vec<Case> {
    let magnitudes: &[[f64; 3]] = match dtype {
        // Those of x, dy and the scale.
        DType::F32 | DType::BF16 => &[
            [3e38, 1.0, 1.0],
            [1e30, 1e30, 1.0],
            [1e18, 1e25, 1.0],
            [1e15, 1e-15, 1.0],
            [1e15, 1e20, 1e-30],
            [1e-15, 1e-30, 1.0],
            [1e-15, 1e-20, 1e30],
            [1e-15, 1e15, 1.0],
            [1e-21, 1.0, 1.0],
            [1e-30, 1.0, 1.0],
            [1e-39, 1e-10, 1.0],
            [1.0, 3e38, 1.0],
            [1.0, 1e-39, 1e10],
            [1.0, 1.0, 3e38],
            [1.0, 1e10, 1e-40],
        ],
        DType::F16 => &[[6e4, 6e4, 1.0], [1e-6, 1e-6, 1.0], [1.0, 1.0, 7e4], [1.0, 1.0, 1e-6]],
        DType::F64 => &[
            [1e150, 1e150, 1.0],
            [1e150, 1e-150, 1.0],
            [1e-150, 1e-150, 1.0],
            [1e-150, 1e150, 1.0],
            [1e-150, 1e-150, 1e150],
            [1e150, 1e150, 1e-150],
        ],
    };
    let mut cases = Vec::new();
    // The exponents that the type holds. In f64, `dy × scale / x` must stay finite for the reference.
    let exponents = match dtype {
        DType::F32 | DType::BF16 => -40..=38,
        DType::F16 => -7..=4,
        DType::F64 => -100..=100,
    };
    let random = (0..6).map(|_| [(); 3].map(|()| 10f64.powi(rng.random_range(exponents.clone()))));
    for [x, dy, scale] in magnitudes.iter().copied().chain(random) {
        let data = [
            (X, Clusters.times(x)),
            (Dy, Cycle(&[0.9, -0.3, 0.5, -1.0, 0.1, 0.7, -0.6]).times(dy)),
            (Scale, Clusters.times(scale)),
        ];
        let case = input(&format!("x {x:e}, dy {dy:e}, scale {scale:e}"), Hazard::Range, &data);
        cases.push(case.epsilon(if x < 1.0 { 0.0 } else { 1e-5 }));
    }
    let large_scales: &[f64] = if dtype == DType::F64 { &[300.0] } else { &[7.0, 14.0, 1e3, 1e7] };
    cases.extend(large_scales.iter().map(|&scale| {
        input(
            &format!("scale {scale:e} with x̂ near 0"),
            Hazard::Range,
            &[(Scale, Clusters.times(scale))],
        )
    }));
    if dtype.param() == DType::F32 && dtype != DType::F16 {
        let spike = Spike { noise: 1.0, value: 1e30, along: 0.7 };
        cases.extend([
            input("one square overflows", Hazard::Range, &[(X, spike.into())]),
            input("x - mean overflows", Hazard::Range, &[(X, Cycle(&[3e38, -3e38, -3e38]).into())]),
            input("huge constant", Hazard::Range, &[(X, Cycle(&[3e38]).into())]),
            input("x far below epsilon", Hazard::Range, &[(X, Normal.times(1e-25))]),
            input("epsilon below f32", Hazard::Range, &[(X, Normal.times(1e-25))]).epsilon(1e-50),
        ]);
    }
    cases
}

fn not_finite(dtype: DType) -> Vec<Case> {
    let mut cases = Vec::new();
    let one = |value, along| Data::from(Spike { noise: 1.0, value, along });
    for (value, along) in
        [(f64::NAN, 0.0), (f64::NAN, 1.0), (f64::INFINITY, 0.5), (-f64::INFINITY, 0.0)]
    {
        cases.push(input(&format!("{value} in x"), Hazard::NotFinite, &[(X, one(value, along))]));
    }
    cases.push(input("inf in dy", Hazard::NotFinite, &[(Dy, one(f64::INFINITY, 0.3))]));
    for (&activation, arg) in iproduct!(&ACTIVATIONS[1..], [X, Residual]) {
        let case = input(
            &format!("NaN in {arg}"),
            Hazard::NotFiniteActivation,
            &[(arg, one(f64::NAN, 0.4))],
        );
        let case = if arg == Residual { case.residual() } else { case };
        cases.push(case.activation(activation));
    }
    if dtype == DType::F32 {
        cases.push(input("NaN scale", Hazard::NotFinite, &[(Scale, one(f64::NAN, 0.0))]));
        for &activation in &ACTIVATIONS[1..4] {
            let data = Cycle(&[f64::INFINITY, 1.0, f64::NEG_INFINITY]).into();
            let case = input("inf in residual", Hazard::NotFiniteActivation, &[(Residual, data)]);
            cases.push(case.residual().activation(activation));
        }
    }
    cases
}
