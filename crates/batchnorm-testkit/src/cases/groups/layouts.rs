//! Every way that tensors can lie in memory.

use batchnorm_core::{Activation, Arg, DType, Format};
use itertools::iproduct;

use super::random::pick;
use crate::cases::case::Arrangement::{Broadcast, Dense, RowMajor, Scattered, Slice};
use crate::cases::case::{BLOCKED_8, BLOCKED_16, Case, DENSE, FIRST, LAST, Mode};
use crate::cases::data::Rng;

const FORMATS: [Format; 4] =
    [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(8), Format::Blocked(16)];

pub(super) fn cases(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    let shapes: [&[usize]; 5] =
        [&[7, 19], &[3, 5, 11], &[2, 9, 3, 5], &[2, 3, 4, 2, 5], &[2, 1, 3, 1, 2, 2, 1, 3]];
    for (dims, dtype, mode) in iproduct!(shapes, DType::ALL, [Mode::TRAINING, Mode::Given]) {
        let case = Case::new("channel axis", dims).dtype(dtype).mode(mode);
        for (channel_axis, arrangement) in iproduct!(0..dims.len(), [RowMajor, BLOCKED_8]) {
            cases.push(Case { channel_axis, ..case.clone().arranged(arrangement) });
        }
        for arrangement in DENSE {
            let case = Case { name: "format".into(), ..case.clone().arranged(arrangement) };
            cases.extend([Case { unaligned: true, ..case.clone() }, case.clone().in_place(), case]);
        }
    }

    let activations = [Activation::Identity, Activation::Relu];
    for (channels, block, activation) in iproduct!([8, 16, 45, 64], [8, 16], activations) {
        let of = Format::Blocked(block);
        let blocked = if block == 8 { BLOCKED_8 } else { BLOCKED_16 };
        for (x, dy) in iproduct!([blocked, Slice { of, axis: 0, step: 1 }], [FIRST, blocked]) {
            let case =
                Case::new("view of blocked memory", &[2, channels, 2, 4, 4]).arranged(blocked);
            cases.push(case.tensor(Arg::X, x).tensor(Arg::Dy, dy).activation(activation));
        }
    }
    for (x, dy) in iproduct!([FIRST, LAST], [FIRST, LAST, Broadcast(&[0, 1, 2, 3])]) {
        cases.push(Case::new("gradient's layout", &[2, 3, 2, 2]).arranged(x).tensor(Arg::Dy, dy));
    }

    // Each case has one type, because the address arithmetic that is tested here is common to them.
    let mut fused = |name, dims: &[usize], mode| {
        let case = Case::new(name, dims).residual().activation(Activation::Relu).mode(mode);
        case.dtype(pick(rng, &DType::ALL))
    };
    let shapes: [&[usize]; 2] = [&[3, 19, 2, 5], &[2, 3, 2, 150]];
    for (dims, of, axis, step, mode) in iproduct!(shapes, FORMATS, 0..4, [1, 2], Mode::EACH) {
        let slice = Slice { of, axis, step };
        let dense = fused("slice", dims, mode).arranged(Dense(of));
        let sliced =
            |args: [Arg; 3]| args.iter().fold(dense.clone(), |case, &arg| case.tensor(arg, slice));
        cases.push(match mode {
            Mode::Steps(_) => dense.clone().arranged(slice).in_place(),
            _ => sliced([Arg::Y, Arg::Dx, Arg::DResidual]),
        });
        if mode == Mode::TRAINING {
            cases.extend([sliced([Arg::X, Arg::Dy, Arg::Residual]), dense.arranged(slice)]);
        } else if mode == Mode::Given {
            cases.push(dense.arranged(slice).in_place());
        }
    }
    for (usual, arg, mode) in iproduct!(DENSE, Arg::TENSORS, [Mode::TRAINING, Mode::Given]) {
        for odd in DENSE.into_iter().chain([Scattered(arg as u64)]).filter(|&odd| odd != usual) {
            cases.push(
                fused("one tensor differs", shapes[0], mode).arranged(usual).tensor(arg, odd),
            );
        }
    }
    let axes: [&[usize]; 5] = [&[0], &[1], &[3], &[0, 2], &[2, 3]];
    let inputs = [Arg::X, Arg::Dy, Arg::Residual];
    for (dims, usual, arg, axes, mode) in iproduct!(
        [&[9, 19, 3, 7], &[9, 2, 2, 150]],
        [FIRST, LAST],
        inputs,
        axes,
        [Mode::TRAINING, Mode::Given]
    ) {
        cases.push(fused("broadcast", dims, mode).arranged(usual).tensor(arg, Broadcast(axes)));
    }
    cases
}
