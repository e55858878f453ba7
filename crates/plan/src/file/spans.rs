//! Finds the [`Span`] that yields a list of chunks.

use crate::{Span, Window};

/// Within a span, one chunk follows another in at most four ways: in a run or between runs, with or without a wrap.
const MOST_GAPS: usize = 4;

/// The span of `list`, if it has one. Equal lists get equal spans.
///
/// A buffer has `chunks` chunks. The list's are distinct and below `limit`, which is more than `chunks` where an
/// alltoall's scratch is larger than its input.
pub(super) fn fit(list: &[u32], chunks: u32, limit: u32) -> Option<Span> {
    if list.is_empty() {
        return Some(Span::EMPTY);
    }
    let lowest = *list.iter().min()?;
    let highest = *list.iter().max()?;
    if highest < chunks
        && let Some(span) = fit_in(list, Window::ALL, chunks)
    {
        return Some(span);
    }
    let mut gaps = vec![1];
    for at in 1..list.len() {
        if !gaps.contains(&gap(list, at)) {
            gaps.push(gap(list, at));
        }
        if gaps.len() > MOST_GAPS {
            return None;
        }
    }
    // A gap that wraps is shorter by the size of the window.
    let extent = highest - lowest + 1;
    let differences =
        gaps.iter().flat_map(|wide| gaps.iter().filter_map(move |narrow| (wide - narrow).try_into().ok()));
    let sizes = [extent].into_iter().chain(differences).filter(|size| (extent..=limit).contains(size));
    sizes.map(|size| Window { base: lowest.min(limit - size), size }).find_map(|window| fit_in(list, window, chunks))
}

fn gap(list: &[u32], at: usize) -> i64 {
    i64::from(list[at]) - i64::from(list[at - 1])
}

fn fit_in(list: &[u32], window: Window, chunks: u32) -> Option<Span> {
    let size = i64::from(window.len(chunks));
    let start = list[0] - window.base;
    let len = list.len() as u32;
    let span = match (1..list.len()).find(|&at| (gap(list, at) - 1) % size != 0) {
        Some(run) => Span::strided(start, len, run as u32, list[run] as i32 - list[0] as i32),
        None => Span::range(start, len),
    };
    Some(Span { window, ..span }).filter(|span| span.iter(chunks).eq(list.iter().copied()))
}

/// How many of the first chunks of two equally long lists make a span in both, without a wrap.
pub(super) fn fitting_prefix(lists: [&[u32]; 2]) -> usize {
    let mut runs = [None; 2];
    let mut continues = |side: usize, at: usize| {
        let list = lists[side];
        match runs[side] {
            Some(run) => gap(list, at) == if at.is_multiple_of(run) { gap(list, run) } else { 1 },
            None => {
                runs[side] = (gap(list, at) != 1).then_some(at);
                true
            }
        }
    };
    let len = lists[0].len();
    (1..len).find(|&at| !(continues(0, at) && continues(1, at))).unwrap_or(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_span_of_distinct_chunks_is_found_from_its_list() {
        const CHUNKS: u32 = 9;
        const LIMIT: u32 = 12;
        let windows = (1..=LIMIT).flat_map(|size| (0..=LIMIT - size).map(move |base| Window { base, size }));
        let mut found = 0;
        for window in windows.filter(|window| window.base % 2 == 0) {
            let size = window.size;
            for (start, len) in (0..size).flat_map(|start| (1..=size).map(move |len| (start, len))) {
                for (run, stride) in (1..=len).flat_map(|run| (-(size as i32)..0).map(move |stride| (run, stride))) {
                    let list = Vec::from_iter(Span { start, len, run, stride, window }.iter(CHUNKS));
                    if (1..list.len()).all(|at| !list[..at].contains(&list[at])) {
                        let span = fit(&list, CHUNKS, LIMIT).unwrap_or_else(|| panic!("{list:?}"));
                        assert!(span.iter(CHUNKS).eq(list));
                        assert!(span.window.base + span.window.len(CHUNKS) <= LIMIT);
                        found += 1;
                    }
                }
            }
        }
        assert!(found > 10_000);
    }

    #[test]
    fn an_irregular_list_is_cut_where_its_pattern_ends() {
        let list = [0, 1, 4, 5, 8, 10, 11];
        assert_eq!(fit(&list, 16, 16), None);
        assert_eq!(fitting_prefix([&list, &[0, 1, 2, 3, 4, 5, 6]]), 5);
        assert_eq!(fitting_prefix([&list, &[9, 7, 5, 4, 3, 2, 1]]), 3);
    }
}
