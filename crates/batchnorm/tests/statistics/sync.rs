use batchnorm::backend::Arg;
use batchnorm::{BatchNorm, Collective, DType, Dy, Error, ExchangeError, Grad, Invalid, Layout};
use batchnorm::{Op, Pass, Saved, SavedMut, SyncError, SyncGroup, View, ViewMut};
use batchnorm_core::with_element;

use crate::batch::{Batch, Options};
use crate::threads::on_ranks;

fn column(values: &[f32]) -> Layout {
    Layout::channels_first(&[values.len(), 1]).unwrap()
}

#[test]
fn shards_give_the_results_of_the_joined_batch_in_one_exchange_a_pass() {
    for (options, dtype) in itertools::iproduct!(Options::all(), DType::ALL) {
        with_element!(dtype, T => {
            let batch = Batch::<T>::new(options);
            batch.check(&batch.step_on_threads());
        });
    }
}

#[test]
fn a_shard_may_hold_one_value_or_none() {
    on_ranks(3, |rank| {
        let x = [&[1f32][..], &[2., 3., 4.], &[]][rank.index];
        let (group, mut layer) = (SyncGroup::connect(rank, 1).unwrap(), BatchNorm::new(1).unwrap());
        let trained = layer.train_synchronized(&group, x, &column(x)).unwrap();
        let all = trained.saved.moments().unwrap()[0];
        assert_eq!((all.count, all.mean, all.variance), (4.0, 2.5, 1.25));
        let running = layer.running.unwrap();
        assert_eq!((running.mean[0], running.variance[0], running.batches), (0.25, 16. / 15., 1));
    });
}

#[test]
fn a_joined_batch_of_one_value_or_none_changes_no_running_statistics() {
    on_ranks(2, |rank| {
        let (group, mut layer) = (SyncGroup::connect(rank, 1).unwrap(), BatchNorm::new(1).unwrap());
        layer.train_synchronized::<f32>(&group, &[], &column(&[])).unwrap();
        let x = &[5f32][..rank.index];
        let error = layer.train_synchronized(&group, x, &column(x)).unwrap_err();
        assert!(matches!(error, Error::Invalid(Invalid::OneValue { .. })), "{error}");
        assert_eq!(layer, BatchNorm::new(1).unwrap());
    });
}

#[test]
fn gradients_accumulate_and_replace_dy() {
    on_ranks(2, |rank| {
        let (group, x) = (SyncGroup::connect(rank, 1).unwrap(), [[-1f32; 2], [1.; 2]][rank.index]);
        let (layout, mut y, mut saved) = (column(&x), [0f32; 2], Saved::new());
        let x = View::new(&x, &layout).unwrap();
        let forward = Op::forward(x, ViewMut::new(&mut y, &layout).unwrap());
        group.run(forward.epsilon(0.0).save(&mut saved)).unwrap();

        let (mut dy, mut dscale) = ([[4f32, 0.], [0., 0.]][rank.index], [10f32]);
        let backward =
            Op::backward(x, Dy::ReplaceWithDx(ViewMut::new(&mut dy, &layout).unwrap()), &saved);
        group.run(backward.dscale(Grad::Accumulate((&mut dscale).into()))).unwrap();
        assert_eq!((dy, dscale), [([2., -2.], [6.]), ([0., 0.], [10.])][rank.index]);
    });
}

#[test]
fn another_channel_count_is_named_on_every_rank() {
    let errors = on_ranks(3, |rank| SyncGroup::connect(rank, [4, 4, 5][rank.index]).err());
    let differs =
        |rank, expected, actual| Some(SyncError::Channels { rank, expected, actual }.into());
    assert_eq!(errors, [differs(2, 4, 5), differs(2, 4, 5), differs(0, 5, 4)]);
}

#[test]
fn a_rank_with_bad_arguments_stops_all_and_the_group_goes_on() {
    on_ranks(3, |rank| {
        let (group, x) = (SyncGroup::connect(rank, 1).unwrap(), [1f32, 2.]);
        let good = (BatchNorm::new(1).unwrap(), column(&x));
        let mut short_scale = BatchNorm::new(1).unwrap();
        short_scale.scale = Some(Vec::new());
        for (bad, cause) in [
            ((BatchNorm::new(1).unwrap(), column(&[0.; 3])), "the buffer holds 2"),
            (
                (BatchNorm::new(2).unwrap(), Layout::channels_first(&[1, 2]).unwrap()),
                "1 channels, got 2",
            ),
            ((short_scale, column(&x)), "scale must hold 1"),
        ] {
            let (before, layout) = if rank.index == 1 { &bad } else { &good };
            let mut layer = before.clone();
            let error = layer.train_synchronized(&group, &x, layout).unwrap_err();
            match rank.index {
                1 => assert!(error.to_string().contains(cause), "{error}"),
                _ => assert_eq!(error, SyncError::Abandoned { rank: 1 }.into()),
            }
            assert_eq!(&layer, before);
        }
        let (mut layer, layout) = good;
        let trained = layer.train_synchronized(&group, &x, &layout).unwrap();
        let error = match rank.index {
            0 => layer.backward_synchronized(&group, &x, &x, &trained).unwrap_err(),
            _ => layer.train_synchronized(&group, &x, &layout).unwrap_err(),
        };
        assert_eq!(error, SyncError::OutOfStep { rank: usize::from(rank.index == 0) }.into());
    });
}

