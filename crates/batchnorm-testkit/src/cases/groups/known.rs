//! Inputs that have broken other batch norms, and results that are known without the reference.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use batchnorm_core::Arg::*;
use batchnorm_core::{Access, Activation, DType, Estimator, Momentum, Preset};
use itertools::iproduct;

use crate::cases::Hazard;
use crate::cases::case::{BLOCKED_8, Case, FIRST, Handover, LAST, Mode};
use crate::cases::data::Data;
use crate::cases::data::Pattern::{self, Cycle, Normal, Spike, Uniform};

/// Above this many elements, an input belongs to the huge group.
const QUICK: usize = 2_000_000;

/// No scale or shift, and running statistics that start at 0 and 1.
fn plain(name: &str, dims: &[usize], x: impl Into<Data>) -> Case {
    let case = Case::new(name, dims).without(&[Scale, Shift]).updating().data(X, x);
    case.data(RunningMean, Cycle(&[0.0])).data(RunningVariance, Cycle(&[1.0]))
}

fn given(case: Case, mean: &'static [f64], variance: &'static [f64]) -> Case {
    let case = case.mode(Mode::Given).data(Mean, Cycle(mean)).data(Variance, Cycle(variance));
    Case { update: None, ..case }
}

/// The finite f32 training inputs that the accuracy table lists.
pub(crate) fn notorious() -> Vec<Case> {
    let first = |noise, value| Spike { noise, value, along: 0.0 };
    let image = [32, 16, 56, 56];
    let kept = |case: Case| case.answer(UpdatedMean, &[0.0]).answer(UpdatedVariance, &[1.0]);
    vec![
        plain("10000 and 10001", &[2, 1], Cycle(&[10000.0, 10001.0]))
            .answer(Y, &[-0.99998, 0.99998])
            .answer(Saved, &[10000.5, 0.0, 0.25, 1.99996])
            .hazard(Hazard::Offset),
        plain("mean 1e4, deviation 0.1", &image, Normal.times(0.1).plus(1e4))
            .hazard(Hazard::Offset),
        plain("constant 10000.3", &image, Cycle(&[10000.3]))
            .answer(Y, &[0.0])
            .hazard(Hazard::Offset),
        plain("uniform in [1, 2)", &[64, 2, 768, 768], Uniform.times(1.0).plus(1.0))
            .hazard(Hazard::LongSum),
        plain("normal, first value 1e6", &[131072, 1], first(1.0, 1e6)).hazard(Hazard::Outlier),
        plain("zeros, first value 77.7", &[2048, 1], first(0.0, 77.7)).hazard(Hazard::Outlier),
        kept(plain("±1e30", &[2, 1], Cycle(&[1e30, -1e30])))
            .answer(Y, &[1.0, -1.0])
            .hazard(Hazard::Range),
        kept(plain("±3e38", &[3, 1], Cycle(&[3e38, -3e38, -3e38])))
            .answer(Y, &[SQRT_2, -FRAC_1_SQRT_2, -FRAC_1_SQRT_2])
            .hazard(Hazard::Range),
        plain("±1e-3, epsilon 1e-12", &[2, 1], Cycle(&[-1e-3, 1e-3]))
            .epsilon(1e-12)
            .answer(Y, &[-1.0, 1.0]),
    ]
}

