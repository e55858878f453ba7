//! Measured tables of one collective over sizes, and the constants that fit them.
//!
//! A table's loss is its mean relative error, plus that from 64 MiB.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::search::search;
use super::sheet::{self, Row};
use super::{Score, log, stem};
use crate::accuracy::CallKind;
use crate::analytical::Profile;
use crate::constants::Owner;
use crate::error::{ensure, error};
use crate::pace::Call;
use crate::text::{self, quoted};
use crate::{Blueprint, Constants, Gpu, Library, Network, Operation, Options, Result, Simulator};

const SMALLEST: u64 = 1 << 10;
const LARGE: f64 = (64 << 20) as f64;
const TRIALS: u32 = 80_000;
/// A run of nccl-tests in equal steps can have very many sizes, and the fit's time grows with them.
const MOST_SIZES: usize = 64;

/// What a table was measured on. What is left out is as its file says, or as in the GPU's usual host.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// What was run.
    pub operation: Option<Operation>,
    /// The kind of GPU.
    pub gpu: Option<Gpu>,
    /// How many hosts.
    pub nodes: Option<u32>,
    /// The ranks of a host.
    pub gpus_per_node: Option<u32>,
    /// The kind of fabric.
    pub network: Option<Network>,
    /// The NICs of a host.
    pub nics_per_node: Option<u32>,
    /// The rate of each.
    pub nic_gbit: Option<f64>,
    /// What `NCCL_ALGO` forced.
    pub algorithm: Option<String>,
}

impl Setup {
    /// One of its hosts.
    pub(super) fn host(&self, gpu: Gpu) -> Blueprint {
        let usual = Blueprint::of(gpu);
        Blueprint {
            gpus_per_node: self.gpus_per_node.unwrap_or(usual.gpus_per_node),
            network: self.network.unwrap_or(usual.network),
            nics_per_node: self.nics_per_node,
            nic_gbit: self.nic_gbit.unwrap_or(usual.nic_gbit),
            ..usual
        }
    }
}

pub(super) struct Table {
    name: String,
    pub file: PathBuf,
    pub kind: CallKind,
    /// Tables of one site are left out of a fit together.
    site: String,
    cluster: String,
    /// Whose constants it can move.
    pub owners: Vec<Owner>,
    is_rack: bool,
    rows: Vec<(Call, Rc<Profile>, f64)>,
}

impl Table {
    /// `measured` has the line in `file`, the bytes and the microseconds of each size.
    fn new(name: String, setup: &Setup, file: &str, mut measured: Vec<(usize, u64, f64)>) -> Result<Self> {
        let operation = setup.operation.ok_or_else(|| error!("it does not name its collective; give --collective"))?;
        let gpu = setup.gpu.ok_or_else(|| error!("it does not name its GPUs; give --gpu"))?;
        let nodes = setup.nodes.ok_or_else(|| error!("it does not list its hosts; give --nodes"))?;
        let blueprint = Blueprint { nodes, ..setup.host(gpu) };
        // A rack's time is mostly its NVLinks', so it says little about the fabric or about other hosts' protocols.
        let is_rack = blueprint.hosts_per_domain() > 1;
        let mut owners = vec![Owner::Gpu(gpu.twin())];
        owners.extend((!is_rack).then_some(Owner::All));
        owners.extend((!is_rack && blueprint.nodes > 1).then_some(Owner::Fabric(blueprint.network)));
        let cluster = blueprint.build()?;
        let options = Options { library: Library::Nccl, algorithm: setup.algorithm.clone(), ..Options::default() };
        let simulator = Simulator::new(&cluster, options)?;
        let team = simulator.everyone();
        measured.retain(|&(_, bytes, _)| bytes >= SMALLEST);
        ensure!(!measured.is_empty(), "there is no size from {SMALLEST} bytes on");
        let mut rows = Vec::new();
        for &(line, bytes, time_us) in measured.iter().step_by(measured.len().div_ceil(MOST_SIZES)) {
            ensure!((1e-3..1e12).contains(&time_us), "{file}:{line}: {time_us} is not a time in microseconds");
            let (call, profile) = team.prepare(operation, bytes).map_err(|cause| cause.at(file, line))?;
            rows.push((call, profile, time_us));
        }
        // A name such as `h100_site_2x8_ar` starts with its site's.
        let is_word = |word: &&str| !word.starts_with(|first: char| first.is_ascii_digit());
        let site = name.split('_').take_while(is_word).collect::<Vec<_>>().join("_");
        let kind = CallKind::of(&cluster, operation, cluster.gpus());
        Ok(Self { name, file: file.into(), kind, site, cluster: cluster.to_string(), owners, is_rack, rows })
    }

