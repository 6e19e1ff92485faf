//! Each option in turn, on a small tensor of each kernel family.

use batchnorm_core::Arg::*;
use batchnorm_core::{Access, Activation, DType, Derivative, Estimator, Momentum};
use itertools::{Itertools, iproduct, repeat_n};

use super::ACTIVATIONS;
use crate::cases::Hazard;
use crate::cases::case::{
    Arrangement, BLOCKED_8, BLOCKED_16, Case, DENSE, FIRST, GRADIENTS, Handover, LAST, Mode,
};
use crate::cases::data::Pattern::{Cycle, Normal};

/// Long planes, short planes, channels last (with a count that vendors fuse) and blocked.
fn families(name: &str) -> [Case; 4] {
    [
        Case::new(name, &[2, 2, 1031]),
        Case::new(name, &[5, 7, 3, 3]),
        Case::new(name, &[3, 20, 2, 5]).arranged(LAST),
        Case::new(name, &[3, 21, 7]).arranged(BLOCKED_16),
    ]
}

pub(super) fn epilogues() -> Vec<Case> {
    let mut cases = Vec::new();
    let slopes = [0.0, 2.5].map(|slope| Activation::LeakyRelu { slope });
    for (case, dtype, mode) in iproduct!(families("epilogue"), DType::ALL, Mode::EACH) {
        let case = case.dtype(dtype).mode(mode);
        for activation in ACTIVATIONS {
            let case = case.clone().activation(activation);
            // A backend may have other kernels for half types whose means are all near zero.
            if dtype.size() == 2 && case.len() > 500 {
                let mut far = case.clone().data(X, Normal.times(1.0).plus(40.0));
                far = Case { only_channel: Some(1), ..far }.hazard(Hazard::Offset);
                cases.extend([far.clone().residual(), far]);
            }
            cases.extend([case.clone().residual(), case]);
        }
        if dtype == DType::F32 {
            cases.extend(slopes.map(|activation| case.clone().activation(activation)));
            for (absent, activation) in iproduct!(
                [&[Scale][..], &[Shift], &[Scale, Shift]],
                [Activation::Identity, Activation::Silu]
            ) {
                cases.push(case.clone().without(absent).activation(activation));
            }
            cases.push(
                case.activation(Activation::Silu).residual().data(Residual, Normal.times(100.0)),
            );
        }
    }

    // The lengths are odd, so each value comes to every lane.
    const ON: &[f64] = &[0.0, 6.0, -0.0, 3.0, -1.0, 7.0, 0.0];
    const NEAR: &[f64] = &[1e-9, 5.9999, 1e-42, -1e-9, 6.0001];
    let modes = [Mode::TRAINING, Mode::Batch(Handover::Statistics), Mode::Given];
    for (case, dtype, mode, &activation) in
        iproduct!(families("kink"), DType::ALL, modes, &ACTIVATIONS[1..4])
    {
        // With no scale, the activation's input is exactly the shift plus the residual.
        let case = case.dtype(dtype).mode(mode).activation(activation).with(DResidual);
        let flat = case.clone().data(Scale, Cycle(&[0.0]));
        cases.extend([
            flat.clone().data(Shift, Cycle(&[0.0])).with(Residual).data(Residual, Cycle(ON)),
            flat.without(&[DResidual]).data(Shift, Cycle(ON)),
            case.data(Scale, Cycle(&[1e-10, 1e-6, 1e-43, 1e-10, 1e-6]))
                .data(Shift, Cycle(NEAR))
                .hazard(Hazard::RoundedKink),
        ]);
    }

    const SPREAD: &[f64] = &[3.0, -3.0, 0.0, 2.999, -2.999, 5.5, -6.5, 19.0, -21.0, 90.0, -1e4];
    let from_input = |it: &Activation| it.derivative() == Derivative::FromInput;
    for (case, dtype, activation) in
        iproduct!(families("curve"), DType::ALL, Activation::ALL.into_iter().filter(from_input))
    {
        let case = case.dtype(dtype).activation(activation);
        let flat = case.clone().data(Scale, Cycle(&[0.0])).data(Shift, Cycle(&[0.0]));
        cases.extend([
            flat.residual().data(Residual, Cycle(SPREAD)),
            case.clone().mode(Mode::Given).residual(),
            case.data(Scale, Normal.times(4.0)),
        ]);
    }
    cases
}

