//! One training step on a batch that is spread over MPI ranks.
//!
//! ```text
//! cargo build --release --package batchnorm --features mpi --example synchronized
//! mpirun -n 3 target/release/examples/synchronized
//! ```

use batchnorm::{Activation, BatchNorm, Config, Layout, SyncGroup};
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};

const CHANNELS: usize = 2;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let universe = mpi::initialize().ok_or("MPI is already initialised")?;
    let world = universe.world();
    let group = SyncGroup::connect(&world, CHANNELS)?;

    // Rank r has r samples, so the shards are uneven and the first is empty.
    let rank = world.rank() as usize;
    let layout = Layout::channels_last(&[rank, CHANNELS, 8, 8])?;
    let x: Vec<f32> = (0..layout.len()).map(|index| (index as f32).sin() + rank as f32).collect();

    let config = Config { activation: Activation::Relu, ..Config::default() };
    let mut layer = BatchNorm::with_config(CHANNELS, config)?;
    let trained = layer.train_synchronized(&group, &x, &layout)?;
    // The loss is half the sum of y², so its gradient is y.
    let gradients = layer.backward_synchronized(&group, &x, &trained.y, &trained)?;

    let mut dscale = [0f32; CHANNELS];
    let own_share = gradients.dscale.expect("the layer has a scale");
    world.all_reduce_into(&own_share[..], &mut dscale[..], SystemOperation::sum());
    let mean = layer.running.expect("the layer has running statistics").mean;
    println!("rank {rank} with {rank} samples: running mean {mean:?}, dscale {dscale:?}");
    Ok(())
}
