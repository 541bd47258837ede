//! The log: one line an event on stderr, rate-limited, and never blocking whoever logs.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber, callsite};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::queue::Queue;

/// Each statement in the code may log this many lines at once, and then this many a second.
const BURST: f64 = 200.0;
const LINES_PER_SECOND: f64 = 10.0;
const MAX_LINE_BYTES: usize = 4096;

static QUEUE: OnceLock<Arc<Queue>> = OnceLock::new();

pub fn start(level: Level) -> io::Result<()> {
    let queue = Queue::start(|lines| drop(io::stderr().write_all(lines)))?;
    let queue = QUEUE.get_or_init(|| queue).clone();
    let log = Log { queue, allowances: Mutex::default() };
    // What libraries log, Doorman reports in its own words.
    let ours = Targets::new().with_target("doorman", level);
    let subscriber = tracing_subscriber::registry().with(log).with(ours);
    tracing::subscriber::set_global_default(subscriber).map_err(io::Error::other)
}

/// Gives queued lines a moment to get out before the process ends.
pub fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(Duration::from_secs(1));
    }
}

struct Log {
    queue: Arc<Queue>,
    allowances: Mutex<HashMap<callsite::Identifier, Allowance>>,
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let now = Instant::now();
        let statement = event.metadata().callsite();
        let verdict =
            self.allowances.lock().entry(statement).or_insert(Allowance::full(now)).spend(now);
        if !verdict.is_some_and(|skipped| self.queue.push(line(event, skipped).as_bytes())) {
            metrics::counter!("doorman_log_lines_dropped_total").increment(1);
        }
    }
}

fn line(event: &Event, skipped: u64) -> String {
    let mut message = String::new();
    event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
    message.truncate(message.floor_char_boundary(MAX_LINE_BYTES));
    if skipped > 0 {
        let _ = write!(message, " ({skipped} similar lines skipped)");
    }
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    let mut line = format!("{time} {:>5} ", event.metadata().level());
    // Text from the cluster or a client must not start a line of its own, or drive the terminal.
    for c in message.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line + "\n"
}

/// A token bucket.
struct Allowance {
    lines: f64,
    counted: Instant,
    skipped: u64,
}

impl Allowance {
    fn full(now: Instant) -> Self {
        Self { lines: BURST, counted: now, skipped: 0 }
    }

    /// If a line may go out, how many were skipped before it.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        self.lines = BURST.min(self.lines + (now - self.counted).as_secs_f64() * LINES_PER_SECOND);
        self.counted = now;
        if self.lines < 1.0 {
            self.skipped += 1;
            return None;
        }
        self.lines -= 1.0;
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_the_next_line_says_by_how_much() {
        let start = Instant::now();
        let mut allowance = Allowance::full(start);
        assert_eq!((0..1000).filter_map(|_| allowance.spend(start)).count(), 200);
        assert_eq!(allowance.spend(start + Duration::from_secs(1)), Some(800));
    }
}