pub(super) fn answers() -> Vec<Case> {
    const ONE_TO_FOUR: Pattern = Cycle(&[1.0, 2.0, 3.0, 4.0]);
    let convention = |name, preset: Preset, mean, variance| {
        let case = plain(name, &[4, 1], ONE_TO_FOUR).update(preset.momentum, preset.estimator);
        case.answer(UpdatedMean, mean).answer(UpdatedVariance, variance)
    };
    let frozen = given(plain("frozen backward", &[2, 1], Cycle(&[1.0, 2.0])), &[0.0], &[4.0])
        .epsilon(0.0)
        .with(Scale)
        .data(Scale, Cycle(&[3.0]))
        .data(Dy, Cycle(&[1.0]))
        .answer(Dx, &[1.5])
        .answer(DShift, &[2.0]);
    let mut cases = vec![
        given(plain("folded multiply-add", &[2, 1], Cycle(&[1e15])), &[1e15], &[0.0])
            .answer(Y, &[0.0])
            .hazard(Hazard::Offset),
        plain("half overflow", &[65536, 1], Cycle(&[2.0, -2.0]))
            .dtype(DType::F16)
            .data(Dy, Cycle(&[1.0]))
            .answer(Saved, &[0.0, 0.0, 4.0, 0.5])
            .answer(DShift, &[65536.0])
            .answer(Dx, &[0.0]),
        plain("zero epsilon", &[2, 1], Cycle(&[5.0])).epsilon(0.0).answer(Y, &[0.0]),
        convention("PyTorch", Preset::PYTORCH, &[0.25], &[1.066667]),
        convention("Paddle", Preset::PADDLE, &[0.25], &[1.025]),
        convention("Keras", Preset::KERAS, &[0.025], &[1.0025]),
        plain("poisoned statistics", &[2, 2], Cycle(&[f64::INFINITY, 0.0, 1.0, 3.0]))
            .answer(Y, &[f64::NAN, f64::NAN, -0.999995, 0.999995])
            .answer(UpdatedMean, &[0.0, 0.2])
            .answer(UpdatedVariance, &[1.0, 1.1])
            .hazard(Hazard::NotFinite),
        frozen.clone().answer(DScale, &[1.5]),
        (frozen.access(DScale, Some(Access::Accumulate)))
            .data(DScale, Cycle(&[3.0]))
            .answer(DScale, &[4.5]),
        plain("squares underflow around 0", &[2, 1], Cycle(&[1e-30, -1e-30]))
            .mode(Mode::Steps(&[]))
            .epsilon(0.0)
            .answer(Y, &[1.0, -1.0])
            .hazard(Hazard::Range),
        plain("uneven shards", &[4, 1], ONE_TO_FOUR)
            .mode(Mode::Steps(&[0.25, 1.0]))
            .update(Momentum::OfNew(1.0), Estimator::Biased)
            .answer(UpdatedMean, &[2.5])
            .answer(UpdatedVariance, &[1.25]),
    ];
    cases.extend(notorious().into_iter().filter(|case| case.dims.len() == 2));

    let degenerate: [&[usize]; 6] =
        [&[1, 8, 1, 1], &[1, 1], &[0, 5, 9], &[3, 5, 0], &[0, 20], &[3, 0, 2]];
    for (dims, dtype, arrangement, mode) in
        iproduct!(degenerate, DType::ALL, [FIRST, LAST, BLOCKED_8], Mode::EACH)
    {
        let case =
            Case::new("one value or none", dims).dtype(dtype).arranged(arrangement).mode(mode);
        let case = case.update(Momentum::OfNew(0.1), Estimator::Biased).with(Batches);
        let fused = case.clone().residual().activation(Activation::Relu).with(UpdatedMean);
        cases.extend([
            fused.access(DScale, Some(Access::Accumulate)),
            case.clone().epsilon(0.0),
            case,
        ]);
    }
    cases
}

/// The inputs that are too large for [`answers`].
pub(super) fn large() -> Vec<Case> {
    let images = notorious().into_iter().filter(|case| case.dims.len() > 2 && case.len() <= QUICK);
    // Small tensors cover backward on such data.
    let forward = Mode::Batch(Handover::Nothing);
    let mut cases: Vec<_> = iproduct!(images, [FIRST, LAST])
        .map(|(case, it)| case.arranged(it).mode(forward))
        .collect();
    cases.extend([
        Case::new("batch limit", &[70000, 1, 2]).mode(Mode::Given),
        Case::new("batch limit", &[880802, 1, 2]).updating().hazard(Hazard::LongSum),
        plain("long sum", &[2, 2, 512, 512], Uniform.times(1.0).plus(1.0))
            .arranged(LAST)
            .hazard(Hazard::LongSum),
    ]);
    cases
}

pub(super) fn huge() -> Vec<Case> {
    let long = notorious().into_iter().filter(|case| case.len() > QUICK);
    iproduct!(long, [FIRST, LAST]).map(|(case, arrangement)| case.arranged(arrangement)).collect()
}
