//! A padded batch gives what its valid values give as a batch of their own.

use batchnorm_core::{Activation, Element, Error, Format, Invalid, Layout, Moments, Op, View};
use batchnorm_core::{bf16, f16};
use batchnorm_cpu::Native;

use crate::each_isa;
use crate::step::{Inputs, Masking, run};

/// The offsets of a `[N, C, …]` layout's values: each position's channels in turn.
fn offsets(layout: &Layout) -> Vec<usize> {
    let dims = layout.dims();
    let offset = |flat: usize| {
        let (mut position, mut index) = (flat / dims[1], vec![flat % dims[1]; dims.len()]);
        for axis in (0..dims.len()).rev().filter(|&axis| axis != 1) {
            (position, index[axis]) = (position / dims[axis], position % dims[axis]);
        }
        layout.offset(&index).unwrap()
    };
    (0..layout.len()).map(offset).collect()
}

fn check<T: Element>(native: &Native, mut padded: Inputs<T>, mask: &[bool], padding: Masking) {
    let channels = padded.layout.channels();
    let (of_x, of_others) = (offsets(&padded.layout), offsets(&padded.other));
    let is_valid = |flat: &usize| mask[flat / channels];
    // Takes the valid values, and leaves NaN in the padding.
    let compact = |values: &mut Vec<T>, offsets: &[usize]| -> Vec<f64> {
        let (valid, padding): (Vec<_>, Vec<_>) = (0..offsets.len()).partition(is_valid);
        padding.iter().for_each(|&flat| values[offsets[flat]] = T::from_f64(f64::NAN));
        valid.iter().map(|&flat| values[offsets[flat]].to_f64()).collect()
    };
    let widen = |values: &[T::Param]| values.iter().map(|value| value.to_f64()).collect();
    let rows =
        Layout::channels_last(&[mask.iter().filter(|&&valid| valid).count(), channels]).unwrap();
    let dense = Inputs::<f64> {
        layout: rows,
        other: rows,
        activation: padded.activation,
        epsilon: padded.epsilon,
        x: compact(&mut padded.x, &of_x),
        residual: padded.residual.as_mut().map(|residual| compact(residual, &of_others)),
        dy: compact(&mut padded.dy, &of_others),
        scale: widen(&padded.scale),
        shift: widen(&padded.shift),
    };
    let (actual, expected) =
        (padded.train(native, padding).unwrap(), dense.train(native, Masking::None).unwrap());

    let case = format!(
        "{} {:?} {:?} {} on {native:?}",
        T::DTYPE,
        padded.layout,
        padded.other,
        padded.activation
    );
    let contract = if size_of::<T>() == 8 { 1e-12 } else { 1e-5 };
    let close = |actual: f64, expected: f64, terms: f64, rounded: f64| {
        let allowed = contract * (terms + expected.abs()) + 2.0 * (rounded - expected).abs();
        assert!((actual - expected).abs() <= allowed, "{actual} is not {expected}: {case}");
    };
    for ((actual, expected), offsets) in actual
        .tensors
        .iter()
        .zip(&expected.tensors)
        .zip([&of_others, &of_x, &of_others])
        .take(if padded.residual.is_some() { 3 } else { 2 })
    {
        let mut expected = expected.iter();
        for (flat, &offset) in offsets.iter().enumerate() {
            match (actual[offset].to_f64(), is_valid(&flat).then(|| *expected.next().unwrap())) {
                (actual, Some(expected)) => {
                    close(actual, expected, 4.0, T::from_f64(expected).to_f64())
                }
                (actual, None) => assert_eq!(actual, 0.0, "{case}"),
            }
        }
    }
    let terms = (rows.dims()[0] as f64).sqrt();
    for (actual, expected) in
        actual.channels.iter().flatten().zip(expected.channels.iter().flatten())
    {
        close(actual.to_f64(), *expected, terms, *expected);
    }
    assert_eq!(actual.batches, expected.batches, "{case}");
}

#[test]
fn padding_never_counts() {
    use Format::{Blocked, ChannelsFirst as First, ChannelsLast as Last};
    let shapes: [&[usize]; 7] = [
        &[40, 3, 5],
        &[9, 33, 20],
        &[3, 5, 4, 37],
        &[5, 80, 100],
        &[2, 1, 9001],
        &[1, 4, 70],
        &[12, 20, 700],
    ];
    let formats = [[First; 2], [Last; 2], [Blocked(8); 2], [First, Last], [Last, First]];
    let activations = [Activation::Identity, Activation::Relu, Activation::Silu];
    for (native, dims) in each_isa().flat_map(|native| shapes.map(|dims| (native.clone(), dims))) {
        let (line, positions) = (dims[dims.len() - 1], dims.iter().product::<usize>() / dims[1]);
        let lengths: Vec<_> = (0..dims[0])
            .map(|sample| ((line * 3 / 4 + sample * 7919) % (line + 1)) as u64)
            .collect();
        let prefixes: Vec<_> = (0..positions)
            .map(|at| (at % line) < lengths[at / (positions / dims[0])] as usize)
            .collect();
        let scattered: Vec<_> = (0..positions).map(|at| (at * at + at / 3) % 5 < 3).collect();
        for (index, formats) in formats.into_iter().enumerate() {
            let [layout, other] = formats.map(|format| Layout::dense(dims, 1, format).unwrap());
            let activation =
                |turn: usize| activations[(index + turn + dims[0]) % activations.len()];
            let (by_lengths, by_mask) = (Masking::Lengths(&lengths), Masking::Mask(&scattered));
            check(&native, Inputs::<f32>::new(layout, other, activation(0)), &prefixes, by_lengths);
            check(&native, Inputs::<bf16>::new(layout, other, activation(1)), &scattered, by_mask);
            if positions < 1000 {
                check(
                    &native,
                    Inputs::<f64>::new(layout, other, activation(2)),
                    &scattered,
                    by_mask,
                );
                check(
                    &native,
                    Inputs::<f16>::new(layout, other, activation(0)),
                    &prefixes,
                    by_lengths,
                );
            }
        }
    }
}

