//! A call's messages, one by one, with what each depends on.

use serde::Serialize;

use crate::Result;
use crate::events::{Job, Spans};
use crate::graph::{FABRIC_SWITCH, Graph, Lists, NONE, NVSWITCH};

/// One message of one segment.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Flow {
    /// Its place in the list.
    pub id: u32,
    /// Which of the groups that make the call it is in.
    pub group: u32,
    /// The ring of the group's [`Channels`](crate::Channels) whose order of ranks it follows.
    pub order: u32,
    /// Its lane in the schedules.
    pub lane: u8,
    /// Its pass over the chunks.
    #[serde(rename = "tile")]
    pub segment: u32,
    /// The sending rank, or none for a switch.
    pub source: Option<u32>,
    /// The receiving rank, or none for a switch.
    pub destination: Option<u32>,
    /// `nvlink`, `network`, `pxn` for both of those, `nvswitch` or `collnet`.
    pub via: &'static str,
    /// The payload.
    pub bytes: f64,
    /// When its first byte leaves.
    pub start_us: f64,
    /// When its last byte has arrived.
    pub end_us: f64,
    /// The flows that its sender receives whole before it starts.
    pub after: Vec<u32>,
    /// The flows whose slices it folds or passes on as they come.
    pub fed_by: Vec<u32>,
}

/// The latest messages that were received before a round.
fn before(graph: &Graph, received: &Lists, round: u32) -> Vec<u32> {
    let mut found = Vec::new();
    let mut open = Vec::from_iter(graph.rounds.get(round as usize).into_iter().flat_map(|it| it.waits));
    while let Some(round) = open.pop() {
        if round != NONE {
            let round = &graph.rounds[round as usize];
            let known = found.len();
            found.extend(round.steps.clone().flat_map(|step| received.of(step)));
            open.extend(round.waits.into_iter().filter(|_| found.len() == known));
        }
    }
    found.sort_unstable();
    found.dedup();
    found
}

pub(crate) fn list(jobs: &[Job], spans: &[Spans]) -> Result<Vec<Flow>> {
    let mut flows = Vec::new();
    let mut spans = spans.iter();
    for job in jobs {
        let graph = job.placed.graph;
        let cluster = job.placed.router.cluster;
        let received = Lists::new(graph.round_of.len(), (0..).zip(&graph.messages).map(|(at, it)| (it.steps[1], at)));
        for ((at, instance), spans) in job.placed.instances.iter().enumerate().zip(&mut spans) {
            let first = flows.len() as u32;
            let count = graph.messages.len() as u32;
            flows.resize((first + count * job.call.segments) as usize, Flow::default());
            job.times(at, spans, |number, segment, [start_us, end_us]| {
                let message = &graph.messages[number as usize];
                let id = |number: &u32| first + segment * count + number;
                let ends @ [from, to] = instance.ends(message);
                let [source, destination] = ends.map(|end| (end < FABRIC_SWITCH).then_some(end));
                let via = match () {
                    () if ends.contains(&NVSWITCH) => "nvswitch",
                    () if ends.contains(&FABRIC_SWITCH) => "collnet",
                    () if cluster.host(from) == cluster.host(to) => "nvlink",
                    () if job.placed.pxn && cluster.rail(from) != cluster.rail(to) => "pxn",
                    () => "network",
                };
                flows[id(&number) as usize] = Flow {
                    id: id(&number),
                    group: instance.group,
                    order: instance.order,
                    lane: message.lane,
                    segment,
                    source,
                    destination,
                    via,
                    bytes: f64::from(
                        (job.call.bytes * job.placed.share / f64::from(job.call.segments)) as f32 * message.share,
                    ),
                    start_us,
                    end_us,
                    after: before(graph, &received, graph.round_of[message.steps[0] as usize]).iter().map(id).collect(),
                    fed_by: received.of(message.steps[0]).iter().map(id).collect(),
                };
            })?;
        }
    }
    Ok(flows)
}
