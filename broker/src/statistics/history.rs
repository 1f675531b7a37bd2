//! The last ten minutes by the second, so that a chart is full from the moment that it is opened.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use hdrhistogram::Histogram;
use holdline_protocol::report::Sample;
use tokio::time::Instant;

use super::Totals;
use crate::limits::TICK;

const SECONDS: usize = 600;

/// What counts as recent: for rates, and for the latencies of a broker that is seldom used.
const RATE_SECONDS: usize = 5;
const LATENCY_SECONDS: usize = 60;

const MAX_MICROS: u64 = 3_600_000_000;

pub struct History {
    /// Of the second under way, in microseconds.
    confirms: Mutex<Histogram<u32>>,
    past: Mutex<Past>,
}

struct Past {
    samples: VecDeque<Sample>,
    /// When the last was taken, and the totals then.
    at: Instant,
    counts: [u64; 3],
}

impl History {
    pub(super) fn new(at: Instant) -> Self {
        let confirms = Histogram::new_with_max(MAX_MICROS, 2).expect("the bounds are sound");
        let past = Past { samples: VecDeque::new(), at, counts: [0; 3] };
        Self { confirms: confirms.into(), past: past.into() }
    }

    pub(super) fn note_confirm(&self, waited: Duration) {
        self.confirms.lock().unwrap().saturating_record(waited.as_micros() as u64);
    }

    /// Takes a sample at the tick that is nearest to each second.
    pub fn tick(&self, totals: &Totals, wall_millis: impl FnOnce() -> u64) {
        let (past, now) = (&mut *self.past.lock().unwrap(), Instant::now());
        let elapsed = now - past.at;
        if elapsed + TICK / 2 < Duration::from_secs(1) {
            return;
        }
        let counts = [&totals.stored_events, &totals.stored_bytes, &totals.delivered_events]
            .map(|one| one.get());
        let rate = |index: usize| {
            ((counts[index] - past.counts[index]) as f64 / elapsed.as_secs_f64()).round()
        };
        let mut sample = Sample {
            time_ms: wall_millis(),
            stored_per_second: rate(0),
            stored_bytes_per_second: rate(1),
            delivered_per_second: rate(2),
            ..Sample::default()
        };
        let mut confirms = self.confirms.lock().unwrap();
        if !confirms.is_empty() {
            sample.confirm_p50_us = Some(confirms.value_at_quantile(0.5));
            sample.confirm_p99_us = Some(confirms.value_at_quantile(0.99));
            confirms.reset();
        }
        if past.samples.len() == SECONDS {
            past.samples.pop_front();
        }
        past.samples.push_back(sample);
        (past.at, past.counts) = (now, counts);
    }

    /// Oldest first.
    pub fn latest(&self, seconds: usize) -> Vec<Sample> {
        let samples = &self.past.lock().unwrap().samples;
        samples.range(samples.len().saturating_sub(seconds)..).copied().collect()
    }

    /// The mean of the last few, with the latest latencies.
    pub fn recent(&self) -> Sample {
        let samples = self.latest(LATENCY_SECONDS);
        let few = &samples[samples.len().saturating_sub(RATE_SECONDS)..];
        let mean = |rate: fn(&Sample) -> f64| {
            few.iter().fold(0.0, |sum, one| sum + rate(one)) / few.len().max(1) as f64
        };
        let timed = samples.iter().rfind(|sample| sample.confirm_p50_us.is_some());
        Sample {
            time_ms: few.last().map_or(0, |last| last.time_ms),
            stored_per_second: mean(|sample| sample.stored_per_second),
            stored_bytes_per_second: mean(|sample| sample.stored_bytes_per_second),
            delivered_per_second: mean(|sample| sample.delivered_per_second),
            ..timed.copied().unwrap_or_default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_second_has_its_own_rate_and_latencies_and_only_ten_minutes_are_kept() {
        let (history, totals) = (History::new(Instant::now()), Totals::default());
        for tick in 1..=4 * 700 {
            tokio::time::advance(TICK).await;
            totals.stored_events.add(if tick > 4 * 699 { 15 } else { 5 });
            if tick == 4 * 690 {
                (1..=100).for_each(|micros| history.note_confirm(Duration::from_micros(micros)));
            }
            history.tick(&totals, || tick * 250);
        }
        let (all, recent) = (history.latest(usize::MAX), history.recent());
        assert_eq!((all.len(), all[0].time_ms, all[599].stored_per_second), (600, 101_000, 60.0));
        assert_eq!(all.iter().filter(|sample| sample.confirm_p50_us.is_some()).count(), 1);
        assert_eq!(
            (recent.stored_per_second, recent.confirm_p50_us, recent.confirm_p99_us),
            (28.0, Some(50), Some(99))
        );
    }
}