    fn errors(&self, constants: &Constants) -> (f64, Option<f64>) {
        let mut all = 0.0;
        let mut large = 0.0;
        let mut count = 0.0;
        for (call, profile, measured_us) in &self.rows {
            let error = (profile.time_us(constants, call) / measured_us - 1.0).abs();
            all += error;
            if call.bytes >= LARGE {
                large += error;
                count += 1.0;
            }
        }
        (all / self.rows.len() as f64, (count > 0.0).then_some(large / count))
    }

    pub fn score(&self, constants: &Constants) -> Score {
        let (all, large) = self.errors(constants);
        let cluster = Some(self.cluster.clone());
        Score { name: self.name.clone(), error: 100.0 * all, large_error: large.map(|it| 100.0 * it), cluster }
    }
}

/// `given`, with what one run's output says where that has nothing.
fn setup_of_run(run: &log::Run, file: &str, given: &Setup, notes: &mut Vec<String>) -> Result<Setup> {
    let mut setup = given.clone();
    setup.operation = run.named.or(given.operation).or(log::program(&text::file_name(file))).or(run.implied());
    if let Some(name) = run.gpu.as_ref().filter(|_| given.gpu.is_none()) {
        let unknown = || error!("{} is not a known GPU; name the nearest with --gpu", quoted(name));
        let gpu = Gpu::in_name(name).ok_or_else(unknown)?;
        ensure!(
            !gpu.is_card_in(name),
            "{} is a PCIe card, which lacks the NVSwitch of the simulated {gpu}; --gpu {gpu} takes it for that",
            quoted(name)
        );
        setup.gpu = Some(gpu);
    }
    if let Some((name, gpu)) = run.gpu.as_ref().zip(setup.gpu).filter(|(name, gpu)| !gpu.is_exactly(name)) {
        notes.push(format!("{file} ran on {}, which is simulated as {gpu}, with that GPU's NVLink", quoted(name)));
    }
    if given.nodes.is_none() || given.gpus_per_node.is_none() {
        let listed = run.placement()?;
        setup.nodes = given.nodes.or(listed.map(|[nodes, _]| nodes));
        setup.gpus_per_node = given.gpus_per_node.or(listed.map(|[_, each]| each));
    }
    let ranks = setup.operation.and_then(|operation| run.implied_ranks(operation));
    if let Some((ranks, gpu)) = ranks.zip(setup.gpu) {
        let most = setup.gpus_per_node.unwrap_or(gpu.datasheet().per_node).max(1);
        let nodes = *setup.nodes.get_or_insert_with(|| {
            notes.push(format!(
                "{file} lists no hosts, so its {ranks} ranks are taken to fill them; --nodes says otherwise"
            ));
            ranks.div_ceil(most)
        });
        let each = *setup.gpus_per_node.get_or_insert(ranks / nodes.max(1));
        let product = u64::from(nodes) * u64::from(each);
        ensure!(
            product == u64::from(ranks),
            "its bus bandwidth is that of {ranks} ranks, not of {nodes} hosts of {each}"
        );
    }
    if setup.nodes > Some(1) && (given.nic_gbit.is_none() || given.network.is_none()) {
        notes.push(format!("{file} does not name its NICs; --fabric, --nics-per-node and --nic-gbit do"));
    }
    if run.damaged > 0 {
        notes.push(format!("{file} has {} rows with NCCL's log in them, which are left out", run.damaged));
    }
    Ok(setup)
}

/// The runs in a file of nccl-tests' output.
pub(super) fn read_log(path: &Path, given: &Setup, notes: &mut Vec<String>) -> Result<Vec<Table>> {
    let (file, text) = text::read_lossy(path)?;
    let runs = log::parse(&file, &text)?;
    let is_alone = runs.len() == 1;
    let mut tables = Vec::new();
    for run in runs {
        let line = run.rows[0].0;
        let name = if is_alone { stem(&file) } else { format!("{}:{line}", stem(&file)) };
        let table = setup_of_run(&run, &file, given, notes).and_then(|setup| Table::new(name, &setup, &file, run.rows));
        tables.push(table.map_err(|cause| cause.within(&file))?);
    }
    notes.dedup();
    Ok(tables)
}

