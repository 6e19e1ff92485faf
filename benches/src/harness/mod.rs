//! Running the contenders: their processes, the check of their outputs, and their turns.

mod check;
mod process;
mod rounds;

pub(crate) use check::Coverage;
pub(crate) use process::{Launch, serve};
pub(crate) use rounds::Contest;
