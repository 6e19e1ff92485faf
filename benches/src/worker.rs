//! A contender's process, and the protocol that drives it.
//!
//! A worker is started with its contender's name and the file descriptors of the two pools. Each
//! line of its standard input is a request in JSON, which it answers with a line of JSON:
//!
//! | Request | What it does | Answer |
//! |---|---|---|
//! | `{"prepare": Job}` | Sets the job up and runs it once | What runs, in a few words, or `null` if it cannot |
//! | `{"time": Budget}` | Runs that job's steps | Its `Samples` |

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

use crate::arena::{Arena, Memory};
use crate::contenders::{self, Contender, Device, Program};
use crate::job::Job;
use crate::timing::{Budget, Samples};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Prepare(Job),
    Time(Budget),
}

/// The widest instructions that any contender may use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum IsaLimit {
    /// AVX2.
    Avx2,
}

impl IsaLimit {
    /// The variables that impose it on this library, oneDNN and PyTorch.
    fn environment(self) -> [(&'static str, &'static str); 3] {
        let Self::Avx2 = self;
        [("BATCHNORM_ISA", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("ATEN_CPU_CAPABILITY", "avx2")]
    }
}

/// How workers are started.
#[derive(Debug)]
pub struct Launch {
    /// The interpreter of the contenders that are scripts.
    pub python: PathBuf,
    /// A limit on the instructions.
    pub isa: Option<IsaLimit>,
    /// Whose contenders they are.
    pub device: Device,
}

/// A contender's process. Between requests it is stopped, so that its idle threads cannot spin
/// while another contender is timed.
#[derive(Debug)]
pub(crate) struct Worker {
    pub(crate) contender: &'static Contender,
    process: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    pub(crate) fn start(
        contender: &'static Contender,
        arena: &Arena,
        launch: &Launch,
    ) -> Result<Self> {
        let mut command;
        match contender.program {
            Program::Rust(_) => {
                command = Command::new(std::env::current_exe()?);
                let device = launch.device.to_possible_value().expect("none is hidden");
                command.args(["--device", device.get_name(), "worker"]);
            }
            Program::Python { source, .. } => {
                command = Command::new(&launch.python);
                command.args(["-c", source]);
            }
        }
        let threads = contenders::threads().to_string();
        command
            .arg(contender.name)
            .args(arena.descriptors().map(|descriptor| descriptor.to_string()))
            .envs([("OMP_NUM_THREADS", &threads), ("RAYON_NUM_THREADS", &threads)])
            .envs(launch.isa.iter().flat_map(|isa| isa.environment()))
            .envs(contender.environment.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let is_script = matches!(contender.program, Program::Python { .. });
        #[cfg(target_os = "linux")]
        // SAFETY: between fork and exec this makes only system calls.
        unsafe {
            command.pre_exec(move || {
                // A stopped process would never notice that its input has closed.
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
                // What PyTorch allocates itself gets the page size of the pools.
                if is_script {
                    rustix::thread::disable_transparent_huge_pages(true)?;
                }
                Ok(())
            })
        };
        let mut process = command.spawn().with_context(|| {
            let program = command.get_program().display();
            format!("cannot start {program} for {}; `cargo xtask bench` sets it up", contender.name)
        })?;
        let requests = process.stdin.take().expect("it is piped");
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { contender, process, requests, answers })
    }

    /// Has it run `job` once. Returns what runs, or `None` if it cannot.
    pub(crate) fn prepare(&mut self, job: &Job) -> Result<Option<String>> {
        self.ask(&Request::Prepare(job.clone()))
    }

    /// Times the job that it has prepared.
    pub(crate) fn time(&mut self, budget: Budget) -> Result<Samples> {
        self.ask(&Request::Time(budget))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let (pid, name) = (Pid::from_child(&self.process), self.contender.name);
        kill_process(pid, Signal::CONT)?;
        let sent = send(&mut self.requests, request);
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        ensure!(!answer.is_empty(), "the process of {name} ended ({})", self.process.wait()?);
        kill_process(pid, Signal::STOP)?;
        sent?;
        serde_json::from_str(&answer).with_context(|| format!("{name} answered {answer:?}"))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn send(to: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Is the worker of a contender written in Rust, until standard input closes.
pub fn serve(contender: &Contender, pools: [RawFd; 2]) -> Result<()> {
    let Program::Rust(prepare) = contender.program else { bail!("{} is a script", contender.name) };
    let memory = Memory::map(pools)?;
    let (mut prepared, mut answers) = (None, std::io::stdout());
    for line in std::io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Request::Prepare(job) => {
                // The last job's workspaces go before this one's come.
                drop(prepared);
                prepared = prepare(&job, &memory)?;
                send(&mut answers, &prepared.as_mut().map(|it| it.implementation()).transpose()?)?;
            }
            Request::Time(budget) => {
                send(&mut answers, &prepared.as_mut().context("no job to time")?.time(budget)?)?;
            }
        }
    }
    Ok(())
}
