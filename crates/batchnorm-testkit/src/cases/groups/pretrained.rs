//! Parameters and data like those of pretrained networks.

use batchnorm_core::Arg::*;
use batchnorm_core::{Activation, DType};
use itertools::iproduct;
use rand::RngExt;

use super::random::pick;
use crate::cases::Hazard;
use crate::cases::case::{BLOCKED_16, Case, FIRST, LAST, Mode};
use crate::cases::data::Pattern::{Cycle, Normal, Rectified, Sparse};
use crate::cases::data::Rng;

/// Mostly small, some large, and some that weight decay has all but zeroed. The length is a prime,
/// so that each value comes to every lane.
const TRAINED: &[f64] = &[0.21, 1.3, 12.7, -0.04, 3.4, 1e-14, 0.0, 8.6, -5.2, 0.5, 2.0];
const EXTREME: &[f64] = &[1e4, 1.0, -1e4, 0.0, 300.0, -0.0, -37.0];

/// Real checkpoints have variances just below zero, which epsilon outweighs.
const VARIANCES: &[f64] = &[0.8, -6e-6, 5e-3, 0.0, 410.0, -1e-9, 6e-42];

pub(super) fn cases(rng: &mut Rng) -> Vec<Case> {
    let shapes = [
        (&[2, 11, 14, 14], FIRST),
        (&[2, 24, 7, 7], LAST),
        (&[3, 19, 7, 7], FIRST),
        (&[2, 24, 3, 5], BLOCKED_16),
    ];
    let mut cases = Vec::new();
    for (input, (dims, arrangement), mode) in iproduct!(inputs(), shapes, Mode::EACH) {
        if input.data.contains_key(&Variance) && mode != Mode::Given {
            continue;
        }
        for dtype in [DType::F32, pick(rng, &[DType::F64, DType::F16, DType::BF16])] {
            let case = Case { dims: dims.to_vec(), ..input.clone() }.arranged(arrangement);
            let activation = pick(rng, &[Activation::Identity, Activation::Relu, Activation::Silu]);
            let case = case.mode(mode).dtype(dtype).activation(activation).updating();
            cases.push(if rng.random_ratio(1, 3) { case.residual() } else { case });
        }
    }
    let negative =
        Case::new("negative variance", &[2, 1]).without(&[Scale, Shift]).mode(Mode::Given);
    let negative = [(X, &[1.0]), (Dy, &[1.0]), (Mean, &[0.0]), (Variance, &[-6e-6])]
        .into_iter()
        .fold(negative, |case, (arg, values)| case.data(arg, Cycle(values)));
    let negative = negative.answer(Y, &[500.0]).answer(Dx, &[500.0]).answer(DScale, &[1000.0]);
    cases.extend(DType::ALL.map(|dtype| negative.clone().dtype(dtype)));
    cases
}

fn inputs() -> Vec<Case> {
    let trained = |name| Case::new(name, &[]).data(Scale, Cycle(TRAINED));
    vec![
        trained("trained scales"),
        trained("scales up to 1e4").data(Scale, Cycle(EXTREME)),
        trained("after a ReLU").data(X, Rectified.times(3.0)).data(Dy, Rectified.times(-1e-3)),
        trained("tiny gradients").data(X, Normal.times(20.0)).data(Dy, Normal.times(1e-9)),
        trained("nearly dead").data(X, Sparse.times(0.01)).data(Dy, Sparse.times(1e-6)),
        Case { only_channel: Some(2), ..trained("a dead channel").data(X, Cycle(&[0.0])) },
        trained("decayed weights").data(X, Normal.times(1e-12)),
        trained("a bias before it").data(X, Normal.times(0.02).plus(3.0)).hazard(Hazard::Offset),
        trained("stored variances").data(Variance, Cycle(VARIANCES)),
    ]
}
