//! Seeded choices of options, shapes and strides.

use batchnorm_core::{Access, Arg, DType, Estimator, Format, Momentum};
use rand::RngExt;

use super::ACTIVATIONS;
use crate::cases::case::{Arrangement, Case, DENSE, GRADIENTS, Handover, Mode};
use crate::cases::data::Rng;

pub(super) fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())].clone()
}

/// Chooses all of a case but its shape, layouts and type. The usual choices are the likeliest, since
/// they have the fast paths.
pub(super) fn options(mut case: Case, rng: &mut Rng) -> Case {
    let plain = Mode::Batch(Handover::Statistics);
    case.mode = pick(
        rng,
        &[
            Mode::TRAINING,
            Mode::TRAINING,
            Mode::TRAINING,
            plain,
            Mode::Given,
            Mode::Given,
            Mode::Steps(&[0.3]),
        ],
    );
    if case.channel_axis == 0 && matches!(case.mode, Mode::Steps(_)) {
        case.mode = Mode::Steps(&[]);
    }
    if rng.random() {
        case.activation = pick(rng, &ACTIVATIONS[1..]);
    }
    if rng.random_ratio(1, 3) {
        case = case.residual();
    }
    if rng.random_ratio(1, 4) {
        for arg in GRADIENTS {
            case =
                case.access(arg, pick(rng, &[None, Some(Access::Write), Some(Access::Accumulate)]));
        }
        case = case.without(pick(rng, &[&[][..], &[Arg::Scale], &[Arg::Shift]]));
    }
    if rng.random() {
        let several = case.len() > case.channels();
        let estimator = if several { Estimator::Unbiased } else { Estimator::Biased };
        case = case.update(pick(rng, &[Momentum::OfNew(0.1), Momentum::Cumulative]), estimator);
    }
    Case { unaligned: rng.random_ratio(1, 3), in_place: rng.random_ratio(1, 4), ..case }
}

pub(super) fn case(rng: &mut Rng) -> Case {
    let rank = rng.random_range(2..=5);
    let mut dims: Vec<usize> = (0..rank).map(|_| rng.random_range(1..=4)).collect();
    let channel_axis = rng.random_range(0..rank);
    dims[channel_axis] = rng.random_range(1..=20);
    let room = 3000 / dims.iter().product::<usize>();
    dims[rng.random_range(0..rank)] *= rng.random_range(1..=room.max(1));

    let case = Case { channel_axis, ..Case::new("anything", &dims) };
    let mut case =
        options(case, rng).dtype(pick(rng, &DType::ALL)).arranged(arrangement(rng, rank));
    case.epsilon = pick(rng, &[1e-5, 1e-3, 0.5]);
    if rng.random() {
        for arg in Arg::TENSORS {
            let read_only = arg == Arg::Residual || (arg == Arg::Dy && !case.in_place);
            case.arrangements[arg] = match rng.random_range(0..4) {
                0 if read_only => {
                    Arrangement::Broadcast(pick(rng, &[&[0][..], &[1], &[0, 2, 4], &[1, 3]]))
                }
                1 => arrangement(rng, rank),
                _ => case.arrangements[arg],
            };
        }
    }
    case
}

fn arrangement(rng: &mut Rng, rank: usize) -> Arrangement {
    let of = pick(
        rng,
        &[Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(8), Format::Blocked(16)],
    );
    let slice =
        Arrangement::Slice { of, axis: rng.random_range(0..rank), step: rng.random_range(1..=3) };
    let choices =
        [pick(rng, &DENSE), Arrangement::RowMajor, slice, Arrangement::Scattered(rng.random())];
    pick(rng, &choices)
}
