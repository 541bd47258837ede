//! A bounded queue of lines in front of an output that may block.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex};

const MAX_QUEUED_BYTES: usize = 4 << 20;

/// Writers never wait for the output: when it falls too far behind, their lines are refused.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    writing: bool,
    closed: bool,
}

impl Queue {
    /// Starts the thread that passes batches of whole lines to `write`. It rests for `pause` after
    /// each, so that a busy writer does not pay for waking it with every line.
    pub fn start(
        pause: Duration,
        mut write: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let queue = Arc::<Self>::default();
        let ours = queue.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            while let Some(lines) = ours.take() {
                write(&lines);
                ours.state.lock().writing = false;
                ours.emptied.notify_all();
                thread::sleep(pause);
            }
        })?;
        Ok(queue)
    }

    fn take(&self) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.filled.wait_while(&mut state, |state| state.lines.is_empty() && !state.closed);
        state.writing = !state.lines.is_empty();
        state.writing.then(|| mem::take(&mut state.lines))
    }

    /// Takes the parts of one line, and says whether there was room.
    pub fn push(&self, parts: &[&[u8]]) -> bool {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut state = self.state.lock();
        let fits = state.lines.len() + length <= MAX_QUEUED_BYTES;
        if fits {
            parts.iter().for_each(|part| state.lines.extend_from_slice(part));
            self.filled.notify_one();
        }
        fits
    }

    pub fn flush(&self, deadline: Instant) {
        let busy = |state: &mut State| state.writing || !state.lines.is_empty();
        self.emptied.wait_while_until(&mut self.state.lock(), busy, deadline);
    }

    /// The thread ends once it has written what is queued.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.filled.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stuck_output_costs_lines_and_not_time() {
        let (_release, stuck) = mpsc::channel::<()>();
        let queue = Queue::start(Duration::ZERO, move |_| _ = stuck.recv()).unwrap();
        let line = vec![b'x'; 1 << 20];
        let taken = (0..20).filter(|_| queue.push(&[&line])).count();
        assert!((4..=8).contains(&taken), "{taken}");
    }
}
