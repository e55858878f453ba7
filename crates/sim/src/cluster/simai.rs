//! SimAI's topology files: a header, the ids of the switches, and a line for each link. Every GPU is its own NIC.

use super::{Cable, Cluster, GBIT, MAX_CABLES, MAX_GPUS, MAX_PER_NODE, Routing};
use crate::error::{ensure, error};
use crate::sets::Sets;
use crate::text::{self, quoted, whole};
use crate::{Gpu, Network, Result};

const RATES: [(&str, f64); 5] = [("tbps", 1e3), ("gbps", 1.0), ("mbps", 1e-3), ("kbps", 1e-6), ("bps", 1e-9)];
const DELAYS: [(&str, f64); 4] = [("ms", 1e3), ("us", 1.0), ("ns", 1e-3), ("s", 1e6)];

struct Header {
    ids: u32,
    gpus: u32,
    per_node: u32,
    nvswitches: u32,
    links: u32,
    gpu: Gpu,
}

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Gpu(u32),
    Nvswitch,
    Switch(u32),
}

/// The links within servers, which are sorted out once all are known.
struct Nvlinks {
    /// The server of each NVSwitch, by its id.
    servers: Vec<Option<u32>>,
    /// Links from one GPU to another.
    direct: Vec<Cable>,
}

pub(super) fn parse(file: &str, text: &str) -> Result<Cluster> {
    let mut lines = text::lines(text);
    let (top, words) = lines.next().unwrap_or_default();
    let header = header(&words).map_err(|cause| cause.at(file, top))?;
    // Without switches, the line of their ids is blank.
    let ids = if header.ids == header.gpus { Some((top, Vec::new())) } else { lines.next() };
    let (line, words) = ids.ok_or_else(|| error!("the line of switch ids is missing").at(file, top))?;
    let nodes = nodes(&header, &words).map_err(|cause| cause.at(file, line))?;
    let mut cluster = Cluster {
        name: Some(text::file_name(file)),
        notes: Vec::new(),
        blueprint: None,
        gpu: header.gpu,
        network: Network::Roce,
        routing: Routing::Adaptive,
        pxn: true,
        collnet: false,
        nodes: header.gpus / header.per_node,
        per_node: header.per_node,
        is_mesh: false,
        rails: header.per_node,
        ganged: 1,
        port_rate: 0.0,
        nvlink: vec![0.0; header.gpus as usize],
        nvlink_delays_us: vec![0.0; header.gpus as usize],
        switches: words[header.nvswitches as usize..].iter().map(|id| format!("switch{id}")).collect(),
        cables: Vec::new(),
        slow: Vec::new(),
        has_faults: false,
    };
    // The line on which each GPU was last seen.
    let mut seen = vec![top; header.gpus as usize];
    let mut nvlinks = Nvlinks { servers: vec![None; nodes.len()], direct: Vec::new() };
    let mut links = 0;
    for (line, words) in lines {
        let gpu = link(&mut cluster, &nodes, &mut nvlinks, &words).map_err(|cause| cause.at(file, line))?;
        gpu.into_iter().for_each(|gpu| seen[gpu as usize] = line);
        links += 1;
    }
    if links != header.links {
        return Err(error!("the header declares {} links, but the file has {links}", header.links).at(file, top));
    }
    if cluster.nvlink.iter().all(|&rate| rate == 0.0) {
        join_directly(&mut cluster, &nvlinks.direct).map_err(|cause| cause.at(file, top))?;
    } else if !nvlinks.direct.is_empty() {
        cluster.notes.push("links from GPU to GPU carry nothing, because an NVSwitch joins the GPUs".into());
    }
    if let Some(gpu) = cluster.nvlink.iter().position(|&rate| rate == 0.0).filter(|_| cluster.per_node > 1) {
        return Err(error!("the fabric is disconnected: GPU {gpu} has no link to an NVSwitch").at(file, seen[gpu]));
    }
    if let Some([one, other]) = cluster.gap(|_| true) {
        let cause = error!("the fabric is disconnected: no switches lead from GPU {one} to GPU {other}");
        let is_attached = cluster.cables.iter().any(|cable| cable.ends[0] == one);
        return Err(cause.at(file, seen[if is_attached { other } else { one } as usize]));
    }
    let access = cluster.cables.iter().filter(|cable| cable.ends[0] < header.gpus);
    cluster.port_rate = access.map(|cable| cable.rate).sum::<f64>() / f64::from(header.gpus);
    Ok(cluster)
}

/// Without NVSwitches, the GPUs that direct links join count as a host, and a GPU without any as a host by itself.
fn join_directly(cluster: &mut Cluster, direct: &[Cable]) -> Result<()> {
    let gpus = cluster.gpus();
    let mut sets = Sets::new(gpus as usize);
    for cable in direct {
        sets.join(cable.ends);
        for gpu in cable.ends.map(|gpu| gpu as usize) {
            cluster.nvlink[gpu] += cable.rate;
            cluster.nvlink_delays_us[gpu] = cluster.nvlink_delays_us[gpu].max(cable.delay_us / 2.0);
        }
    }
    let (hosts, count) = sets.numbers();
    let each = gpus / count as u32;
    let is_regular = (0..).zip(&hosts).all(|(gpu, &host)| host == gpu / each);
    ensure!(is_regular, "without NVSwitches, direct links must join sets of consecutive GPUs that are all of one size");
    ensure!(each <= MAX_PER_NODE, "direct links join {each} GPUs, and at most {MAX_PER_NODE} can be simulated");
    if each > 1 {
        cluster
            .notes
            .push(format!("direct links join {each} GPUs, and each GPU's links are shared out evenly among them"));
    } else if cluster.per_node > 1 {
        cluster.notes.push("there are no NVLinks, so each GPU counts as a host and all data crosses the fabric".into());
    }
    cluster.is_mesh = true;
    cluster.nodes = count as u32;
    cluster.per_node = each;
    cluster.rails = each;
    Ok(())
}

