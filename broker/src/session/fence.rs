//! Closes a client's old connection when its new one arrives.
//!
//! Batch numbers already keep a late resend from doing harm. This frees the old connection, which
//! after a dead link would otherwise stay open, since an idle publisher is expected to be silent.

use std::sync::Mutex;

use hashbrown::HashMap;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Claim, Id};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Fences(Mutex<HashMap<Id, (u64, CancellationToken)>>);

/// Marks a connection as its client's newest, until dropped.
pub(super) struct Fence<'a> {
    fences: &'a Fences,
    claim: Claim,
    pub superseded: CancellationToken,
}

impl Fences {
    pub fn is_connected(&self, client: Id) -> bool {
        self.0.lock().unwrap().contains_key(&client)
    }

    pub(super) fn claim(&self, claim: Claim) -> Result<Fence<'_>, ErrorCode> {
        let mut newest = self.0.lock().unwrap();
        if newest.get(&claim.client).is_some_and(|(other, _)| *other >= claim.connection) {
            return Err(ErrorCode::SUPERSEDED);
        }
        let superseded = CancellationToken::new();
        if let Some((_, older)) =
            newest.insert(claim.client, (claim.connection, superseded.clone()))
        {
            older.cancel();
        }
        Ok(Fence { fences: self, claim, superseded })
    }
}

impl Drop for Fence<'_> {
    fn drop(&mut self) {
        let mut newest = self.fences.0.lock().unwrap();
        if !self.superseded.is_cancelled() {
            newest.remove(&self.claim.client);
        }
    }
}
