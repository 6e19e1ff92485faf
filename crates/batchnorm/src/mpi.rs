//! MPI as the engine of synchronised batch norm.

use std::ffi::c_int;

use mpi::datatype::Equivalence;
use mpi::raw::AsRaw;
use mpi::topology::{Communicator, SimpleCommunicator};

use crate::{Collective, ExchangeError};

/// One `MPI_Allgather`. By default MPI ends the whole job when that fails; on a communicator that is
/// set to `MPI_ERRORS_RETURN`, the call returns an error.
impl Collective for SimpleCommunicator {
    fn ranks(&self) -> usize {
        self.size() as usize
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        if own.len().checked_mul(self.ranks()) != Some(all.len()) {
            return Err("`all` must have room for `own` from every rank".into());
        }
        let (count, double) = (c_int::try_from(own.len())?, f64::equivalent_datatype().as_raw());
        let (own, all) = (own.as_ptr().cast(), all.as_mut_ptr().cast());
        // The crate's own `all_gather_into` drops the status.
        // SAFETY: the communicator is live, and the slices hold `count` doubles for each rank.
        let status = unsafe {
            mpi::ffi::MPI_Allgather(own, count, double, all, count, double, self.as_raw())
        };
        match status == mpi::ffi::MPI_SUCCESS as c_int {
            true => Ok(()),
            false => Err(format!("MPI_Allgather returned error {status}").into()),
        }
    }
}
