//! Sizes at which a kernel changes its vector, tile, family or number of threads.

use batchnorm_core::{Activation, Arg, DType, Format};
use itertools::iproduct;

use super::random::{options, pick};
use crate::cases::Hazard;
use crate::cases::case::{Arrangement, BLOCKED_8, BLOCKED_16, Case, FIRST, LAST};
use crate::cases::data::Rng;

pub(super) fn boundaries(rng: &mut Rng) -> Vec<Case> {
    let edges = (2..=12).map(|power| 1 << power).chain([24, 48, 96, 192, 384]);
    let sizes = [1, 2, 6].into_iter().chain(edges.flat_map(|edge| [edge - 1, edge, edge + 1]));
    let mut cases = Vec::new();
    for (size, dtype) in iproduct!(sizes, DType::ALL) {
        // The other axes shrink as this one grows.
        let few = |rng: &mut Rng, choices: &[usize]| {
            let fitting = choices.partition_point(|choice| choice * size <= 10_000);
            pick(rng, &choices[..fitting.max(1)])
        };
        let blocked = pick(rng, &[BLOCKED_8, BLOCKED_16]);
        let plane = pick(rng, &[2, 5, 9, 49]);
        let shapes = [
            ("plane", FIRST, [2, few(rng, &[2, 3, 5, 17]), size]),
            ("planes", FIRST, [size, 2, few(rng, &[2, 7, 33, 130, 1025])]),
            ("channels", LAST, [few(rng, &[3, 4, 9, 17, 131]), size, 1]),
            ("rows", LAST, [size, few(rng, &[1, 2, 3, 8, 16, 24, 33, 64, 100]), 1]),
            ("short planes", FIRST, [few(rng, &[3, 9, 17]), size.div_ceil(plane), plane]),
            ("blocked rows", blocked, [2, few(rng, &[3, 8, 17, 32]), size]),
        ];
        for (name, arrangement, dims) in shapes {
            cases.push(options(Case::new(name, &dims).dtype(dtype).arranged(arrangement), rng));
        }
    }
    cases
}

pub(super) fn large(rng: &mut Rng) -> Vec<Case> {
    let slice = |of, axis, step| Arrangement::Slice { of, axis, step };
    let shapes: [(&[usize], &[Arrangement]); 12] = [
        (&[1, 1, 300_007], &[FIRST]),
        (&[65537, 3], &[LAST]),
        (&[3, 3, 131, 127], &[FIRST, LAST, BLOCKED_8]),
        (&[8, 64, 14, 14], &[FIRST, LAST, BLOCKED_16]),
        (&[5, 45, 29, 31], &[FIRST, LAST, BLOCKED_16]),
        (&[4, 515, 7, 7], &[FIRST, LAST, BLOCKED_8]),
        (&[2, 32, 64, 64], &[FIRST, LAST]),
        (&[260, 128, 5], &[FIRST]),
        (&[19, 8195], &[LAST]),
        (&[301, 1000], &[LAST]),
        (
            &[4, 24, 33, 35],
            &[slice(Format::ChannelsFirst, 3, 2), slice(Format::ChannelsLast, 1, 1)],
        ),
        (&[7, 19, 25, 27], &[Arrangement::Scattered(3)]),
    ];
    let mut cases = super::known::large();
    let mut turn = 0;
    for (dims, arrangements) in shapes {
        for &arrangement in arrangements {
            let case = Case::new("threads", dims).arranged(arrangement);
            let long = case.len() / case.channels() > 20_000;
            let case = Case { hazard: long.then_some(Hazard::LongSum), ..case };
            let other = [DType::BF16, DType::F64, DType::F16][turn % 3];
            cases.extend([options(case.clone().dtype(other), rng), case.updating()]);
            turn += 1;
        }
    }
    let mixed = Case::new("threads, mixed layouts", &[6, 40, 23, 23]).residual();
    cases.extend([
        mixed.clone().tensor(Arg::Dy, LAST).tensor(Arg::Y, BLOCKED_16),
        mixed.arranged(LAST).tensor(Arg::X, FIRST),
    ]);
    cases.extend(streaming(DType::F32, 1));
    cases
}

/// Calls that move `times` 35 MB or more. Kernels write past a cache that is smaller than that.
pub(super) fn streaming(dtype: DType, times: usize) -> [Case; 2] {
    let batch = times * 48 / dtype.size();
    [([batch, 61, 63, 65], FIRST), ([batch, 64, 61, 65], LAST)].map(|(dims, arrangement)| {
        let case = Case::new("streaming", &dims).dtype(dtype).arranged(arrangement).residual();
        Case { unaligned: true, ..case.activation(Activation::Relu).hazard(Hazard::LongSum) }
    })
}
