//! What happens to each channel between the steps: safe code over slices, in f64.

mod channels;
mod columns;
mod mask;
mod partials;
mod pivots;
mod transfer;

pub(crate) use channels::{Channels, Count};
pub(crate) use columns::{Columns, Gather, TABLE_PADDING};
pub(crate) use mask::{fill_mask, mask_bytes, next_valid, spread_rows};
pub(crate) use partials::{Sums, add_pairwise, halves};
pub(crate) use pivots::Samples;
pub(crate) use transfer::store_gradient;
