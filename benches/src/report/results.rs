//! What a run measured, and its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;

use crate::contenders::{Contender, Lineup, Role};
use crate::rows::Row;

/// Every contender's time on one job, in microseconds. Those that did not run it are left out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Times {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ours_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor_us: Option<f64>,
    peers_us: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    routes_us: BTreeMap<String, f64>,
    /// What each contender ran.
    #[serde(default)]
    pub(crate) implementations: BTreeMap<String, String>,
    /// What the checks of the outputs found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) remarks: Vec<String>,
}

impl Times {
    pub(crate) fn insert(&mut self, contender: &Contender, us: f64, implementation: &str) {
        let name = contender.name.to_owned();
        if !implementation.is_empty() {
            self.implementations.insert(name.clone(), implementation.into());
        }
        match contender.role {
            Role::Ours => self.ours_us = Some(us),
            Role::Floor => self.floor_us = Some(us),
            Role::Route => self.routes_us.extend([(name, us)]),
            Role::Peer => self.peers_us.extend([(name, us)]),
        }
    }

    /// Each contender's name and time.
    fn all(&self) -> impl Iterator<Item = (&str, f64)> {
        let peers = self.routes_us.iter().chain(&self.peers_us).map(|(name, &us)| (&name[..], us));
        let named = |name, us: Option<f64>| us.map(|us| (name, us));
        named("ours", self.ours_us).into_iter().chain(peers).chain(named("floor", self.floor_us))
    }

    /// The time of the contender with this name.
    pub(crate) fn of(&self, contender: &str) -> Option<f64> {
        self.all().find_map(|(name, us)| (name == contender).then_some(us))
    }

    /// That contender's time over ours.
    pub(crate) fn ratio_to(&self, contender: &str) -> Option<f64> {
        Some(self.of(contender)? / self.ours_us?)
    }

    /// The fastest peer's time over ours.
    pub(crate) fn ratio(&self) -> Option<f64> {
        Some(self.peers_us.values().copied().reduce(f64::min)? / self.ours_us?)
    }

    /// Our time over the floor's.
    pub(crate) fn over_floor(&self) -> Option<f64> {
        Some(self.ours_us? / self.floor_us?)
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.all().map(|(name, us)| format!("{name} {us:.2} µs")).format(", "))?;
        self.remarks.iter().try_for_each(|remark| write!(f, "; {remark}"))
    }
}

/// A row and its times: one object of the JSON file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(flatten)]
    pub(crate) row: Row,
    #[serde(flatten)]
    pub(crate) times: Times,
    /// For a varied row, the index of its plain one, which comes earlier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) beside: Option<usize>,
}

/// All that a run measured. The records have a file of their own.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Run {
    #[serde(skip)]
    pub(crate) records: Vec<Record>,
    /// The machine and the turns, in words.
    pub(crate) setting: String,
    #[serde(default)]
    pub(crate) lineup: Lineup,
    /// The limit on the instructions.
    pub(crate) isa: Option<String>,
    /// Each chain's name and times.
    pub(crate) chains: Vec<(String, Times)>,
}

impl Run {
    /// Writes the records to `path`, and the rest beside it: `run.json` and `run.rest.json`. Each
    /// is replaced at once, so a run that is cut off keeps the rows that it has saved.
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let lines: Vec<_> = self.records.iter().map(serde_json::to_string).try_collect()?;
        let records = format!("[\n{}\n]\n", lines.join(",\n"));
        let rest = serde_json::to_string_pretty(self)? + "\n";
        for (path, text) in [(path, records), (&rest_path(path), rest)] {
            let draft = path.with_added_extension("part");
            let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Reads what [`Self::save`] wrote. The records alone will do, as a run of `lineup`.
    pub(crate) fn load(path: &Path, lineup: Lineup) -> Result<Self> {
        let (records, rest) = (read(path)?, rest_path(path));
        Ok(Self {
            records,
            ..if rest.exists() { read(&rest)? } else { Self { lineup, ..Self::default() } }
        })
    }

    /// Each varied row, after its time per byte over its plain row's, and before that row.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (f64, &Row, &Row)> {
        let per_byte = |it: &Record| Some(it.times.ours_us? / it.row.tensor_bytes() as f64);
        self.records.iter().filter_map(move |varied| {
            let plain = self.records.get(varied.beside?)?;
            Some((per_byte(varied)? / per_byte(plain)?, &varied.row, &plain.row))
        })
    }

    /// The names of the contenders that ran any row: ours, the peers', the floor's.
    pub(crate) fn contenders(&self) -> Vec<&str> {
        let names = self.records.iter().flat_map(|record| record.times.all()).map(|(name, _)| name);
        names.unique().sorted_by_key(|&name| (name != "ours", name == "floor", name)).collect()
    }
}

/// `None` if there are no values.
pub(crate) fn geometric_mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Some(values.geometric_mean()).filter(|mean| !mean.is_nan())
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
