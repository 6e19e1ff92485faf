//! A contender's process, and the protocol that drives it.
//!
//! It is started with the file descriptor of the arena. Each line of its standard input is a
//! request in JSON, which it answers with a line of JSON:
//!
//! | Request | Answer |
//! |---|---|
//! | `{"prepare": Job}` | In how many ways it can run the job: 0 declines it |
//! | `{"once": way}` | [`Prepared::once`] |
//! | `{"time": [way, Turn]}` | [`Prepared::time`] |

use std::io::{BufRead, BufReader, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::contenders::{Contender, KEEP_MEMORY, Lineup, Prepared, Program};
use crate::job::{Arena, Job};
use crate::timing::Turn;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Prepare(Box<Job>),
    Once(usize),
    Time(usize, Turn),
}

/// How the processes are started.
pub(crate) struct Launch {
    pub(crate) lineup: Lineup,
    pub(crate) python: PathBuf,
    /// What is set for all of them.
    pub(crate) environment: Vec<(&'static str, &'static str)>,
}

/// Between requests it is stopped, so that its idle threads cannot spin while another contender is
/// timed.
pub(super) struct Process {
    pub(super) contender: Contender,
    /// Whether it has started well enough to answer anything.
    pub(super) has_answered: bool,
    arena: RawFd,
    process: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Process {
    pub(super) fn start(contender: Contender, arena: RawFd, launch: &Launch) -> Result<Self> {
        let (program, arguments) = match contender.program {
            Program::Rust(_) => (std::env::current_exe()?, ["contender", "--", contender.name]),
            Program::Python(class) => {
                (launch.python.clone(), ["-c", include_str!("../../python/contenders.py"), class])
            }
        };
        let lineup = launch.lineup.to_possible_value().expect("none is hidden");
        let (mut command, threads) = (Command::new(&program), launch.lineup.threads().to_string());
        command
            .args(arguments)
            .args([lineup.get_name(), &arena.to_string()])
            .envs([("OMP_NUM_THREADS", &threads), ("RAYON_NUM_THREADS", &threads)])
            .envs(launch.environment.iter().chain(contender.environment).copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        #[cfg(target_os = "linux")]
        // SAFETY: between fork and exec this makes only system calls.
        unsafe {
            command.pre_exec(move || {
                // A stopped process would never notice that its input has closed.
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
                // A heap that stands in for the arena gets the arena's page size.
                if contender.environment.ends_with(&KEEP_MEMORY) {
                    rustix::thread::disable_transparent_huge_pages(true)?;
                }
                Ok(())
            })
        };
        let mut process = command.spawn().with_context(|| {
            let (program, name) = (program.display(), contender.name);
            format!("cannot start {program} for {name}; `cargo xtask bench` sets it up")
        })?;
        let requests = process.stdin.take().expect("it is piped");
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { contender, has_answered: false, arena, process, requests, answers })
    }

    pub(super) fn restart(&mut self, launch: &Launch) -> Result<()> {
        *self = Self::start(self.contender, self.arena, launch)?;
        self.has_answered = true;
        Ok(())
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let (pid, name) = (Pid::from_child(&self.process), self.contender.name);
        kill_process(pid, Signal::CONT)?;
        let sent = send(&mut self.requests, request);
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        ensure!(!answer.is_empty(), "the process of {name} ended ({})", self.process.wait()?);
        kill_process(pid, Signal::STOP)?;
        sent?;
        self.has_answered = true;
        serde_json::from_str(&answer).with_context(|| format!("{name} answered {answer:?}"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn send(to: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Is the process of a contender that is written in Rust, until standard input closes.
pub(crate) fn serve(contender: Contender, arena: RawFd) -> Result<()> {
    let Program::Rust(prepare) = contender.program else { bail!("{} is a script", contender.name) };
    let (arena, answers) = (Arena::map(arena)?, &mut std::io::stdout());
    let mut prepared: Option<Box<dyn Prepared>> = None;
    for line in std::io::stdin().lines() {
        match (serde_json::from_str(&line?)?, &mut prepared) {
            (Request::Prepare(job), _) => {
                // The last job's workspaces go before this one's come.
                drop(prepared);
                prepared = prepare(&job, arena)?;
                send(answers, &prepared.as_ref().map_or(0, |it| it.ways()))?;
            }
            (Request::Once(way), Some(job)) => send(answers, &job.once(way)?)?,
            (Request::Time(way, turn), Some(job)) => send(answers, &job.time(way, turn)?)?,
            (_, None) => bail!("no job is prepared"),
        }
    }
    Ok(())
}
