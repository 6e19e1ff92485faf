//! Random choices, and the loop over seeds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use batchnorm_testkit::number;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub(crate) struct Dice {
    rng: Xoshiro256PlusPlus,
    /// One choice in this many is a mistake.
    care: usize,
}

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        let mut dice = Self { rng: Xoshiro256PlusPlus::seed_from_u64(seed), care: 0 };
        dice.care = dice.pick(&[20, 100, 1000]);
        dice
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(..limit)
    }

    pub(crate) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub(crate) fn slips(&mut self) -> bool {
        self.one_in(self.care)
    }

    /// Mostly true where `is_right`, and mostly false elsewhere.
    pub(crate) fn mostly(&mut self, is_right: bool) -> bool {
        is_right != self.slips()
    }

    /// A size next to any power of two, or to `usize::MAX`.
    pub(crate) fn extreme(&mut self) -> usize {
        let power = 1usize.checked_shl(self.below(usize::BITS as usize + 4) as u32).unwrap_or(0);
        power.wrapping_add(self.below(3)).wrapping_sub(1)
    }

    /// Mostly `right`.
    pub(crate) fn size(&mut self, right: usize) -> usize {
        if !self.slips() {
            return right;
        }
        let extreme = self.extreme();
        self.pick(&[0, right.wrapping_sub(1), right.wrapping_add(1), extreme])
    }

    /// Mostly `right`.
    pub(crate) fn real(&mut self, right: f64) -> f64 {
        let odd = [0.0, -0.0, -1.0, 1.0, 5e-324, 1e-46, 1e39, f64::MAX, f64::INFINITY, f64::NAN];
        if self.slips() { self.pick(&odd) } else { right }
    }
}

/// Runs `case` on each seed. It tells whether its input was accepted: if nearly none or nearly all
/// are, the inputs have stopped reaching the code behind the checks, or the checks themselves.
pub(crate) fn fuzz(default_cases: u64, mut case: impl FnMut(&mut Dice) -> bool) {
    let (first, cases) = (number("BATCHNORM_SEED", 0), number("BATCHNORM_CASES", default_cases));
    let accepts = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Dice::new(seed))));
        outcome.unwrap_or_else(|_| panic!("it fails with BATCHNORM_SEED={seed}"))
    };
    let accepted = (first..first + cases).filter(accepts).count() as u64;
    println!("{accepted} of {cases} cases were accepted");
    assert!((cases / 10..=cases - cases / 10).contains(&accepted));
}
