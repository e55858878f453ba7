//! How `tutti status` and `tutti trace` name ranks and show their ranking.

use std::fmt::Write;

use serde_json::{Value, json};
use tutti_runtime::Straggler;
use tutti_runtime::inspect::Identity;
use tutti_sys::text::plain;

/// How many ranks a ranking names, and how many ranges a list of ranks has.
const MOST_RANKS: usize = 3;
const MOST_RANGES: usize = 4;

/// `1 rank` or `2 ranks`.
pub fn count(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// Ascending ranks as `0-4,6`, cut short if there are many ranges.
pub fn ranges(ranks: impl Iterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(ranks);
    let mut runs = ranks.chunk_by(|&one, &next| one + 1 == next);
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown = Vec::from_iter(runs.by_ref().take(MOST_RANGES).map(range)).join(",");
    match runs.map(<[u32]>::len).sum() {
        0usize => shown,
        hidden => format!("{shown} and {hidden} more"),
    }
}

pub fn place(identity: &Identity) -> String {
    format!("process {} on host {}", identity.pid, plain(&identity.host))
}

pub fn describe<'a>(ranking: &[Straggler], identity: impl Fn(usize) -> &'a Identity) -> String {
    let mut text = String::new();
    let slow = Vec::from_iter(ranking.iter().filter(|it| it.is_slow));
    for straggler in slow.iter().take(MOST_RANKS) {
        let (rank, percent) = (straggler.rank, 100.0 * straggler.recent_cost);
        let place = place(identity(rank));
        let _ = writeln!(
            text,
            "rank {rank} is slow ({place}): it has recently cost the others {percent:.0} % of their time"
        );
    }
    if slow.len() > MOST_RANKS {
        let _ = writeln!(text, "{} are slow in all", count(slow.len(), "rank"));
    }
    let mut by_delay = Vec::from_iter(ranking);
    by_delay.sort_by_key(|it| std::cmp::Reverse(it.delayed_others));
    let seconds = |it: &Straggler| format!("{:.2} s", it.delayed_others.as_secs_f64());
    let longest =
        Vec::from_iter(by_delay.iter().take(MOST_RANKS).map(|it| format!("rank {} for {}", it.rank, seconds(it))));
    let median = by_delay.get(by_delay.len() / 2).filter(|_| by_delay.len() > MOST_RANKS);
    let median = median.map_or(String::new(), |it| format!("; the median rank for {}", seconds(it)));
    let verdict = if slow.is_empty() { "no rank is steadily slow; " } else { "" };
    let _ = writeln!(text, "{verdict}kept others waiting: {}{median}", longest.join(", "));
    text
}

pub fn to_json<'a>(ranking: &[Straggler], identity: impl Fn(usize) -> &'a Identity) -> Value {
    let describe = |it: &Straggler| {
        json!({
            "rank": it.rank,
            "hostname": identity(it.rank).host,
            "pid": identity(it.rank).pid,
            "delayed_others_s": it.delayed_others.as_secs_f64(),
            "recent_cost": it.recent_cost,
            "slow": it.is_slow,
        })
    };
    ranking.iter().map(describe).collect()
}
