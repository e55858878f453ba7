//! Schedules as files, in Tutti's format and in MSCCL's.

mod fuzz;
mod msccl;
mod programs;
mod text;

use tutti_plan::file;

/// Why `source` is refused.
#[track_caller]
fn refusal(source: &str) -> String {
    file::read(source).map(|proved| proved.proof()).expect_err(source.get(..2000).unwrap_or(source)).to_string()
}

/// Checks that each replacement of the first `old` by `new` is refused with a message that starts with `start`.
#[track_caller]
fn check_damage(good: &str, cases: &[(&str, &str, &str)]) {
    for (old, new, start) in cases {
        assert!(good.contains(old), "{old}");
        let message = refusal(&good.replacen(old, new, 1));
        assert!(message.starts_with(start), "{new}: {message}");
    }
}
