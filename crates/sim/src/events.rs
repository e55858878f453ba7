//! The flow fidelity: every stream of every group and channel starts when its rounds allow, and shares its links.
//!
//! Latency delays all that depends on a message, but links do not stand idle for it, since other slices are under way.
//! So it is added along the chains of messages once the streams have been timed.

use crate::Result;
use crate::analytical::Tally;
use crate::graph::Walk;
use crate::pace::{Call, Pace};
use crate::placed::Placed;
use crate::sharing::Sharing;

/// Streams that end within this share of their duration of each other end together.
const SLACK: f64 = 0.002;

/// The groups of one shape.
pub(crate) struct Job<'a> {
    pub placed: Placed<'a>,
    pub call: &'a Call,
    pub pace: Pace,
}

/// When the streams of one instance start and end, by segment and stream, before latency.
pub(crate) type Spans = Vec<[f32; 2]>;

/// Returns the spans of each instance of each job.
pub(crate) fn run(jobs: &[Job], tally: &mut Tally, progress: &dyn Fn(f64)) -> Result<Vec<Spans>> {
    let all = jobs.iter().flat_map(|job| job.placed.instances.iter().map(move |instance| (job, instance)));
    let mut runs: Vec<_> =
        all.map(|(job, instance)| (job, instance, Walk::new(job.placed.graph, job.call.segments))).collect();
    let count = |job: &Job| (job.placed.graph.streams.len() * job.call.segments) as usize;
    let mut spans: Vec<Spans> = runs.iter().map(|(job, ..)| vec![[0.0; 2]; count(job)]).collect();
    let total = spans.iter().map(Vec::len).sum::<usize>();
    let mut done = 0;

    let mut sharing = Sharing::<[u32; 3]>::new(jobs[0].placed.router.rates.len(), SLACK);
    let mut uses = Vec::new();
    let mut links = Vec::new();
    let mut ended = Vec::new();
    runs.iter_mut().for_each(|(.., walk)| walk.start(&mut drop));
    let mut stirred: Vec<_> = (0..runs.len() as u32).collect();
    while done < total {
        for run in stirred.drain(..) {
            let (Job { placed, call, pace }, instance, walk) = &mut runs[run as usize];
            for (stream, segment) in walk.ready.drain(..) {
                let messages = placed.graph.streams.of(stream).iter().map(|&it| &placed.graph.messages[it as usize]);
                let most = messages.clone().map(|it| it.share).fold(f32::MIN_POSITIVE, f32::max);
                let mut turns = 0.0_f32;
                for message in messages {
                    if placed.route(instance, message, &mut uses)?.is_far() {
                        turns = turns.max(message.turns);
                    }
                    uses.drain(..).for_each(|it| tally.add(it.link, f64::from(it.weight * (message.share / most))));
                }
                let cost =
                    |link: u32| pace.slowness[placed.router.medium(link) as usize] / placed.router.rates[link as usize];
                links.clear();
                links.extend(
                    tally.drain().map(|(link, weight)| (link, (weight * cost(link)) as f32)).filter(|it| it.1 > 0.0),
                );
                let bytes = call.bytes * placed.share * f64::from(most) / f64::from(call.segments);
                sharing.start([run, stream, segment], bytes, f64::from(turns) * pace.gap_us, &links);
            }
        }
        sharing.advance(&mut ended);
        assert!(!ended.is_empty(), "a graph that has levels completes");
        if (done + ended.len()) >> 14 != done >> 14 {
            progress(done as f64 / total as f64);
        }
        done += ended.len();
        for ([run, stream, segment], started) in ended.drain(..) {
            let (job, _, walk) = &mut runs[run as usize];
            let at = segment * job.placed.graph.streams.len() + stream;
            spans[run as usize][at as usize] = [started as f32, sharing.now as f32];
            stirred.extend(walk.ready.is_empty().then_some(run));
            walk.finish(stream, segment, &mut drop);
        }
    }
    Ok(spans)
}

impl Job<'_> {
    /// Calls `each` with the number and segment of every message of an instance, and when it leaves and has arrived.
    pub fn times(&self, instance: usize, spans: &Spans, mut each: impl FnMut(u32, u32, [f64; 2])) -> Result<()> {
        let graph = self.placed.graph;
        let pace = &self.pace;
        let hops = self.placed.hops(&self.placed.instances[instance])?;
        let latency = |message: u32| pace.latency_us(&hops[message as usize]);
        let chains = graph.chains(latency, |&time| time);
        for (at, [start, end]) in (0..).zip(spans.iter().map(|span| span.map(f64::from))) {
            for &message in graph.streams.of(at % graph.streams.len()) {
                let delay = pace.launch_us + chains[graph.messages[message as usize].steps[0] as usize];
                each(message, at / graph.streams.len(), [start + delay, end + delay + latency(message)]);
            }
        }
        Ok(())
    }
}
