//! What a run measured, and its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::contenders::{Contender, Device, Role};
use crate::overhead::Overhead;
use crate::row::Row;
use crate::worker::IsaLimit;

/// Every contender's time on one job, in microseconds. Those that did not run it are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    /// This library's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ours_us: Option<f64>,
    /// The floor's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
    /// The peers', by name.
    pub peers_us: BTreeMap<String, f64>,
    /// What each contender ran.
    #[serde(default)]
    pub implementations: BTreeMap<String, String>,
    /// What the checks of the outputs found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remarks: Vec<String>,
}

impl Times {
    pub(crate) fn insert(&mut self, contender: &Contender, us: f64) {
        match contender.role {
            Role::Ours => self.ours_us = Some(us),
            Role::Floor => self.floor_us = Some(us),
            Role::Peer => self.peers_us.extend([(contender.name.into(), us)]),
        }
    }

    /// Each contender's name and time: ours, the peers', the floor's.
    pub fn all(&self) -> impl Iterator<Item = (&str, f64)> {
        let peers = self.peers_us.iter().map(|(name, &us)| (name.as_str(), us));
        let named = |name, us: Option<f64>| us.map(|us| (name, us));
        named("ours", self.ours_us).into_iter().chain(peers).chain(named("floor", self.floor_us))
    }

    /// The time of the contender with this name.
    pub fn of(&self, contender: &str) -> Option<f64> {
        self.all().find_map(|(name, us)| (name == contender).then_some(us))
    }

    /// That contender's time over ours.
    pub fn ratio_to(&self, contender: &str) -> Option<f64> {
        Some(self.of(contender)? / self.ours_us?)
    }

    /// The fastest peer's time over ours.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.peers_us.values().copied().reduce(f64::min)? / self.ours_us?)
    }

    /// Our speed as a percentage of the floor's.
    pub fn percent_of_floor(&self) -> Option<f64> {
        Some(100.0 * self.floor_us? / self.ours_us?)
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.all().map(|(name, us)| format!("{name} {us:.2} µs")).format(", "))?;
        self.remarks.iter().try_for_each(|remark| write!(f, "; {remark}"))
    }
}

/// A row and its times: one object of the JSON file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The row.
    #[serde(flatten)]
    pub row: Row,
    /// Its times.
    #[serde(flatten)]
    pub times: Times,
}

/// All that a run measured.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The rows.
    pub records: Vec<Record>,
    /// Everything else.
    pub rest: Rest,
}

/// The settings of a run, and what it measured that is not a row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rest {
    /// The threads and rounds, in words.
    pub setting: String,
    /// Where it ran.
    #[serde(default)]
    pub device: Device,
    /// The limit on the instructions.
    pub isa: Option<IsaLimit>,
    /// Each chain's name and times.
    pub chains: Vec<(String, Times)>,
    /// The facade's cost.
    pub overhead: Option<Overhead>,
    /// In a sweep or the extras, the records of each [`Pair`](crate::row::Pair): plain, varied.
    pub pairs: Vec<(usize, usize)>,
}

impl Run {
    /// Writes the records to `path`, and the rest beside it: `run.json` and `run.rest.json`.
    pub fn save(&self, path: &Path) -> Result<()> {
        let lines: Vec<_> = self.records.iter().map(serde_json::to_string).try_collect()?;
        let records = format!("[\n{}\n]\n", lines.join(",\n"));
        let rest = serde_json::to_string_pretty(&self.rest)? + "\n";
        for (path, text) in [(path, records), (&rest_path(path), rest)] {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Reads what [`Self::save`] wrote. The records alone will do.
    pub fn load(path: &Path) -> Result<Self> {
        let (records, rest): (Vec<Record>, _) = (read(path)?, rest_path(path));
        let rest: Rest = if rest.exists() { read(&rest)? } else { Rest::default() };
        let is_pair = |&(plain, varied): &(usize, usize)| plain.max(varied) < records.len();
        ensure!(
            rest.pairs.iter().all(is_pair),
            "{} is from another run",
            rest_path(path).display()
        );
        Ok(Self { records, rest })
    }

    /// The names of the contenders that ran any row: ours, the peers', the floor's.
    pub fn contenders(&self) -> Vec<&str> {
        let names = self.records.iter().flat_map(|record| record.times.all()).map(|(name, _)| name);
        names.unique().sorted_by_key(|&name| (name != "ours", name == "floor", name)).collect()
    }
}

fn rest_path(records: &Path) -> PathBuf {
    records.with_extension("rest.json")
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || {
        anyhow::Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
