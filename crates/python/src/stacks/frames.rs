//! Turns what `faulthandler` has written into stacks that are the same on ranks that do the same.

use tutti_core::Stacks;

/// How many of the main thread's innermost frames a summary has, and how many of the program's own.
const INNERMOST: usize = 4;
const OWN: usize = 3;

/// `library` is the folder of Python's own modules.
pub fn parse(dump: &str, main_thread: u64, library: &str) -> Stacks {
    let mut main = Vec::new();
    let mut others = Vec::new();
    for thread in dump.split("\n\n") {
        let (head, frames) = thread.split_once('\n').unwrap_or_default();
        let frames = Vec::from_iter(frames.lines().map(str::trim).filter(|line| !line.starts_with('<')));
        if head.contains(&format!("0x{main_thread:016x}")) {
            main = frames;
        } else if !frames.is_empty() {
            others.push(frames);
        }
    }
    others.sort_unstable();

    let mut text = String::new();
    for (title, frames) in [("main thread", &main)].into_iter().chain(others.iter().map(|it| ("another thread", it))) {
        text += &format!("{title}, innermost call first:\n");
        text.extend(frames.iter().map(|frame| format!("  {frame}\n")));
    }
    Stacks { summary: summarise(&main, library), text }
}

/// A thread that waits for a data loader is deep in libraries, so the program's own frames are added to the innermost.
fn summarise(frames: &[&str], library: &str) -> Vec<String> {
    let is_own = |frame: &str| {
        let file = frame.strip_prefix("File \"").unwrap_or("<frozen");
        let is_python = file.starts_with("<frozen") || (!library.is_empty() && file.starts_with(library));
        !(is_python || file.contains("/site-packages/") || file.contains("/dist-packages/"))
    };
    let own = Vec::from_iter((0..frames.len()).filter(|&at| is_own(frames[at])).take(OWN));
    let line = |at: usize| if at < INNERMOST || own.contains(&at) { frames[at].into() } else { "...".to_string() };
    let mut lines = Vec::from_iter((0..frames.len()).map(line));
    lines.dedup_by(|one, other| one == "..." && other == "...");
    lines
}
