//! The exhaustive search, which shows how close the tuner and the cost model come to the best.

use tutti_plan::Choice;
use tutti_plan::{Collective, Hierarchy, Query, Strategy};

use crate::Result;
use crate::candidates::{Candidates, distinct};
use crate::paired_timing::{Effort, least, time_in_turns};
use crate::stopwatch::{EVERYBODY, Event, Stopwatch};

/// Among many close choices the fastest sample is partly luck, so this many run again.
const FINALISTS: usize = 4;

/// The exhaustive search for one collective.
pub struct Comparison {
    /// The time of the search alone.
    pub seconds: f64,
    /// How many combinations of size and choice it timed.
    pub combinations: usize,
    /// One for each size.
    pub rows: Vec<Row>,
}

/// The default, tuned and searched choices at one size, with their nanoseconds in a paired timing of their own.
pub struct Row {
    /// The size of the larger buffer.
    pub bytes: u64,
    /// In that order.
    pub entries: [(Choice, f64); 3],
}

impl Row {
    /// Each one's time over the least of the three.
    pub fn ratios(&self) -> [f64; 3] {
        let times = self.entries.each_ref().map(|(_, time)| *time);
        times.map(|time| time / least(times))
    }
}

impl Comparison {
    /// Sizes past the `tuned` choices run as they would with the table, which is by the cost model.
    pub(crate) fn run(
        watch: &mut impl Stopwatch,
        candidates: Candidates,
        collective: Collective,
        sizes: &[u64],
        tuned: &[Choice],
    ) -> Result<Self> {
        let mut this = Self { seconds: 0.0, combinations: 0, rows: Vec::new() };
        for (at, &bytes) in sizes.iter().enumerate() {
            let query = candidates.query(collective, bytes);
            let begun = watch.seconds();
            let event = Event { teams: EVERYBODY, query };
            let mut all = Vec::new();
            for strategy in strategies(candidates, &query) {
                all.extend(candidates.cuts(watch, &query, &strategy)?);
            }
            this.combinations += all.len();
            let finalists = fastest(watch, event, all, Effort::SURVEY, FINALISTS)?;
            let searched = fastest(watch, event, finalists, Effort::RACE, 1)?.remove(0);
            this.seconds += watch.seconds() - begun;

            let default = candidates.default(&query);
            let three = [default.clone(), tuned.get(at).cloned().unwrap_or(default), searched];
            let mut different = Vec::new();
            let places = three.each_ref().map(|choice| {
                different.iter().position(|known| known == choice).unwrap_or_else(|| {
                    different.push(choice.clone());
                    different.len() - 1
                })
            });
            let times = time_in_turns(
                watch,
                event,
                &different,
                if different.len() > 1 { Effort::AUDIT } else { Effort::RACE },
            )?;
            this.rows.push(Row { bytes, entries: places.map(|at| (different[at].clone(), times[at])) });
        }
        Ok(this)
    }
}

fn fastest(
    watch: &mut impl Stopwatch,
    event: Event,
    choices: Vec<Choice>,
    effort: Effort,
    count: usize,
) -> Result<Vec<Choice>> {
    if choices.len() == 1 {
        return Ok(choices);
    }
    let mut timed: Vec<_> = time_in_turns(watch, event, &choices, effort)?.into_iter().zip(choices).collect();
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(timed.into_iter().take(count).map(|(_, choice)| choice).collect())
}

/// Every flat algorithm, and every hierarchy with every algorithm at each stage, but no two with the same schedules.
fn strategies(candidates: Candidates, query: &Query) -> Vec<Strategy> {
    let combinations = |modelled: Hierarchy| {
        let mut all = vec![modelled.clone()];
        for (at, (stage, first)) in modelled.stages().iter().enumerate() {
            let algorithms =
                distinct([first.clone()].into_iter().chain(stage.algorithms().cloned()), &stage.query(query));
            let varied =
                |it: &Hierarchy| Vec::from_iter(algorithms.iter().map(|other| it.clone().with(at, other.clone())));
            all = all.iter().flat_map(varied).collect();
        }
        all
    };
    let layered = candidates.hierarchies(query).into_iter().flat_map(combinations).map(Strategy::Layered);
    layered
        .chain(candidates.flat(query).into_iter().chain(candidates.files(query)).map(|choice| choice.strategy))
        .collect()
}
