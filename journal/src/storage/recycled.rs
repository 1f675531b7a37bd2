//! Memory for reads, used again and again. Each thread that reads would otherwise keep what it has
//! freed, and fresh memory must be cleared.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

/// Sizes are rounded up to this, so that those of similar reads agree. Smaller ones are not kept.
const STEP_BYTES: usize = 80 * 1024;

const MAX_SPARE_BYTES: usize = 8 * 1024 * 1024;

/// Oldest first.
static SPARE: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());

pub(super) struct Recycled(Vec<u8>);

impl Recycled {
    pub fn at_least(length: usize) -> Self {
        if length < STEP_BYTES / 2 {
            return Self(vec![0; length]);
        }
        let (length, mut spare) = (length.next_multiple_of(STEP_BYTES), SPARE.lock().unwrap());
        let found =
            spare.iter().rposition(|one| (length..=length + length / 4).contains(&one.len()));
        let found = found.and_then(|index| spare.remove(index));
        drop(spare);
        Self(found.unwrap_or_else(|| vec![0; length]))
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        if self.len() >= STEP_BYTES {
            let mut spare = SPARE.lock().unwrap();
            spare.push_back(std::mem::take(&mut self.0));
            while spare.iter().map(Vec::len).sum::<usize>() > MAX_SPARE_BYTES {
                spare.pop_front();
            }
        }
    }
}

impl Deref for Recycled {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Recycled {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
