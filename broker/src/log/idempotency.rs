//! The idempotency keys seen lately, each with the `seq` of its first event.

use std::collections::VecDeque;
use std::hash::Hasher;

use hashbrown::HashMap;
use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::frame::Id;
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

/// A topic and a key in 128 bits. The hash is keyed, so no publisher can aim at another's event.
pub type Digest = (u64, u64);

#[derive(Serialize, Deserialize)]
pub struct IdempotencyKeys {
    secret: Id,
    /// With `seq` and time, oldest first.
    entries: VecDeque<(Digest, u64, u64)>,
    #[serde(skip)]
    seqs: HashMap<Digest, u64>,
}

impl Default for IdempotencyKeys {
    fn default() -> Self {
        Self { secret: Id::random(), entries: VecDeque::new(), seqs: HashMap::new() }
    }
}

impl IdempotencyKeys {
    pub fn restore_index(&mut self) {
        self.seqs = self.entries.iter().map(|(digest, seq, _)| (*digest, *seq)).collect();
    }

    /// `None` if the event has no key. An empty one is a variable that was never set.
    pub fn digest(&self, batch: &Batch, slot: &Slot) -> Option<Digest> {
        let key = batch.metadata(slot).idempotency_key().filter(|key| !key.is_empty())?;
        let mut hasher = SipHasher13::new_with_key(&self.secret.0);
        // No topic holds a NUL, so the two parts cannot run together.
        [batch.topic(slot).as_str(), "\0", key]
            .iter()
            .for_each(|part| hasher.write(part.as_bytes()));
        Some(hasher.finish128().as_u64())
    }

    pub fn first_seq(&self, digest: Digest) -> Option<u64> {
        self.seqs.get(&digest).copied()
    }

    pub fn note(&mut self, first_seq: u64, batch: &Batch, now: u64) {
        if !batch.fields().idempotency_key() {
            return;
        }
        for slot in batch.slots() {
            if let Some(digest) = self.digest(batch, &slot) {
                let seq = first_seq + u64::from(slot.offset);
                self.entries.push_back((digest, seq, now));
                self.seqs.insert(digest, seq);
            }
        }
    }

    /// Keeps at most `most` keys, none from before `oldest`.
    pub fn forget(&mut self, oldest: u64, most: usize) {
        while let Some(&(digest, seq, time)) = self.entries.front()
            && (time < oldest || self.entries.len() > most)
        {
            self.entries.pop_front();
            // The key may have been used again since.
            if self.first_seq(digest) == Some(seq) {
                self.seqs.remove(&digest);
            }
        }
    }
}
