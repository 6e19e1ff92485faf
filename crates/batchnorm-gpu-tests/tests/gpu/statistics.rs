//! Statistics that the kernel merges or converts: those of several ranks, and a framework's own.

use batchnorm::backend::Arg;
use batchnorm::gpu::DeviceBuffer;
use batchnorm::{Layout, Op, Running, SavedRef, View, ViewMut};
use batchnorm_gpu_tests::trace;
use batchnorm_testkit::ordinary;

use crate::on_gpu;

const CHANNELS: usize = 6;

fn assert_close(actual: &[f64], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    let close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-11 * (1.0 + b.abs());
    assert!(actual.iter().zip(expected).all(close), "{actual:?} is not {expected:?}");
}

fn rows(count: usize) -> Layout {
    Layout::channels_first(&[count, CHANNELS]).unwrap()
}

/// `x`, `dy`, and on the host their `y`, `dx`, mean and unbiased variance.
fn whole_batch(layout: &Layout) -> [Vec<f64>; 6] {
    let [x, dy] = [Arg::X, Arg::Dy].map(|arg| ordinary::<f64>(arg, layout, 2));
    let [mut y, mut dx] = [x.clone(), x.clone()];
    let ([mut mean, mut variance], mut saved) =
        ([(); 2].map(|()| vec![0.; CHANNELS]), Default::default());
    let running = Running::new(&mut mean, &mut variance).momentum(batchnorm::Momentum::OfNew(1.0));
    let (input, gradient) = (View::new(&x, layout).unwrap(), View::new(&dy, layout).unwrap());
    let saved: &mut batchnorm::Saved = &mut saved;
    batchnorm::run(
        Op::forward(input, ViewMut::new(&mut y, layout).unwrap()).update(running).save(&mut *saved),
    )
    .unwrap();
    batchnorm::run(
        Op::backward(input, gradient, &*saved).dx(ViewMut::new(&mut dx, layout).unwrap()),
    )
    .unwrap();
    [x, dy, y, dx, mean, variance]
}

#[test]
fn ranks_records_are_merged_on_the_gpu_with_no_wait() {
    on_gpu(|_, gpu| {
        let [x, dy, y, dx, mean, variance] = whole_batch(&rows(40));
        let shards =
            [0..0, 0..7, 7..40].map(|it| (rows(it.len()), it.start * CHANNELS..it.end * CHANNELS));
        let inputs = shards
            .each_ref()
            .map(|(_, it)| [&x, &dy].map(|all| gpu.upload(&all[it.clone()]).unwrap()));
        let views =
            |rank: usize| inputs[rank].each_ref().map(|it| View::new(it, &shards[rank].0).unwrap());
        let all_gather = |words: usize, step: &dyn Fn(usize, &mut DeviceBuffer<f64>)| {
            let own = |rank| {
                let mut own = gpu.zeros(words * CHANNELS).unwrap();
                step(rank, &mut own);
                own.to_vec().unwrap()
            };
            gpu.upload(&[0, 1, 2].map(own).concat()).unwrap()
        };
        let moments =
            all_gather(4, &|rank, own| batchnorm::run(Op::moments(views(rank)[0], own)).unwrap());
        let sums = all_gather(3, &|rank, own| {
            let [x, dy] = views(rank);
            batchnorm::run(Op::grad_sums(x, dy, &moments, own).ranks(3)).unwrap();
        });
        for (rank, (layout, range)) in shards.iter().enumerate() {
            let [mut own_y, mut own_dx, mut own_mean, mut own_variance] =
                [range.len(), range.len(), CHANNELS, CHANNELS]
                    .map(|it| gpu.zeros::<f64>(it).unwrap());
            let (mut batches, [x, dy]) = (gpu.zeros::<u64>(1).unwrap(), views(rank));
            let running = Running::new(&mut own_mean, &mut own_variance).batches(&mut batches);
            let apply = Op::apply(x, ViewMut::new(&mut own_y, layout).unwrap(), &moments)
                .update(running.momentum(batchnorm::Momentum::OfNew(1.0)));
            let grad_apply =
                Op::grad_apply(x, dy, &moments, &sums)
                    .dx(ViewMut::new(&mut own_dx, layout).unwrap());
            let calls = trace(|| {
                [apply, grad_apply].into_iter().for_each(|op| batchnorm::run(op.ranks(3)).unwrap())
            })
            .calls;
            assert!(!calls.iter().any(|it| it.contains("Synchronize") || it.contains("DtoH")));
            assert_close(&own_y.to_vec().unwrap(), &y[range.clone()]);
            assert_close(&own_dx.to_vec().unwrap(), &dx[range.clone()]);
            assert_close(&own_mean.to_vec().unwrap(), &mean);
            assert_close(&own_variance.to_vec().unwrap(), &variance);
            assert_eq!(batches.to_vec().unwrap(), [1]);
        }
    });
}

#[test]
fn backward_takes_a_mean_with_a_variance_or_an_inverse_deviation() {
    on_gpu(|_, gpu| {
        let layout = rows(40);
        let [x, dy, _, expected, mean, unbiased] = whole_batch(&layout);
        let variance = Vec::from_iter(unbiased.iter().map(|it| it * 39. / 40.));
        let inverse = Vec::from_iter(variance.iter().map(|it| (it + 1e-5).sqrt().recip()));
        let [x, dy, mean, variance, inverse] =
            [x, dy, mean, variance, inverse].map(|it| gpu.upload(&it).unwrap());
        for saved in [
            SavedRef::from_variance(&mean, &variance, 1e-5),
            SavedRef::from_inverse_deviation(&mean, &inverse, 1e-5),
        ] {
            let mut dx = gpu.zeros::<f64>(layout.span()).unwrap();
            let op = Op::backward(
                View::new(&x, &layout).unwrap(),
                View::new(&dy, &layout).unwrap(),
                saved,
            );
            batchnorm::run(op.dx(ViewMut::new(&mut dx, &layout).unwrap())).unwrap();
            assert_close(&dx.to_vec().unwrap(), &expected);
        }
    });
}
