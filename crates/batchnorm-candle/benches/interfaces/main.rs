//! Times each feature through each interface, and prints a Markdown table.
//! `cargo xtask bench-interfaces` runs it, and names the Python interpreter and its script.

mod calls;
mod case;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use batchnorm::bf16;
use batchnorm_bench::timing::{Budget, median};

use calls::Call;
use case::{Case, FEATURES, Variant};

/// 16 KB and 21 MB in f32: one is all overhead, and the other all memory traffic.
const SHAPES: [[usize; 4]; 2] = [[4, 40, 5, 5], [24, 96, 48, 48]];
const ROUNDS: usize = 5;
const TURN: Duration = Duration::from_millis(36);
const COLUMNS: [&str; 6] = ["`Op`", "Layer", "ndarray `Op`", "ndarray layer", "candle", "Python"];

/// Gives the seconds that so many calls take.
type Clock<'a> = Box<dyn FnMut(usize) -> Result<f64> + 'a>;

fn in_this_process<'a>(mut call: Call) -> Clock<'a> {
    Box::new(move |calls| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        Ok(start.elapsed().as_secs_f64())
    })
}

/// The script answers each line, a case and a number of calls, with their seconds.
fn in_python(python: &mut Child, Case { dims, pass, variant }: Case) -> Clock<'_> {
    let mut requests = python.stdin.as_ref().expect("it is piped");
    let mut answers = BufReader::new(python.stdout.as_mut().expect("it is piped")).lines();
    let shape = dims.map(|size| size.to_string()).join(",");
    Box::new(move |calls| {
        requests.write_all(format!("{pass:?} {variant:?} {shape} {calls}\n").as_bytes())?;
        Ok(answers.next().context("the Python script has ended")??.parse()?)
    })
}

/// The microseconds of each column that has the feature.
fn time(case: Case, python: &mut Child) -> Result<Vec<Option<f64>>> {
    let calls = match case.variant {
        Variant::Half => calls::all::<bf16>(case),
        _ => calls::all::<f32>(case),
    };
    let mut clocks = Vec::from_iter(calls?.map(|call| call.map(in_this_process)));
    clocks.push(Some(in_python(python, case)));
    let mut turns = vec![Vec::new(); clocks.len()];
    for _ in 0..ROUNDS {
        for (clock, turns) in clocks.iter_mut().zip(&mut turns) {
            if let Some(clock) = clock {
                turns.push(Budget::new(TURN).sample_batches(clock)?.warm_us());
            }
        }
    }
    Ok(turns.into_iter().map(|turns| (!turns.is_empty()).then(|| median(turns))).collect())
}

fn main() -> Result<()> {
    let [_, interpreter, script, ..] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("run this as `cargo xtask bench-interfaces`")
    };
    let mut python = Command::new(interpreter)
        .arg(script)
        // Two spinning OpenMP threads that land on one core stall each other for milliseconds.
        .env("OMP_PROC_BIND", "true")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;

    println!("Each cell is µs on {:?} / ms on {:?}.\n", SHAPES[0], SHAPES[1]);
    println!("| Feature | {} |\n|---|{}", COLUMNS.join(" | "), "---|".repeat(COLUMNS.len()));
    for (name, pass, variant) in FEATURES {
        let [small, large] = SHAPES.map(|dims| time(Case { dims, pass, variant }, &mut python));
        let cells = small?.into_iter().zip(large?).map(|(small, large)| match small.zip(large) {
            Some((small, large)) => format!(" {small:.1} / {:.2} |", large / 1e3),
            None => " |".to_owned(),
        });
        println!("| {name} |{}", String::from_iter(cells));
    }
    // Waiting closes its input, which ends it.
    Ok(python.wait().map(drop)?)
}
