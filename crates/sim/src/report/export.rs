//! Flows as JSON and CSV, and timelines in the JSON that Perfetto opens.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::Flow;
use crate::workload::Step;

/// Writes `{"version": 1, "flows": [...]}`.
///
/// # Errors
///
/// Those of `out`, as for the other writers.
pub fn flows_json(flows: &[Flow], out: &mut dyn Write) -> io::Result<()> {
    out.write_all(b"{\"version\":1,\"flows\":")?;
    serde_json::to_writer(&mut *out, flows)?;
    out.write_all(b"}\n")
}

/// Writes a row for each flow, with spaces between the flows of a list. No cell holds a user's text.
pub fn flows_csv(flows: &[Flow], out: &mut dyn Write) -> io::Result<()> {
    let mut out = csv::Writer::from_writer(out);
    out.write_record(
        "id,group,order,lane,tile,source,destination,via,bytes,start_us,end_us,after,fed_by,version".split(','),
    )?;
    for Flow { id, group, order, lane, segment, source, destination, via, bytes, start_us, end_us, after, fed_by } in
        flows
    {
        let [after, fed_by] = [after, fed_by].map(|ids| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "));
        out.serialize((
            id,
            group,
            order,
            lane,
            segment,
            source,
            destination,
            via,
            bytes,
            start_us,
            end_us,
            after,
            fed_by,
            1,
        ))?;
    }
    out.flush()
}

/// A named time on a named track of a numbered process.
struct Slice {
    process: (u32, String),
    track: String,
    name: String,
    times_us: [f64; 2],
    details: Value,
}

/// Slices must come in the order of their starts. Those that overlap on a track go to copies of it.
fn trace(slices: impl Iterator<Item = Slice>, out: &mut dyn Write) -> io::Result<()> {
    let nanoseconds = |us: f64| (us * 1000.0).round();
    let (mut processes, mut threads) = (BTreeMap::<u32, BTreeMap<String, Vec<(u32, f64)>>>::new(), 0);
    write!(out, "{{\"traceEvents\":[")?;
    let mut separator = "";
    let mut emit = |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    for Slice { process: (number, process), track, name, times_us, details } in slices {
        let pid = number + 1;
        let [start, end] = times_us.map(nanoseconds);
        if !processes.contains_key(&pid) {
            emit(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": process } }))?;
        }
        let copies = processes.entry(pid).or_default().entry(track.clone()).or_default();
        let free = copies.iter().position(|&(_, busy_until)| busy_until <= start).unwrap_or(copies.len());
        if free == copies.len() {
            threads += 1;
            copies.push((threads, 0.0));
            emit(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": threads, "args": { "name": track } }))?;
        }
        copies[free].1 = end;
        let ts = start / 1000.0;
        let dur = (end - start) / 1000.0;
        emit(
            json!({ "ph": "X", "name": name, "pid": pid, "tid": copies[free].0, "ts": ts, "dur": dur, "args": details }),
        )?;
    }
    writeln!(out, "\n]}}")
}

/// Writes a process for each rank, with a track for each order.
pub fn flows_trace(flows: &[Flow], out: &mut dyn Write) -> io::Result<()> {
    let mut flows: Vec<_> = flows.iter().collect();
    flows.sort_by(|one, other| one.start_us.total_cmp(&other.start_us));
    let slice = |flow: &Flow| {
        let rank = flow.source.or(flow.destination).unwrap_or(0);
        let name = match (flow.source, flow.destination) {
            (Some(_), Some(peer)) => format!("to rank {peer}"),
            (Some(_), None) => "to the switch".into(),
            _ => "from the switch".into(),
        };
        let track = format!("order {}", flow.order);
        let details = json!({ "id": flow.id, "bytes": flow.bytes, "via": flow.via });
        Slice { process: (rank, format!("rank {rank}")), track, name, times_us: [flow.start_us, flow.end_us], details }
    };
    trace(flows.into_iter().map(slice), out)
}

/// Writes a process for each stage, with a track for what it waits for and one for each kind of call beside that.
pub fn step_trace(step: &Step, out: &mut dyn Write) -> io::Result<()> {
    let slice = |span: &crate::workload::Span| {
        let background = span.call.filter(|_| span.is_background);
        let name = span.call.map_or(span.name.to_string(), |(group, collective)| format!("{group} {collective}"));
        Slice {
            process: (span.stage, format!("stage {}", span.stage)),
            track: background.map_or("main".into(), |(group, _)| format!("{group} calls")),
            name,
            times_us: span.times_us,
            details: json!({ "layer": &*span.name }),
        }
    };
    trace(step.spans.iter().map(slice), out)
}