pub(super) fn gradients() -> Vec<Case> {
    let mut cases = Vec::new();
    let choices = [None, Some(Access::Write), Some(Access::Accumulate)];
    let every_choice = repeat_n(choices, GRADIENTS.len()).multi_cartesian_product();
    for (turn, accesses) in every_choice.enumerate() {
        for (index, (case, mode)) in iproduct!(families("gradients"), Mode::EACH).enumerate() {
            // Long planes take most of the time, so each choice meets them in one mode.
            if case.len() > 1000 && mode != Mode::EACH[(turn + turn / 3 + turn / 9 + turn / 27) % 3]
            {
                continue;
            }
            let case = GRADIENTS
                .iter()
                .zip(&accesses)
                .fold(case, |case, (&arg, &it)| case.access(arg, it));
            let case = if case.has(DResidual) { case.with(Residual) } else { case };
            let case = case.mode(mode).dtype(DType::ALL[(turn + index) % 4]);
            cases.push(case.activation(ACTIVATIONS[(turn + index) % 5]));
        }
    }

    let others = DENSE.into_iter().chain([Arrangement::Scattered(1)]).map(Handover::From);
    let handovers = others.chain([Handover::Statistics, Handover::Foreign, Handover::Nothing]);
    for (case, handover, &activation, dtype) in
        iproduct!(families("handover"), handovers, &ACTIVATIONS[..3], [DType::F32, DType::F16])
    {
        cases.push(case.mode(Mode::Batch(handover)).activation(activation).dtype(dtype));
    }
    for (case, mode, activation) in iproduct!(families("dx over dy"), Mode::EACH, ACTIVATIONS) {
        cases.push(case.mode(mode).activation(activation).residual().in_place());
    }
    cases
}

pub(super) fn updates() -> Vec<Case> {
    let mut cases = Vec::new();
    let momenta = [0.1, 0.0, 1.0]
        .map(Momentum::OfNew)
        .into_iter()
        .chain([Momentum::OfOld(0.99), Momentum::Cumulative]);
    let estimators = [Estimator::Biased, Estimator::Unbiased];
    for (turn, (momentum, estimator)) in iproduct!(momenta, estimators).enumerate() {
        for (index, (case, mode)) in iproduct!(families("update"), Mode::EACH).enumerate() {
            let case =
                case.mode(mode).update(momentum, estimator).dtype(DType::ALL[(turn + index) % 4]);
            // In place, inference must measure `x` before it is overwritten.
            cases.extend([case.clone().with(UpdatedMean).with(Batches).in_place(), case]);
        }
    }
    cases
}

pub(super) fn steps() -> Vec<Case> {
    let cuts: [&[f64]; 4] = [&[], &[0.5], &[0.0, 0.2, 0.2], &[0.7, 1.0]];
    let mut cases = Vec::new();
    for (case, cuts, dtype) in iproduct!(families("shards"), cuts, DType::ALL) {
        let case = case.mode(Mode::Steps(cuts)).dtype(dtype).updating().with(Batches);
        cases.extend([case.clone().residual().activation(Activation::Relu), case]);
    }
    for arrangement in [FIRST, BLOCKED_8] {
        let case = Case::new("one value a shard", &[3, 11]).arranged(arrangement).updating();
        cases.push(case.mode(Mode::Steps(&[0.33, 0.67])));
    }
    cases
}

pub(super) fn differentiable(activations: &[Activation]) -> Vec<Case> {
    let options = iproduct!([DType::F64, DType::F32], [Mode::TRAINING, Mode::Given], activations);
    let case = |(dtype, mode, &activation)| {
        let case = Case::new("finite differences", &[3, 2, 2]).dtype(dtype).mode(mode);
        let case = Case { by_differences: true, ..case };
        if activation == Activation::Identity {
            case
        } else {
            case.activation(activation).residual()
        }
    };
    options.map(case).collect()
}
