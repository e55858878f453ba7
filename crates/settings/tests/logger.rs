//! A program can route Tutti's log. A process has one logger, so this is a test program of its own.

use std::sync::Mutex;

use tutti_settings::{Level, Settings};

struct Recorder(Mutex<Vec<String>>);

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(format!("{} {} {}", record.target(), record.level(), record.args()));
    }

    fn flush(&self) {}
}

#[test]
fn the_programs_logger_gets_the_lines_that_the_setting_asks_for() {
    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    log::set_logger(&RECORDER).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let mut settings = Settings::default();
    settings.set("log", "info").unwrap();
    for level in [Level::Warn, Level::Info, Level::Debug] {
        settings.log(level, format_args!("a line"));
    }
    assert_eq!(*RECORDER.0.lock().unwrap(), ["tutti WARN a line", "tutti INFO a line"]);
}
