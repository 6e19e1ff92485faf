use batchnorm::backend::Arg;
use batchnorm::{Activation, BatchNorm, Config, Element, Layout, WeightOrder, Weights, f16};
use batchnorm_testkit::ordinary;

use crate::trained_layer;

const INPUTS: usize = 4;
const OUTPUTS: usize = 6;
const TAPS: usize = 3;

fn random(len: usize, seed: u64) -> Vec<f64> {
    ordinary(Arg::X, &Layout::channels_first(&[len, 1]).unwrap(), seed)
}

fn assert_near(actual: &[f64], expected: &[f64]) {
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(is_near && actual.len() == expected.len(), "{actual:?} is not {expected:?}");
}

/// One output position of a grouped convolution, from each input channel's `TAPS` values.
fn convolve(x: &[f64], weights: &Weights<f64>, groups: usize) -> Vec<f64> {
    let (inputs, outputs) = (INPUTS / groups, OUTPUTS / groups);
    let shape = Layout::contiguous(weights.dims, 0).unwrap();
    let output = |output: usize| {
        let term = |(within, tap)| {
            let input = output / outputs * inputs + within;
            let index = match weights.order {
                WeightOrder::OutputsFirst => [output, within, tap],
                WeightOrder::OutputsLast => [tap, within, output],
                _ => [input, output % outputs, tap],
            };
            x[input * TAPS + tap] * weights.values[shape.offset(&index).unwrap()]
        };
        let bias = weights.bias.map_or(0.0, |bias| bias[output]);
        bias + itertools::iproduct!(0..inputs, 0..TAPS).map(term).sum::<f64>()
    };
    (0..OUTPUTS).map(output).collect()
}

#[test]
fn a_folded_convolution_equals_convolution_then_inference() {
    let (x, bias) = (random(INPUTS * TAPS, 1), random(OUTPUTS, 2));
    let layout = Layout::channels_first(&[1, OUTPUTS]).unwrap();
    let full = trained_layer::<f64>(OUTPUTS);
    let mut bare = full.clone();
    (bare.scale, bare.shift) = (None, None);
    for (layer, groups, bias) in
        itertools::iproduct!([&full, &bare], [1, 2], [None, Some(&bias[..])])
    {
        for (order, dims) in [
            (WeightOrder::OutputsFirst, &[OUTPUTS, INPUTS / groups, TAPS]),
            (WeightOrder::OutputsLast, &[TAPS, INPUTS / groups, OUTPUTS]),
            (WeightOrder::Transposed { groups }, &[INPUTS, OUTPUTS / groups, TAPS]),
        ] {
            let values = &mut random(dims.iter().product(), 3);
            let weights = Weights { values, dims, order, bias };
            let expected = layer.infer(&convolve(&x, &weights, groups), &layout).unwrap();
            let folded = layer.fold_into(weights).unwrap();
            let weights = Weights { values, dims, order, bias: Some(&folded.bias) };
            assert_near(&convolve(&x, &weights, groups), &expected);
        }
    }
}

#[test]
fn the_affine_form_equals_inference() {
    let (mut layer, x) = (trained_layer::<f64>(OUTPUTS), random(OUTPUTS, 1));
    (layer.activation, layer.epsilon) = (Activation::LeakyRelu { slope: 1.0 }, 0.0);
    layer.running.as_mut().unwrap().variance[0] = 0.0;
    let affine = layer.affine().unwrap();
    assert_eq!(affine.activation, layer.activation);
    let y: Vec<_> = (0..OUTPUTS).map(|c| affine.scale[c] * x[c] + affine.shift[c]).collect();
    assert_near(&y, &layer.infer(&x, &Layout::channels_first(&[1, OUTPUTS]).unwrap()).unwrap());
}

#[test]
fn a_fold_that_cannot_be_right_is_named_and_changes_no_weight() {
    let changed = |change: fn(&mut BatchNorm)| {
        let mut layer = BatchNorm::new(2).unwrap();
        change(&mut layer);
        layer
    };
    let (plain, first) = (BatchNorm::new(2).unwrap(), WeightOrder::OutputsFirst);
    let untracked =
        BatchNorm::with_config(2, Config { has_running: false, ..Config::default() }).unwrap();
    let negative = changed(|it| it.running.as_mut().unwrap().variance[1] = -1.0);
    let one = [<f16 as Element>::from_f64(1.0); 4];
    for (layer, dims, order, bias, cause) in [
        (&plain, &[4, 1][..], first, None, "expected 2 channels, got 4"),
        (&plain, &[2, 3], first, None, "the weights must hold 6 values, got 4"),
        (&plain, &[4], first, None, "dimensions, got 1"),
        (&plain, &[2, 2], first, Some(&one[..3]), "the bias must hold 2 values, got 3"),
        (&plain, &[4, 1], WeightOrder::Transposed { groups: 3 }, None, "groups must be a divisor"),
        (&plain, &[4, 1], WeightOrder::Transposed { groups: 0 }, None, "groups must be a divisor"),
        (&untracked, &[2, 2], first, None, "keeps no running statistics"),
        (&negative, &[2, 2], first, None, "of channel 1 must be finite"),
        (&changed(|it| it.epsilon = -1.0), &[2, 2], first, None, "epsilon"),
        (&changed(|it| it.shift = Some(vec![0.])), &[2, 2], first, None, "shift must hold 2"),
        (
            &changed(|it| it.scale = Some(vec![2., 1e5])),
            &[2, 2],
            first,
            None,
            "weight of channel 1",
        ),
    ] {
        let mut values = one;
        let error =
            layer.fold_into(Weights { values: &mut values, dims, order, bias }).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(values, one);
    }
}
