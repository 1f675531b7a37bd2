//! From the application's acknowledgements to the ranges that the broker stores.
//!
//! An acknowledgement only clears a bit. The driver reads the bits at most ten times a second.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::Ack;
use holdline_protocol::limits::MAX_ACKED_RANGES;
use tokio::time::{Instant, sleep_until};

use super::tenure::{SentVerdicts, Tenure};

/// The least time between two reports, and so about the work that a crash repeats.
const INTERVAL: Duration = Duration::from_millis(100);

/// A quiet subscriber reports its position this many `seq`s apart, only to shorten its next start.
const IDLE_STEP: u64 = 100_000;

/// One delivery's unacknowledged events: a bit for each offset.
pub(super) struct Ticket {
    first_seq: u64,
    unacked: Box<[AtomicU64]>,
    tenure: Arc<Tenure>,
}

impl Ticket {
    #[inline]
    pub fn ack(&self, offset: u32) {
        self.unacked[offset as usize / 64].fetch_and(!(1 << (offset % 64)), Ordering::SeqCst);
        self.tenure.note_news();
    }

    pub fn is_void(&self) -> bool {
        self.tenure.is_void()
    }
}

/// The driver's side.
pub(super) struct Acks {
    pub tenure: Arc<Tenure>,
    verdicts: SentVerdicts,
    /// The ranges as of the last report, and as of the last that was answered.
    sent: Vec<(u64, u64)>,
    stored: Vec<(u64, u64)>,
    /// Those with unacknowledged events, in order, each with the bits of its events.
    tickets: VecDeque<(Arc<Ticket>, Box<[u64]>)>,
    last_event: u64,
    /// The position at the last report.
    reported_at: u64,
    next_report: Instant,
    pub is_in_flight: bool,
}

impl Acks {
    pub fn new(position: u64) -> Self {
        Self {
            tenure: Arc::default(),
            verdicts: SentVerdicts::default(),
            sent: Vec::new(),
            stored: Vec::new(),
            tickets: VecDeque::new(),
            last_event: 0,
            reported_at: position,
            next_report: Instant::now(),
            is_in_flight: false,
        }
    }

    /// A ticket for the events at these offsets, which ascend.
    pub fn issue(
        &mut self,
        first_seq: u64,
        span: u32,
        offsets: impl Iterator<Item = u32>,
    ) -> Arc<Ticket> {
        let mut present = vec![0u64; span.div_ceil(64) as usize];
        offsets.for_each(|offset| present[offset as usize / 64] |= 1 << (offset % 64));
        let unacked = present.iter().copied().map(AtomicU64::new).collect();
        let ticket = Arc::new(Ticket { first_seq, unacked, tenure: self.tenure.clone() });
        self.tickets.push_back((ticket.clone(), present.into()));
        ticket
    }

    /// Whether the application has acknowledged something that the broker may not have.
    pub fn is_behind(&self) -> bool {
        self.is_in_flight || self.tenure.has_news()
    }

    /// Asks for a report: events were passed over, or the last report may be lost.
    pub fn note_news(&self) {
        self.tenure.note_news();
    }

    pub fn note_position(&self, position: u64) {
        if position.saturating_sub(self.reported_at) >= IDLE_STEP && self.tickets.is_empty() {
            self.note_news();
        }
    }

    /// Ends when a report is due. Cancel safe.
    pub async fn due(&self) {
        let mut pause = pin!(sleep_until(self.next_report));
        while !self.tenure.has_verdicts() {
            let has_news = self.tenure.has_news();
            if has_news && (Instant::now() >= self.next_report || !self.verdicts.is_empty()) {
                return;
            }
            tokio::select! {
                biased;
                () = self.tenure.stirred() => {}
                () = &mut pause, if has_news => return,
            }
        }
    }

    pub fn note_answer(&mut self, refusal: Option<ErrorCode>) {
        (self.is_in_flight, self.stored) = (false, std::mem::take(&mut self.sent));
        self.verdicts.answer(refusal);
    }

    /// What is newly acknowledged, given that all up to `position` has been received.
    pub fn report(&mut self, position: u64) -> Ack {
        let rejection = self.verdicts.collect(&self.tenure);
        self.tenure.clear_news();
        (self.reported_at, self.next_report, self.is_in_flight) =
            (position, Instant::now() + INTERVAL, true);
        // One reading of each word serves both passes, whatever the application does meanwhile.
        let mut holes = Vec::new();
        self.tickets.retain(|(ticket, present)| {
            let before = holes.len();
            for ((base, unacked), present) in
                (ticket.first_seq..).step_by(64).zip(&ticket.unacked).zip(present)
            {
                let unacked = unacked.load(Ordering::SeqCst);
                if let Some(highest) = (present & !unacked).checked_ilog2() {
                    self.last_event = self.last_event.max(base + u64::from(highest));
                }
                holes.extend((unacked != 0).then_some((base, unacked)));
            }
            holes.len() > before
        });

        let unacked = holes.into_iter().flat_map(|(base, bits)| {
            (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| base + bit)
        });
        let (mut ranges, mut first) = (Vec::new(), 1);
        for hole in unacked.chain([position.saturating_add(1)]) {
            ranges.extend((first < hole).then(|| (first, hole - 1)));
            first = first.max(hole.saturating_add(1));
            if hole > self.last_event || ranges.len() == MAX_ACKED_RANGES {
                break;
            }
        }
        self.sent = ranges.clone();
        ranges.retain(|range| self.stored.binary_search(range).is_err());
        Ack { ranges, last_event: self.last_event, rejection }
    }
}

impl Drop for Acks {
    fn drop(&mut self) {
        self.tenure.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_every_acknowledged_event_and_no_other() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut acks, mut events) = (Acks::new(0), Vec::new());
            for first_seq in (10..).step_by(200).take(4) {
                let offsets = Vec::from_iter((0..150).filter(|_| random.u8(..4) == 0));
                let ticket = acks.issue(first_seq, 150, offsets.iter().copied());
                events.extend(offsets.into_iter().map(|offset| (ticket.clone(), offset)));
            }
            let mut order = events.clone();
            random.shuffle(&mut order);
            let (mut ranges, mut acked) = (Vec::new(), Vec::new());
            for chunk in order.chunks(40) {
                for (ticket, offset) in chunk {
                    ticket.ack(*offset);
                    acked.push(ticket.first_seq + u64::from(*offset));
                }
                ranges.extend(acks.report(1000).ranges);
                acks.note_answer(None);
                for (ticket, offset) in &events {
                    let seq = ticket.first_seq + u64::from(*offset);
                    let is_covered =
                        ranges.iter().any(|(first, last)| (*first..=*last).contains(&seq));
                    assert_eq!(is_covered, acked.contains(&seq), "seed {seed}, seq {seq}");
                }
            }
            assert_eq!((ranges.last(), acks.tickets.len()), (Some(&(1, 1000)), 0));
            assert_eq!(acks.report(1000).ranges, []);
        }
    }
}