fn header(words: &[&str]) -> Result<Header> {
    let [ids, per_node, nvswitches, switches, links, gpu] = *words else {
        let expected = "nodes, GPUs a server, NVSwitches, other switches, links and the GPU's type";
        return Err(error!("the header has {} words instead of 6: {expected}", words.len()));
    };
    let ids = whole(ids, "the number of nodes", 1..=2 * MAX_GPUS)?;
    let per_node = whole(per_node, "the GPUs of a server", 1..=MAX_PER_NODE)?;
    let nvswitches = whole(nvswitches, "the number of NVSwitches", 0..=ids - 1)?;
    let gpus = ids - nvswitches - whole(switches, "the number of other switches", 0..=ids - nvswitches - 1)?;
    ensure!(gpus <= MAX_GPUS, "{gpus} GPUs are over the limit of {MAX_GPUS}");
    ensure!(gpus % per_node == 0, "{gpus} GPUs do not fill servers of {per_node}");
    let known = Gpu::in_name(gpu).ok_or_else(|| error!("{} is not a known type of GPU", quoted(gpu)))?;
    Ok(Header {
        ids,
        gpus,
        per_node,
        nvswitches,
        links: whole(links, "the number of links", 0..=MAX_CABLES)?,
        gpu: known,
    })
}

/// What each id stands for.
fn nodes(header: &Header, words: &[&str]) -> Result<Vec<Node>> {
    let declared = (header.ids - header.gpus) as usize;
    ensure!(words.len() == declared, "the header declares {declared} switches, but this line has {}", words.len());
    let mut nodes: Vec<_> = (0..header.ids).map(Node::Gpu).collect();
    for (at, word) in (0_u32..).zip(words) {
        let id = whole(word, "a switch's id", header.gpus..=header.ids - 1)?;
        let node = at.checked_sub(header.nvswitches).map_or(Node::Nvswitch, |it| Node::Switch(header.gpus + it));
        ensure!(std::mem::replace(&mut nodes[id as usize], node) == Node::Gpu(id), "switch {id} is listed twice");
    }
    Ok(nodes)
}

fn quantity(word: &str, what: &str, units: &[(&str, f64)], low: f64) -> Result<f64> {
    let lower = word.to_ascii_lowercase().replace("b/s", "bps");
    // To ns-3 a capital B is a byte, though nobody who writes all in capitals means that.
    let bits = if word.contains("Bps") || word.contains("B/s") { 8.0 } else { 1.0 };
    let value =
        units.iter().find_map(|(unit, scale)| Some(lower.strip_suffix(unit)?.parse::<f64>().ok()? * scale * bits));
    value.filter(|value| (low..=1e7).contains(value)).ok_or_else(|| error!("{} is not {what}", quoted(word)))
}

/// Adds a link. Returns the GPU at its end, if any.
fn link(cluster: &mut Cluster, nodes: &[Node], nvlinks: &mut Nvlinks, words: &[&str]) -> Result<Option<u32>> {
    let [one, other, rate, delay, loss] = *words else {
        return Err(error!("a link has 5 words, not {}: two ids, a rate, a delay and an error rate", words.len()));
    };
    let id = |word| whole(word, "an id", 0..=nodes.len() as u32 - 1).map(|id| id as usize);
    let one = id(one)?;
    let other = id(other)?;
    let low = one.min(other);
    let high = one.max(other);
    // What is lost is sent again.
    let kept = 1.0 - text::number(loss, "the error rate", 0.0..=0.99)?;
    let rate = quantity(rate, "a rate such as 400Gbps", &RATES, 1e-6)? * GBIT * kept;
    let delay_us = quantity(delay, "a delay such as 0.0005ms", &DELAYS, 0.0)?;
    match (nodes[low], nodes[high]) {
        (Node::Gpu(gpu), Node::Nvswitch) => {
            let own = cluster.host(gpu);
            let host = *nvlinks.servers[high].get_or_insert(cluster.host(gpu));
            ensure!(host == own, "NVSwitch {high} joins GPUs of server {host} and of server {own}");
            cluster.nvlink[gpu as usize] += rate;
            cluster.nvlink_delays_us[gpu as usize] = cluster.nvlink_delays_us[gpu as usize].max(delay_us);
        }
        (Node::Gpu(from) | Node::Switch(from), Node::Switch(to)) if from != to => {
            cluster.cables.push(Cable { ends: [from, to], rate, delay_us });
        }
        (Node::Gpu(from), Node::Gpu(to)) if from != to => {
            nvlinks.direct.push(Cable { ends: [from, to], rate, delay_us })
        }
        _ if one == other => return Err(error!("{one} is linked to itself")),
        _ => return Err(error!("{one} and {other} cannot be linked: an NVSwitch has links only to GPUs")),
    }
    Ok(Some(low as u32).filter(|&gpu| gpu < cluster.gpus()))
}
