//! The pages of the manual, so that their examples run as doctests. The crate's `docs` is a link to
//! the repository's, which gives a package its own copy.

#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

#[doc = include_str!("../docs/statistics.md")]
struct Statistics;

#[cfg(all(feature = "ndarray", feature = "safetensors"))]
#[doc = include_str!("../docs/standalone.md")]
struct Standalone;

#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[doc = include_str!("../docs/backends.md")]
struct Backends;

#[cfg(feature = "onednn")]
#[doc = include_str!("../docs/onednn.md")]
struct OneDnn;

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/gpu.md")]
struct Gpu;
