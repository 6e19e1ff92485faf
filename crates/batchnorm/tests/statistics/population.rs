use batchnorm::backend::Arg;
use batchnorm::{BatchNorm, Config, DType, Element, Estimator, Format, Layout, Op, Population};
use batchnorm::{Running, SyncGroup, View, ViewMut};
use batchnorm_core::with_element;
use batchnorm_testkit::{Audit, Tolerance, ordinary};
use itertools::iproduct;

use crate::threads::on_ranks;

const CHANNELS: usize = 5;

fn observe(population: &mut Population, x: &[f32]) {
    let layout = Layout::channels_first(&[x.len(), 1]).unwrap();
    BatchNorm::new(1).unwrap().observe(population, x, &layout).unwrap();
}

fn check_recalibration<T: Element>(format: Format, estimator: Estimator) {
    let layout = |samples| Layout::dense(&[samples, CHANNELS, 70], 1, format).unwrap();
    let mut layer =
        BatchNorm::with_config(CHANNELS, Config { estimator, ..Config::default() }).unwrap();
    let (mut population, mut all) = (Population::new(CHANNELS).unwrap(), Vec::new());
    // Each seed has other means, so the spread between batches matters. One batch in 4 is empty.
    for (seed, layout) in (0..200).map(|seed| (seed, layout(seed as usize % 4))) {
        let far = |value: T| T::from_f64(value.to_f64() + 100.0);
        let x: Vec<T> = ordinary(Arg::X, &layout, seed).into_iter().map(far).collect();
        let y = layer.observe(&mut population, &x, &layout).unwrap();
        let trained = layer.clone().train(&x, &layout).unwrap();
        let is_near = |(a, b): (&T, &T)| (a.to_f64() - b.to_f64()).abs() < 0.04;
        assert!(y.iter().zip(&*trained.y).all(is_near));
        all.extend(x);
    }
    // Recalibration is also the cure for statistics that were lost.
    layer.running.as_mut().unwrap().mean.fill(Element::from_f64(f64::NAN));
    layer.recalibrate(&population).unwrap();
    let running = layer.running.unwrap();
    assert_eq!(running.batches, 150);

    // The reference is one update with all the values, at full weight.
    let (layout, mut y, zeros) = (layout(300), all.clone(), [T::Param::default(); CHANNELS]);
    let (mut mean, mut variance) = (zeros, zeros);
    let op = Op::forward(View::new(&all, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
    let problem = op.update(Running::new(&mut mean, &mut variance)).problem().unwrap();
    Audit::new(&problem)
        .update(1.0, estimator)
        .input(Arg::X, &all)
        .input(Arg::RunningMean, &zeros)
        .input(Arg::RunningVariance, &zeros)
        .output(Arg::UpdatedMean, &running.mean)
        .output(Arg::UpdatedVariance, &running.variance)
        .check(0..CHANNELS, Tolerance::CONTRACT)
        .unwrap_or_else(|worst| panic!("{problem} {estimator:?}: {worst}"));
}

#[test]
fn recalibration_gives_the_statistics_of_all_the_values() {
    let formats = [Format::ChannelsFirst, Format::ChannelsLast];
    let estimators = [Estimator::Biased, Estimator::Unbiased];
    for (dtype, format, estimator) in iproduct!(DType::ALL, formats, estimators) {
        with_element!(dtype, T => check_recalibration::<T>(format, estimator));
    }
}

#[test]
fn ranks_join_their_populations() {
    on_ranks(3, |rank| {
        let mut own = Population::new(1).unwrap();
        observe(&mut own, [&[1f32][..], &[2., 3., 4.], &[]][rank.index]);
        let all = SyncGroup::connect(rank, 1).unwrap().join(&own).unwrap();
        let all = all.statistics::<f32>(Estimator::Biased).unwrap();
        assert_eq!((all.mean[0], all.variance[0]), (2.5, 1.25));
    });
}

#[test]
fn an_unusable_population_is_named_and_leaves_the_layer_alone() {
    for (x, channels, cause) in [
        (&[][..], 1, "the number of values of channel 0"),
        (&[1.], 1, "2 or more for an unbiased variance"),
        (&[1., f32::NAN], 1, "the mean of channel 0 must be finite"),
        (&[1e30, -1e30], 1, "the variance of channel 0 must be finite"),
        (&[1., 2.], 3, "expected 3 channels, got 1"),
    ] {
        let (mut population, mut layer) =
            (Population::new(1).unwrap(), BatchNorm::<f32>::new(channels).unwrap());
        observe(&mut population, x);
        let error = layer.recalibrate(&population).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(layer, BatchNorm::new(channels).unwrap());
    }
}

#[test]
fn a_refused_batch_is_not_counted() {
    let (mut population, mut layer) = (Population::new(1).unwrap(), BatchNorm::new(1).unwrap());
    layer.epsilon = -1.0;
    let layout = Layout::channels_first(&[2, 1]).unwrap();
    layer.observe(&mut population, &[1f32, 2.], &layout).unwrap_err();
    let layout = Layout::channels_first(&[1, 2]).unwrap();
    BatchNorm::new(2).unwrap().observe(&mut population, &[1f32, 2.], &layout).unwrap_err();
    assert_eq!(population, Population::new(1).unwrap());
}
