//! What a comparison found.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bench::case::Pattern;

/// A message that goes from rank 0 round all ranks and back. With two ranks, that is a round trip.
pub const PINGPONG: &str = "pingpong";

pub fn name(pattern: Pattern) -> &'static str {
    if pattern == Pattern::SendRecv { PINGPONG } else { pattern.name() }
}

/// Tutti beside one MPI.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub mpi: String,
    pub cells: Vec<Cell>,
}

#[derive(Serialize, Deserialize)]
pub struct Cell {
    collective: String,
    bytes: usize,
    time_us: f64,
    mpi_time_us: f64,
    speedup: f64,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Cell {
    /// From each round's times. Ratios are taken within rounds, since a virtual machine's cores move between them.
    pub fn new(pattern: Pattern, bytes: usize, tutti: &[f64], mpi: &[f64]) -> Self {
        let speedup = median(mpi.iter().zip(tutti).map(|(mpi, tutti)| mpi / tutti).collect());
        let time_us = median(tutti.to_vec());
        let mpi_time_us = median(mpi.to_vec());
        Self { collective: name(pattern).into(), bytes, time_us, mpi_time_us, speedup }
    }
}

/// For each collective and size, the cell of the MPI that came closest, and that MPI's name.
fn closest(outcomes: &[Outcome]) -> Vec<(&Cell, &str)> {
    let at = |row| outcomes.iter().map(move |outcome| (&outcome.cells[row], outcome.mpi.as_str()));
    let rows = 0..outcomes.first().map_or(0, |outcome| outcome.cells.len());
    rows.filter_map(|row| at(row).min_by(|a: &(&Cell, _), b| a.0.speedup.total_cmp(&b.0.speedup))).collect()
}

/// The geometric mean of the speed-ups, and the least.
fn summary(rows: &[(&Cell, &str)]) -> (f64, f64) {
    let speedups = || rows.iter().map(|(cell, _)| cell.speedup);
    ((speedups().map(f64::ln).sum::<f64>() / rows.len() as f64).exp(), speedups().fold(f64::INFINITY, f64::min))
}

pub fn table(outcomes: &[Outcome]) -> String {
    let rows = closest(outcomes);
    let cells = |(Cell { collective, bytes, time_us, mpi_time_us, speedup }, mpi): &(&Cell, &str)| {
        let [time, mpi_time, speedup] = [time_us, mpi_time_us, speedup].map(|figure| format!("{figure:.2}"));
        [collective.to_string(), bytes.to_string(), time, mpi_time, speedup, mpi.to_string()]
    };
    let text =
        tutti_sys::text::table(&["<", "bytes", "Tutti us", "MPI us", "speed-up", "<MPI"], rows.iter().map(cells));
    let (mean, least) = summary(&rows);
    text + &format!("Tutti is {mean:.2}x as fast as the fastest MPI (geometric mean), and at least {least:.2}x.\n")
}

pub fn json(outcomes: &[Outcome], ranks: u32) -> Value {
    let (mean, least) = summary(&closest(outcomes));
    let mpis = Vec::from_iter(outcomes.iter().map(|outcome| json!({ "name": outcome.mpi, "results": outcome.cells })));
    json!({ "ranks": ranks, "mpis": mpis, "mean_speedup": mean, "least_speedup": least })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_counts_against_its_own_fastest_mpi() {
        let outcome = |mpi: &str, times: [f64; 2]| {
            // In the second round the machine is ten times slower for both.
            let cell = |time: f64| Cell::new(Pattern::SendRecv, 8, &[1.0, 10.0, 1.0], &[time, 10.0 * time, 99.0]);
            Outcome { mpi: mpi.into(), cells: times.map(cell).into() }
        };
        let outcomes = [outcome("a", [2.0, 9.0]), outcome("b", [3.0, 8.0])];
        let rows = closest(&outcomes);
        assert_eq!(Vec::from_iter(rows.iter().map(|(cell, mpi)| (cell.speedup, *mpi))), [(2.0, "a"), (8.0, "b")]);
        assert!((summary(&rows).0 - 4.0).abs() < 1e-9);
    }
}
