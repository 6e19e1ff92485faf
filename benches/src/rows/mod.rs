//! What is timed: the rows, and the lists of them.

pub(crate) mod extras;
mod row;
pub(crate) mod suite;
pub(crate) mod sweep;

pub(crate) use row::{Epilogue, Order, Pair, Pass, Row, Scales, Variation};
