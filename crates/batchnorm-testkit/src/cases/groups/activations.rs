//! Every activation that backward recomputes, with every other option.

use batchnorm_core::{Activation, Arg, DType, Derivative};
use itertools::iproduct;

use super::{options, random};
use crate::cases::Hazard;
use crate::cases::case::{Case, FIRST, LAST, Mode};
use crate::cases::data::Pattern::Spike;
use crate::cases::data::Rng;

/// The seeded cases of each activation.
const RANDOM: usize = 40;

pub(super) fn cases(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for activation in
        Activation::ALL.into_iter().filter(|it| it.derivative() == Derivative::FromInput)
    {
        cases.extend((0..RANDOM).map(|_| random::case(rng).activation(activation)));
        cases.extend(options::differentiable(&[activation]));
        for (arg, arrangement, mode) in
            iproduct!([Arg::X, Arg::Residual], [FIRST, LAST], Mode::EACH)
        {
            let case =
                Case::new(format!("NaN in {arg}"), &[3, 5, 19]).arranged(arrangement).mode(mode);
            let case = case.residual().data(arg, Spike { noise: 1.0, value: f64::NAN, along: 0.4 });
            let case = Case { only_channel: Some(3), ..case }.hazard(Hazard::NotFiniteActivation);
            cases.extend(
                [DType::F32, DType::BF16].map(|it| case.clone().dtype(it).activation(activation)),
            );
        }
    }
    cases
}
