//! Ranks as processes of Open MPI, which talk over TCP on the loopback interface.

use std::process::Command;

use batchnorm::{DType, Error, SyncError, SyncGroup};
use batchnorm_core::with_element;
use mpi::traits::Communicator;

use crate::batch::{Batch, CHANNELS, Options, SHARDS};

const DONE: &str = "this rank agrees";

/// Starts this same test three times under `mpirun`.
#[test]
fn three_processes_give_the_results_of_the_joined_batch() {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return be_a_rank();
    }
    let output = Command::new("mpirun")
        .args(["-n", "3", "--oversubscribe", "--allow-run-as-root", "--timeout", "900"])
        .args(["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"])
        .args(["--mca", "btl_tcp_if_include", "127.0.0.1/8"])
        .args(["--mca", "oob_tcp_if_include", "127.0.0.1/8"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .output()
        .expect("Open MPI's mpirun is on the PATH");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.matches(DONE).count() == 3, "{stdout}{stderr}");
}

fn be_a_rank() {
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let rank = world.rank() as usize;

    let error = SyncGroup::connect(&world, CHANNELS + rank / 2).err();
    assert!(matches!(error, Some(Error::Sync(SyncError::Channels { .. }))), "{error:?}");

    let group = SyncGroup::connect(&world, CHANNELS).unwrap();
    for (options, dtype) in itertools::iproduct!(Options::all(), DType::ALL) {
        with_element!(dtype, T => {
            let batch = Batch::<T>::new(options);
            let own = batch.step(SHARDS[rank].clone(), |op| group.run(op));
            // Merging is in rank order, so threads give the same bits, and show all the shards.
            let shards = batch.step_on_threads();
            assert!(own == shards[rank], "{dtype} {options:?}");
            batch.check(&shards);
        });
    }
    println!("{DONE}");
}
