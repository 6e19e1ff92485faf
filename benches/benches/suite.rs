//! This library alone on the rows of the suite, for comparing a change with the code before it:
//! `cargo bench -p batchnorm-bench -- '32x64x56x56 relu channels_last f32'`.

use std::time::Duration;

use batchnorm_bench::arena::Arena;
use batchnorm_bench::contenders::Sequence;
use batchnorm_bench::contenders::ours::Ours;
use batchnorm_bench::job::Job;
use batchnorm_bench::suite;
use criterion::{Criterion, SamplingMode, Throughput};

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    let rows = suite::standard();
    let jobs = rows.iter().map(Job::row).collect::<Result<Vec<_>, _>>()?;
    let mut arena = Arena::new(jobs.iter())?;
    let mut group = criterion.benchmark_group("suite");
    group.sampling_mode(SamplingMode::Flat);
    for (row, job) in rows.iter().zip(&jobs) {
        group.throughput(Throughput::BytesDecimal(row.traffic() as u64));
        // Criterion calls this only for the rows that its filter keeps.
        group.bench_function(row.to_string(), |bencher| {
            arena.load(job);
            let mut calls = Sequence::<Ours>::new(job, arena.memory()).unwrap().unwrap();
            bencher.iter(|| calls.run().unwrap());
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
