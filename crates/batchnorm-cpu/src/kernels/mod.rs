//! The SIMD kernels: four [steps], two families of loops around them, and the [tile] that they work
//! on. They know nothing of layouts, threads or statistics.

mod access;
mod activations;
mod catalogue;
mod copy;
mod interleaved;
mod isa;
mod planar;
mod steps;
mod tile;

pub(crate) use copy::{Direction, Loop, Loops, convert, copy};
pub(crate) use interleaved::{STREAMS, SUBTOTAL_ROWS};
pub use isa::Isa;
pub(crate) use isa::{Detected, ISA_VARIABLE};
pub(crate) use steps::{dx_holds_y_scale, is_bound_by_arithmetic};
pub(crate) use tile::{
    Centering, Coefficients, Family, KernelFn, Mode, ReluMask, Shape, Step, Store,
};
pub(crate) use tile::{Strides, Tile, ValidBits};