fn setup_of_row(row: &Row, given: &Setup) -> Result<Setup> {
    // NVLink is not the fabric between domains, and `rdma` does not say which that is.
    let is_fabric = |name: &&str| !name.to_ascii_lowercase().starts_with("nvl") && !name.eq_ignore_ascii_case("rdma");
    let network = row.text("fabric").and_then(|names| names.split('+').find(is_fabric)).map(str::parse).transpose()?;
    let mut settings = row.text("env").unwrap_or_default().split([';', ' ']);
    Ok(Setup {
        operation: row.text("collective").map(Operation::of_test).transpose()?.or(given.operation),
        gpu: row.named("gpu")?.or(given.gpu),
        nodes: row.whole("nodes")?.or(given.nodes),
        gpus_per_node: row.whole("gpus_per_node")?.or(given.gpus_per_node),
        network: network.or(given.network),
        nics_per_node: row.whole("nics_per_node")?.or(given.nics_per_node),
        nic_gbit: row.real("nic_gbit")?.or(given.nic_gbit),
        algorithm: settings.find_map(|it| it.strip_prefix("NCCL_ALGO=")).map(String::from).or(given.algorithm.clone()),
    })
}

/// The table `NAME.csv` beside an index, or else nccl-tests' output in `NAME.log`.
fn read_named(index: &Path, name: &str, setup: &Setup, notes: &mut Vec<String>) -> Result<Vec<Table>> {
    let [sheet, log] = ["csv", "log"].map(|ending| index.with_file_name(format!("{name}.{ending}")));
    if !sheet.exists() && log.exists() {
        return read_log(&log, setup, notes);
    }
    Ok(vec![read_sheet(&sheet, name.into(), setup)?])
}

/// The table in a CSV file.
pub(super) fn read_sheet(path: &Path, name: String, setup: &Setup) -> Result<Table> {
    let (file, rows) = sheet::read(path, &["bytes", "time_us"])?;
    let point = |row: &Row| Ok((row.line, row.needed("bytes", Row::whole)?, row.needed("time_us", Row::real)?));
    let points = rows.iter().map(|row| point(row).map_err(|cause: crate::Error| cause.at(&file, row.line)));
    Table::new(name, setup, &file, points.collect::<Result<_>>()?)
}

/// The tables of the runs that an `index.csv` lists.
pub(super) fn read_index(index: &Path, given: &Setup, only: &[String], notes: &mut Vec<String>) -> Result<Vec<Table>> {
    let (file, rows) = sheet::read(index, &["name", "collective", "gpu", "nodes", "gpus_per_node"])?;
    let mut tables = Vec::new();
    for row in &rows {
        let mut add = || {
            let name = row.text("name").ok_or_else(|| error!("the row has no name"))?;
            let is_scored = row.flag("scored")? != Some(false);
            if if only.is_empty() { is_scored } else { only.iter().any(|start| name.starts_with(start)) } {
                for table in read_named(index, name, &setup_of_row(row, given)?, notes)? {
                    tables.push(Table { site: row.text("cluster").map_or(table.site, String::from), ..table });
                }
            }
            Ok(())
        };
        add().map_err(|cause: crate::Error| cause.at(&file, row.line))?;
    }
    ensure!(!tables.is_empty(), "{file} lists no run to score");
    Ok(tables)
}

pub(super) fn with_mean(mut scores: Vec<Score>) -> Vec<Score> {
    let mean = |errors: Vec<f64>| (!errors.is_empty()).then(|| errors.iter().sum::<f64>() / errors.len() as f64);
    let error = mean(scores.iter().map(|score| score.error).collect());
    let large_error = mean(scores.iter().filter_map(|score| score.large_error).collect());
    scores.extend(error.map(|error| Score { name: "mean".into(), error, large_error, cluster: None }));
    scores
}

/// Racks are fitted last, since they depend on constants that they do not move.
pub(super) fn fit(tables: &[&Table], start: &Constants) -> Constants {
    [false, true].into_iter().fold(start.clone(), |start, is_rack| {
        let tables: Vec<_> = tables.iter().filter(|table| table.is_rack == is_rack).collect();
        let is_free = |owner: Owner, _: &str| tables.iter().any(|table| table.owners.contains(&owner));
        let loss = |at: usize, constants: &Constants, moved: Option<&[Owner]>| {
            let is_moved = moved.is_none_or(|moved| tables[at].owners.iter().any(|owner| moved.contains(owner)));
            Ok(is_moved.then(|| tables[at].errors(constants)).map(|(all, large)| all + large.unwrap_or(0.0)))
        };
        search(&start, is_free, TRIALS, tables.len(), loss).expect("the loss of a table cannot fail")
    })
}

pub(super) fn held_out_scores(tables: &[Table], start: &Constants, progress: fn(&str, f64)) -> Vec<Score> {
    let mut fitted = BTreeMap::new();
    let score = |(at, table): (usize, &Table)| {
        progress("leaving out each cluster", at as f64 / tables.len() as f64);
        let others = || fit(&Vec::from_iter(tables.iter().filter(|other| other.site != table.site)), start);
        table.score(fitted.entry(table.site.clone()).or_insert_with(others))
    };
    tables.iter().enumerate().map(score).collect()
}
