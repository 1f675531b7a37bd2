//! Makes publishers wait before the log passes its limit or the disk fills, so that
//! acknowledgements, commands and cleaning still have room.

use std::io;
use std::sync::Arc;

use holdline_journal::keep_reserve;
use holdline_protocol::frame::Delay;
use tracing::{error, info, warn};

use crate::Config;
use crate::commit::gate::{Block, Cause, Gate};
use crate::limits::{FREE_MARGIN_BYTES, RESERVE_BYTES};
use crate::log::Log;

/// Ticks at the limit before it is worth a warning. Cleaning that merely lags catches up sooner.
const TICKS_BEFORE_WARNING: u32 = 8;

pub struct Space {
    gate: Arc<Gate>,
    wait_from_bytes: u64,
    max_bytes: u64,
    segment_bytes: u64,
    /// How much had been written at the last look, and the growth that calls for the next.
    looked_at: Option<u64>,
    look_every: u64,
    has_reserve: bool,
    is_device_full: bool,
    is_log_full: bool,
    ticks_at_limit: u32,
}

impl Space {
    pub fn new(config: &Config, gate: Arc<Gate>) -> Self {
        Self {
            gate,
            wait_from_bytes: config.target_bytes() + 2 * config.segment_bytes(),
            max_bytes: config.max_bytes,
            segment_bytes: config.segment_bytes(),
            looked_at: None,
            look_every: 0,
            has_reserve: false,
            is_device_full: false,
            is_log_full: false,
            ticks_at_limit: 0,
        }
    }

    pub fn look_again(&mut self) {
        self.looked_at = None;
        self.ticks_at_limit = if self.is_log_full { self.ticks_at_limit + 1 } else { 0 };
        if self.ticks_at_limit == TICKS_BEFORE_WARNING {
            warn!(
                "publishers are waiting: the log is at --max-disk, and nothing in it may be removed; \
                 see `holdline subscriptions list`, or raise the limit"
            );
        }
    }

    pub fn is_log_lastingly_full(&self) -> bool {
        self.ticks_at_limit >= TICKS_BEFORE_WARNING
    }

    pub fn note_full(&mut self, log: &Log) {
        self.has_reserve = false;
        self.set_device_full(log, true);
    }

    pub fn watch(&mut self, log: &Log, has_any_holder: impl FnOnce() -> bool) -> io::Result<()> {
        let written = log.sink.written_bytes();
        if !self.is_log_full && self.looked_at.is_some_and(|then| written < then + self.look_every)
        {
            return Ok(());
        }
        self.looked_at = Some(written);
        let used = log.sink.reader().bytes();
        self.is_log_full = used >= self.wait_from_bytes && log.sink.leads();
        let block = self.is_log_full.then(|| Block {
            holder: None,
            delay: Delay::DiskFull,
            filters: None,
            may_overdraw: used < self.max_bytes && has_any_holder(),
            is_deep: false,
        });
        self.gate.set(Cause::Log, block);

        self.look_every = self.segment_bytes / 4;
        let storage = log.sink.reader().storage();
        let Some(free) = storage.free_bytes() else {
            self.set_device_full(log, false);
            return Ok(());
        };
        // A small device keeps a small margin.
        let margin =
            FREE_MARGIN_BYTES.min(free.saturating_add(used) / 16).max(4 * self.reserve_bytes());
        self.look_every = self.look_every.min(margin / 4);
        if free < margin {
            self.note_full(log);
        } else {
            self.has_reserve =
                self.has_reserve || keep_reserve(storage, self.reserve_bytes() as usize)?;
            self.set_device_full(log, !self.has_reserve);
        }
        Ok(())
    }

    fn reserve_bytes(&self) -> u64 {
        RESERVE_BYTES.min(self.segment_bytes)
    }

    fn set_device_full(&mut self, log: &Log, is_full: bool) {
        log.sink.replica().inspect(|replica| replica.note_disk_full(is_full));
        if std::mem::replace(&mut self.is_device_full, is_full) == is_full {
            return;
        }
        if is_full && !log.sink.leads() {
            error!("the disk is nearly full; free some space, or lower --max-disk");
        } else if is_full {
            error!(
                "publishers are waiting: the disk is full; free some space, or lower --max-disk"
            );
        } else {
            info!("the disk has room again");
        }
        let block = Block {
            delay: Delay::DiskFull,
            filters: None,
            may_overdraw: false,
            is_deep: false,
            holder: None,
        };
        self.gate.set(Cause::Device, is_full.then_some(block));
    }
}
