//! Keeps a pipeline from deadlocking on its own backlog.
//!
//! A handler that publishes before it acknowledges is stuck if its publish waits for the backlog to
//! shrink. The broker cannot tell that publisher from the others, so it finds out: when
//! acknowledgements stop, it lets one waiting publisher through a little. If they start again, that
//! one has earned more. A publisher that only adds to the backlog earns nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use holdline_protocol::frame::Id;
use holdline_protocol::limits::TARGET_BATCH_BYTES;
use tokio::time::Instant;

/// No acknowledgement for this long is a stall. Clients send theirs three times as often.
pub const STALL: Duration = Duration::from_millis(300);

/// Trials that bring nothing come ever more rarely, down to this.
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);

/// A handler may write this much for each byte that it acknowledges, and never stall.
const EARNING_RATE: u64 = 16;

/// The most publishers that are remembered after they have stopped asking.
const MAX_IDLE_ACCOUNTS: usize = 1024;

pub(super) struct Overdraft {
    accounts: BTreeMap<Id, Account>,
    opened: u64,
    max_balance: u64,
    acked_bytes: u64,
    moved_at: Instant,
    patience: Duration,
    /// The least patience while the backlog is far past its limit.
    deep_patience: Duration,
}

struct Account {
    /// Those that asked first are tried first.
    order: u64,
    balance: u64,
    has_spent: bool,
    trials: u32,
    asked_at: Instant,
}

impl Overdraft {
    pub fn new(max_balance: u64, now: Instant) -> Self {
        Self {
            accounts: BTreeMap::new(),
            opened: 0,
            max_balance,
            acked_bytes: 0,
            moved_at: now,
            patience: STALL,
            deep_patience: STALL,
        }
    }

    pub fn note_acked(&mut self, bytes: u64, now: Instant) {
        (self.acked_bytes, self.moved_at, self.patience) = (self.acked_bytes + bytes, now, STALL);
    }

    /// A publisher that is refused must ask again within [`STALL`].
    ///
    /// A very slow subscriber looks like a handler that keeps stalling, and a flood would earn from
    /// it. So while the overdraft `is_deep`, each stall must last twice as long as the one before:
    /// the slow subscriber soon acknowledges within that, and a real handler only has to wait.
    pub fn admits(&mut self, publisher: Id, is_deep: bool, now: Instant) -> bool {
        self.account(publisher, now).asked_at = now;
        if !is_deep {
            self.deep_patience = STALL;
        }
        if now - self.moved_at >= self.patience.max(self.deep_patience) {
            self.deep_patience = LONGEST_PATIENCE.min(self.deep_patience * 2);
            self.break_stall(now);
        }
        self.account(publisher, now).balance > 0
    }

    pub fn spend(&mut self, publisher: Id, bytes: u64, now: Instant) {
        let account = self.account(publisher, now);
        (account.balance, account.has_spent) = (account.balance.saturating_sub(bytes), true);
        self.moved_at = now;
    }

    fn account(&mut self, publisher: Id, now: Instant) -> &mut Account {
        self.opened += 1;
        let order = self.opened;
        self.accounts.entry(publisher).or_insert(Account {
            order,
            balance: 0,
            has_spent: false,
            trials: 0,
            asked_at: now,
        })
    }

    fn break_stall(&mut self, now: Instant) {
        let is_waiting =
            |account: &Account| account.balance == 0 && now - account.asked_at <= 2 * STALL;
        let earned = std::mem::take(&mut self.acked_bytes)
            .saturating_mul(EARNING_RATE)
            .min(self.max_balance);
        let mut has_refilled = false;
        for account in self.accounts.values_mut() {
            if std::mem::take(&mut account.has_spent) && earned > 0 {
                has_refilled |= is_waiting(account);
                (account.balance, account.trials) = (account.balance.max(earned), 0);
            }
        }
        let waiting = self.accounts.values_mut().filter(|account| is_waiting(account));
        if !has_refilled
            && let Some(account) = waiting.min_by_key(|account| (account.trials, account.order))
        {
            // Each gets its first trial promptly.
            if account.trials > 0 {
                self.patience = LONGEST_PATIENCE.min(self.patience * 2);
            }
            (account.balance, account.trials) = (TARGET_BATCH_BYTES as u64, account.trials + 1);
        }
        if self.accounts.len() > MAX_IDLE_ACCOUNTS {
            self.accounts.retain(|_, account| now - account.asked_at <= 2 * STALL);
        }
        self.moved_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes admitted for a flood and for a handler, over ten minutes.
    fn admitted(acks_need_handler: bool) -> [u64; 2] {
        let (flood, handler) = (Id([0; 16]), Id([1; 16]));
        let mut now = Instant::now();
        let (mut overdraft, mut admitted) = (Overdraft::new(1 << 26, now), [0; 2]);
        for _ in 0..600_000 {
            now += Duration::from_millis(1);
            for (publisher, bytes) in [(flood, 65_536), (handler, 3_000)] {
                if overdraft.admits(publisher, false, now) {
                    overdraft.spend(publisher, bytes, now);
                    admitted[usize::from(publisher == handler)] += bytes;
                } else if acks_need_handler {
                    continue;
                }
                if publisher == handler {
                    overdraft.note_acked(1_000, now);
                }
            }
        }
        admitted
    }

    #[test]
    fn a_handler_runs_at_nearly_full_speed_and_a_flood_gets_one_batch() {
        let [flood, handler] = admitted(true);
        assert!(flood == 65_536 && handler > 3_000 * 580_000, "{flood} and {handler}");
    }

    #[test]
    fn a_very_slow_subscriber_soon_stops_feeding_a_flood_once_the_overdraft_is_deep() {
        let (flood, mut now) = (Id([0; 16]), Instant::now());
        let (mut overdraft, mut last_admitted) = (Overdraft::new(1 << 26, now), 0);
        for tick in 0..6000 {
            now += Duration::from_millis(100);
            if tick % 50 == 0 {
                overdraft.note_acked(100_000, now);
            }
            if overdraft.admits(flood, true, now) {
                overdraft.spend(flood, 65_536, now);
                last_admitted = tick;
            }
        }
        assert!((1..600).contains(&last_admitted), "{last_admitted}");
    }

    #[test]
    fn no_one_overdraws_while_acknowledgements_flow() {
        assert_eq!(admitted(false), [0, 0]);
    }
}
