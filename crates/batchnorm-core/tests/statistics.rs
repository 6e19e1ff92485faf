//! Merging the statistics of several parts of a channel.

use batchnorm_core::{Moments, inverse_deviation};
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};

/// Merges the values `pivot + offset` in a random tree that has some empty leaves.
fn merged(rng: &mut Rng, pivot: f64, offsets: &[i64]) -> Moments {
    match offsets {
        [] => Moments::default(),
        &[offset] => Moments::around(pivot, offset as f64, 0.0, 1.0),
        _ => {
            let (left, right) = offsets.split_at(rng.random_range(0..=offsets.len()));
            merged(rng, pivot, left).merge(merged(rng, pivot, right))
        }
    }
}

#[test]
fn any_order_of_merging_gives_the_exact_moments_however_far_the_mean() {
    for seed in 0..500 {
        let mut rng = Rng::seed_from_u64(seed);
        let pivot = [0.0, 1e4, -1e15, 1e17][rng.random_range(0..4)];
        let mut offsets: Vec<i64> =
            (0..rng.random_range(1..200)).map(|_| rng.random_range(-50..50)).collect();
        offsets[0] *= [1, 100_000][rng.random_range(0..2)];
        // Integers give both moments with one rounding.
        let (count, sum) = (offsets.len() as i64, offsets.iter().sum::<i64>());
        let squares: i64 = offsets.iter().map(|offset| offset * offset).sum();
        let variance = (count * squares - sum * sum) as f64 / (count * count) as f64;

        let all = merged(&mut rng, pivot, &offsets);
        let mean_error = (all.mean - pivot) + all.remainder - sum as f64 / count as f64;
        assert_eq!(all.count, count as f64, "seed {seed}");
        assert!(mean_error.abs() <= 1e-13 * variance.sqrt(), "seed {seed}: {mean_error:e}");
        assert!((all.variance - variance).abs() <= 1e-13 * variance, "seed {seed}: {all:?}");
    }
}

#[test]
fn merging_spans_the_range_of_f64_data_and_keeps_a_nan() {
    let many = |mean| Moments { count: 1e12, mean, ..Moments::default() };
    for size in [1e150, 1e-150] {
        let both = many(size).merge(many(-size));
        assert_eq!((both.mean, both.variance), (0.0, size * size));
    }
    assert!(many(1.0).merge(many(f64::NAN)).variance.is_nan());
    assert_eq!(many(1.0).merge(Moments { count: 0.0, ..many(f64::NAN) }), many(1.0));
}

#[test]
fn a_mean_splits_into_f32_and_the_rest() {
    let moments = Moments::around(16_777_216.0, 0.75, 0.0, 1.0);
    assert_eq!(moments.split_mean::<f32>(), (16_777_216.0, 0.75));
}

#[test]
fn only_a_sum_of_zero_has_no_inverse_deviation() {
    assert_eq!([inverse_deviation(0.0, 0.0), inverse_deviation(3.0, 1.0)], [0.0, 0.5]);
    assert!(inverse_deviation(0.0, 5e-324) > 1e161 && inverse_deviation(f64::NAN, 0.0).is_nan());
}