/// These calls have kernels of their own, and for half types others again if a mean is far.
#[test]
fn padding_never_counts_without_a_residual() {
    fn check_each<T: Element>(native: &Native) {
        let (dims, mask) = ([3, 40, 70], Vec::from_iter((0..210).map(|at| at % 7 < 5)));
        for layout in [Layout::channels_first(&dims), Layout::channels_last(&dims)] {
            let layout = layout.unwrap();
            for (activation, mean) in [Activation::Identity, Activation::Relu]
                .into_iter()
                .flat_map(|it| [(it, 0.0), (it, 100.0)])
            {
                let mut inputs =
                    Inputs { residual: None, ..Inputs::<T>::new(layout, layout, activation) };
                inputs.x.iter_mut().for_each(|x| *x = T::from_f64(x.to_f64() + mean));
                check(native, inputs, &mask, Masking::Mask(&mask));
            }
        }
    }
    for native in each_isa() {
        check_each::<f32>(&native);
        check_each::<f16>(&native);
        check_each::<bf16>(&native);
    }
}

#[test]
fn a_mask_follows_the_shape_and_not_the_memory() {
    let time_major = Layout::strided(&[6, 7, 50], &[7, 1, 42], 1).unwrap();
    let mask: Vec<_> = (0..300).map(|at| at % 50 < 10 + at / 50 * 7).collect();
    let inputs = Inputs::<f32>::new(time_major, time_major, Activation::Identity);
    check(&Native::new(), inputs, &mask, Masking::Mask(&mask));
}

#[test]
fn a_batch_of_padding_alone_is_an_empty_batch() {
    let layout = Layout::channels_first(&[2, 3, 40]).unwrap();
    let inputs = Inputs::<f32>::new(layout, layout, Activation::Identity);
    let outputs = inputs.train(&Native::new(), Masking::Lengths(&[0, 0])).unwrap();
    assert!(outputs.tensors[..2].iter().flatten().all(|&value| value == 0.0));
    assert_eq!(
        (outputs.channels, outputs.batches),
        ([0., 0., 1., 1.].map(|value| vec![value; 3]), 0)
    );
}

#[test]
fn moments_of_a_padded_sequence() {
    let layout = Layout::channels_first(&[1, 1, 10]).unwrap();
    let (x, mut moments) = ([1., 2., 3., 4., 5., f32::NAN, 0., 0., 0., 0.], [Moments::default()]);
    run(
        &Native::new(),
        Op::moments(View::new(&x, &layout).unwrap(), &mut moments).lengths(&[5u64]),
    )
    .unwrap();
    let [Moments { count, mean, variance, .. }] = moments;
    assert!(
        count == 5.0 && (mean - 3.0).abs() < 1e-6 && (variance - 2.0).abs() < 1e-6,
        "{moments:?}"
    );
}

#[test]
fn any_number_of_empty_sequences_is_an_empty_batch() {
    let layout = Layout::channels_first(&[1, 1, isize::MAX as usize / 8, 0]).unwrap();
    let (x, mut moments) = ([0f32; 0], [Moments { count: 1.0, ..Moments::default() }]);
    let op = Op::moments(View::new(&x, &layout).unwrap(), &mut moments).lengths(&[0u64]);
    run(&Native::new(), op).unwrap();
    assert_eq!(moments, [Moments::default()]);
}

#[test]
fn bad_padding_is_named() {
    let error = |dims: &[usize], padding| {
        let layout = Layout::channels_first(dims).unwrap();
        match Inputs::<f32>::new(layout, layout, Activation::Identity)
            .train(&Native::new(), padding)
        {
            Err(Error::Invalid(invalid)) => invalid,
            _ => panic!("{dims:?} was not invalid"),
        }
    };
    let too_long = Invalid::SequenceLength { index: 1, limit: 4, actual: 5 };
    assert_eq!(error(&[2, 3, 4], Masking::Lengths(&[4, 5])), too_long);
    assert!(matches!(
        error(&[2, 3, 4], Masking::Lengths(&[4])),
        Invalid::Length { expected: 2, actual: 1, .. }
    ));
    assert!(matches!(
        error(&[2, 3, 4], Masking::Mask(&[true; 24])),
        Invalid::Length { expected: 8, .. }
    ));
    assert!(matches!(error(&[2, 3], Masking::Lengths(&[1, 1])), Invalid::NoSequenceAxis { .. }));
    assert!(matches!(error(&[2, 3, 4], Masking::Lengths(&[0, 1])), Invalid::OneValue { .. }));
}
