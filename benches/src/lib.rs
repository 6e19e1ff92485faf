//! The harness of `cargo xtask bench`.
//!
//! 1. [`suite`], [`sweep`] or [`extras`] lists [`Row`](row::Row)s.
//! 2. Each becomes a [`Job`](job::Job): calls, and the place of their buffers in one
//!    [`Arena`](arena::Arena) that all contenders map.
//! 3. [`rounds`] has each of the [`contenders`] run the job once in its own process, checks what it
//!    wrote, and then times them in turn.
//! 4. The [`results`] are saved, and shown by [`report`] and [`chart`].

pub mod arena;
pub mod chart;
pub mod check;
pub mod contenders;
pub mod extras;
pub mod job;
pub mod overhead;
pub mod report;
pub mod results;
pub mod rounds;
pub mod row;
pub mod statistics;
pub mod suite;
pub mod sweep;
mod targets;
pub mod timing;
pub mod worker;