/// One rank, whose link breaks after so many exchanges.
struct Failing(std::cell::Cell<usize>);

impl Collective for Failing {
    fn ranks(&self) -> usize {
        1
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        self.0.set(self.0.get().checked_sub(1).ok_or("the link is down")?);
        all.copy_from_slice(own);
        Ok(())
    }
}

#[test]
fn a_failed_exchange_writes_nothing() {
    let group = SyncGroup::connect(Failing(2.into()), 1).unwrap();
    let (mut layer, x) = (BatchNorm::new(1).unwrap(), [1f32, 2.]);
    let (layout, mut y, mut dshift) = (column(&x), [9f32; 2], [9f32]);
    let trained = layer.train_synchronized(&group, &x, &layout).unwrap();
    let (before, x) = (layer.clone(), View::new(&x, &layout).unwrap());

    let failed = Err(SyncError::Exchange { message: "the link is down".into() }.into());
    assert_eq!(group.run(layer.train_op(x, ViewMut::new(&mut y, &layout).unwrap())), failed);
    let backward = layer.backward_op(x, x, &trained.saved).dshift(&mut dshift);
    assert_eq!(group.run(backward.dx(ViewMut::new(&mut y, &layout).unwrap())), failed);
    assert_eq!((layer, y, dshift), (before, [9.; 2], [9.]));
}

#[test]
fn an_absurd_channel_count_is_an_error() {
    for channels in [1 << 56, usize::MAX] {
        let group = SyncGroup::connect(Failing(usize::MAX.into()), channels).unwrap();
        assert!(matches!(group.abandon(), Err(Error::OutOfMemory { .. })));
    }
}

#[test]
fn synchronised_and_plain_calls_do_not_mix() {
    let group = SyncGroup::connect(Failing(usize::MAX.into()), 1).unwrap();
    let (mut layer, x) = (BatchNorm::new(1).unwrap(), [1f32, 2.]);
    let (layout, mut y, mut lent) = (column(&x), [0f32; 2], [0f32; 4]);
    let lacks = |error, wanted| matches!(error, Error::Invalid(Invalid::Missing { arg, .. }) if arg == wanted);

    let joined = layer.train_synchronized(&group, &x, &layout).unwrap();
    assert!(lacks(layer.backward(&x, &x, &joined).unwrap_err(), Arg::Saved));
    let plain = layer.train(&x, &layout).unwrap();
    assert!(lacks(layer.backward_synchronized(&group, &x, &x, &plain).unwrap_err(), Arg::Moments));

    let (x, mut y) = (View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
    let forward = Op::forward(x, y.reborrow()).save(SavedMut::lent(&mut lent));
    assert!(lacks(group.run(forward).unwrap_err(), Arg::Saved));
    let wrong_pass = Invalid::Pass { expected: Pass::Forward, actual: Pass::Inference };
    assert_eq!(group.run(layer.infer_op(x, y)), Err(wrong_pass.into()));
}

#[test]
fn a_synchronised_backward_is_held_to_its_forward_call() -> batchnorm::Result<()> {
    let group = SyncGroup::connect(Failing(usize::MAX.into()), 1)?;
    let (layout, mut y, mut saved) = (Layout::channels_first(&[4, 1])?, [0f32; 4], Saved::new());
    let (x, mask) = (View::new(&[1f32, 2., 3., 8.], &layout)?, &[true, true, true, false]);
    group.run(
        Op::forward(x, ViewMut::new(&mut y, &layout)?).scale(&[2f32]).mask(mask).save(&mut saved),
    )?;
    let dy = View::new(&[1f32, 2., 4., -3.], &layout)?;
    let dx = |more: &dyn Fn(Op) -> Op| {
        let mut dx = [0f32; 4];
        group
            .run(more(Op::backward(x, dy, &saved).dx(ViewMut::new(&mut dx, &layout)?)))
            .map(|()| dx)
    };
    assert_eq!(dx(&|op| op.mask(mask))?, dx(&|op| op.mask(mask).scale(&[2f32]))?);
    for slip in
        [dx(&|op| op), dx(&|op| op.mask(&[true; 4])), dx(&|op| op.mask(mask).scale(&[3f32]))]
    {
        assert!(matches!(slip, Err(Error::Invalid(Invalid::Saved { .. }))), "{slip:?}");
    }
    Ok(())
}
