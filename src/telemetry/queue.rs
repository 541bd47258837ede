//! A bounded queue of lines in front of an output that may block.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex};

const MAX_QUEUED_BYTES: usize = 4 << 20;

/// Writers never wait for the output: when it falls too far behind, their lines are refused.
pub struct Queue {
    state: Mutex<State>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    writing: bool,
}

impl Queue {
    /// Starts the thread that passes batches of whole lines to `write`.
    pub fn start(mut write: impl FnMut(&[u8]) + Send + 'static) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self {
            state: Mutex::default(),
            filled: Condvar::new(),
            emptied: Condvar::new(),
        });
        let ours = queue.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                let mut state = ours.state.lock();
                state.writing = false;
                ours.emptied.notify_all();
                ours.filled.wait_while(&mut state, |state| state.lines.is_empty());
                state.writing = true;
                let lines = mem::take(&mut state.lines);
                drop(state);
                write(&lines);
            }
        })?;
        Ok(queue)
    }

    /// Says whether there was room.
    pub fn push(&self, line: &[u8]) -> bool {
        let mut state = self.state.lock();
        let fits = state.lines.len() + line.len() <= MAX_QUEUED_BYTES;
        if fits {
            state.lines.extend_from_slice(line);
            self.filled.notify_one();
        }
        fits
    }

    pub fn flush(&self, patience: Duration) {
        let busy = |state: &mut State| state.writing || !state.lines.is_empty();
        self.emptied.wait_while_for(&mut self.state.lock(), busy, patience);
    }
}
