//! Checking and timing every contender on every job.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::check::{self, Coverage, Verdict};
use super::process::{Launch, Process, Request};
use crate::contenders::{Contender, Role};
use crate::job::{Arena, Buffers, Job, data};
use crate::report::Times;
use crate::timing::{Pace, median};

/// A contender's way that is this many times slower than its best is not timed again. Closer to 1
/// saves time, and risks dropping the best way for one disturbed turn.
const HOPELESS: f64 = 1.5;

/// Who is timed, and for how long.
pub(crate) struct Contest {
    pub(crate) contenders: Vec<Contender>,
    pub(crate) launch: Launch,
    pub(crate) rounds: usize,
    pub(crate) turn: Duration,
    pub(crate) coverage: Coverage,
}

/// One way in which a contender runs a job.
struct Way {
    index: usize,
    implementation: String,
    pace: Pace,
    us: f64,
}

impl Contest {
    /// Hands each job and its times to `done` as they come, and prints them to standard error.
    ///
    /// It fails if this library's output is wrong. A peer that is wrong is timed all the same, and
    /// one that crashes on a job is started again. Each gets a remark.
    pub(crate) fn run(
        &self,
        jobs: &[Job],
        mut done: impl FnMut(&Job, Times) -> Result<()>,
    ) -> Result<()> {
        let layers = jobs.iter().flat_map(|job| &job.layers);
        let file = Arena::file(layers.map(|layer| layer.end).max().unwrap_or(0))?;
        let start = |&contender| Process::start(contender, file.as_raw_fd(), &self.launch);
        let mut processes: Vec<_> = self.contenders.iter().map(start).try_collect()?;
        let (arena, started) = (Arena::map(file.as_raw_fd())?, Instant::now());
        for (index, job) in jobs.iter().enumerate() {
            let times = self.job(job, arena, &mut processes).context(job.name.clone())?;
            let seconds = started.elapsed().as_secs();
            eprintln!("[{}/{} {seconds} s] {}: {times}", index + 1, jobs.len(), job.name);
            done(job, times)?;
        }
        Ok(())
    }

    fn job(&self, job: &Job, arena: Arena, processes: &mut [Process]) -> Result<Times> {
        // SAFETY: no contender runs while this process looks at the memory.
        let layers = job.layers.iter().map(|layer| unsafe { arena.bind(layer) });
        let mut layers: Vec<_> = layers.try_collect()?;
        layers.iter_mut().for_each(data::fill);
        let (mut times, mut entrants) = (Times::default(), Vec::new());
        for process in processes {
            let ways = match self.enter(job, &mut layers, process, &mut times.remarks) {
                Err(error) if process.contender.role == Role::Peer && process.has_answered => {
                    times.remarks.push(format!("{error:#}"));
                    process.restart(&self.launch)?;
                    continue;
                }
                ways => ways?,
            };
            entrants.extend((!ways.is_empty()).then_some((process, ways, Vec::new())));
        }
        // The turns on one job follow each other closely, so that the machine's drift meets all
        // contenders alike. Each round starts with another.
        let count = entrants.len();
        for turn in 0..self.rounds * count {
            let (process, ways, turns) = &mut entrants[(turn + turn / count) % count];
            layers.iter_mut().for_each(data::reset);
            let length = self.turn / ways.len().min(2) as u32;
            for Way { index, pace, us, .. } in ways.iter_mut() {
                *us = pace.turn(length, |turn| process.ask(&Request::Time(*index, turn)))?;
            }
            let best = ways.iter().map(|way| way.us).fold(f64::MAX, f64::min);
            ways.retain(|way| way.us <= HOPELESS * best);
            ways.sort_by(|a, b| a.us.total_cmp(&b.us));
            turns.push(best / job.on_gpu.as_ref().map_or(1, |it| it.copies) as f64);
        }
        for (process, ways, turns) in entrants {
            times.insert(&process.contender, median(&turns), &ways[0].implementation);
        }
        Ok(times)
    }

    /// Has a contender run the job once in each of its ways, and checks what it wrote.
    fn enter(
        &self,
        job: &Job,
        layers: &mut [Buffers],
        process: &mut Process,
        remarks: &mut Vec<String>,
    ) -> Result<Vec<Way>> {
        let Contender { name, role, .. } = process.contender;
        layers.iter_mut().for_each(data::reset);
        let ways = 0..process.ask(&Request::Prepare(job.clone().into()))?;
        ways.map(|index| {
            // A chain consists of rows, which have their own checks.
            let mut checked = layers.iter_mut().exactly_one().ok().filter(|_| role != Role::Floor);
            checked.iter_mut().for_each(|layer| check::poison(layer));
            let implementation = process.ask(&Request::Once(index))?;
            let repeats = job.on_gpu.as_ref().map_or(1, |it| it.repeats);
            match checked.map(|layer| self.coverage.check(layer, repeats, role)).transpose()? {
                Some(Verdict::Wrong(fault)) => {
                    ensure!(role == Role::Peer, "{name} gave a wrong output: {fault}");
                    remarks.push(format!("{name} is wrong: {fault}"));
                }
                Some(Verdict::Written) => {
                    remarks.push(format!("{name} wrote every value, but none was compared"));
                }
                Some(Verdict::Right) | None => {}
            }
            Ok(Way { index, implementation, pace: Pace::default(), us: f64::NAN })
        })
        .collect()
    }
}
