//! Checking and timing every contender on every job.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use crate::arena::Arena;
use crate::check::{self, Coverage, Verdict};
use crate::contenders::{Contender, Role};
use crate::job::Job;
use crate::results::Times;
use crate::timing::{Budget, median};
use crate::worker::{Launch, Worker};

/// Who is timed, and for how long.
#[derive(Debug)]
pub struct Contest {
    /// The contenders.
    pub contenders: Vec<&'static Contender>,
    /// How their processes are started.
    pub launch: Launch,
    /// How many turns each has on each job.
    pub rounds: usize,
    /// How long a turn lasts.
    pub turn: Duration,
    /// How much of each output is compared with the reference.
    pub coverage: Coverage,
}

impl Contest {
    /// The times of each job. Each is also printed to standard error as it comes.
    ///
    /// It fails if this library's output is wrong. A peer that is wrong is timed all the same, and
    /// gets a remark.
    pub fn run(&self, jobs: &[Job]) -> Result<Vec<Times>> {
        let mut arena = Arena::new(jobs.iter())?;
        let start = |&contender| Worker::start(contender, &arena, &self.launch);
        let mut workers: Vec<_> = self.contenders.iter().map(start).try_collect()?;
        let (mut all, started) = (vec![Times::default(); jobs.len()], Instant::now());
        // The random inputs are written once for each type.
        let order = (0..jobs.len()).sorted_by_key(|&index| jobs[index].dtype() as u8);
        for (done, index) in order.enumerate() {
            let name = jobs[index].name();
            let times = self.job(&jobs[index], &mut arena, &mut workers).context(name.clone())?;
            let seconds = started.elapsed().as_secs();
            eprintln!("[{}/{} {seconds} s] {name}: {times}", done + 1, jobs.len());
            all[index] = times;
        }
        Ok(all)
    }

    fn job(&self, job: &Job, arena: &mut Arena, workers: &mut [Worker]) -> Result<Times> {
        let (mut times, mut entrants) = (Times::default(), Vec::new());
        for worker in workers {
            if self.enter(job, arena, worker, &mut times)? {
                entrants.push((worker, Vec::new()));
            }
        }
        // The turns on one job follow each other closely, so that the machine's drift meets all
        // contenders alike. Each round starts with another.
        let count = entrants.len();
        for turn in 0..self.rounds * count {
            let (worker, turns) = &mut entrants[(turn + turn / count) % count];
            arena.load(job);
            turns.push(worker.time(Budget::new(self.turn))?.warm_us());
        }
        for (worker, turns) in entrants {
            times.insert(worker.contender, median(turns));
        }
        Ok(times)
    }

    /// Has a contender run the job once, and checks what it wrote. Says whether it can run it.
    fn enter(
        &self,
        job: &Job,
        arena: &mut Arena,
        worker: &mut Worker,
        times: &mut Times,
    ) -> Result<bool> {
        let Contender { name, role, .. } = *worker.contender;
        // A chain consists of rows, which have their own checks.
        let checked = job.layers.iter().exactly_one().ok().filter(|_| role != Role::Floor);
        if let Some(layer) = checked {
            check::poison(layer, arena);
        }
        arena.load(job);
        let Some(implementation) = worker.prepare(job)? else { return Ok(false) };
        if !implementation.is_empty() {
            times.implementations.insert(name.into(), implementation);
        }
        match checked.map(|layer| self.coverage.check(layer, arena, role)).transpose()? {
            Some(Verdict::Wrong(fault)) if role == Role::Ours => bail!("wrong output: {fault}"),
            Some(Verdict::Wrong(fault)) => times.remarks.push(format!("{name} is wrong: {fault}")),
            Some(Verdict::Written) => {
                times.remarks.push(format!(
                    "{name} wrote every value; the channels are too long to compare"
                ));
            }
            Some(Verdict::Right) | None => {}
        }
        Ok(true)
    }
}
