//! The rank as a program of its own.

fn main() {
    std::process::exit(tutti_launcher_tests::tutti_rank_main());
}
