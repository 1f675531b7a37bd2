//! The limits that an operator can set. `docs/configuration.md` gives the reason for each default.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use holdline_protocol::limits::{
    MAX_CLIENT_FRAME_BYTES, MAX_FILTERS, MAX_METADATA_BYTES, MAX_TOPIC_BYTES, MAX_TOPIC_LEVELS,
    MIN_FRAME_LIMIT_BYTES,
};

use super::{KIB, MAX_FLIGHTS, MIB};

/// A limit's name or value is wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidLimit(String);

macro_rules! limits {
    ($($name:ident: $type:ty = $default:expr, $parse:ident($range:expr);)*) => {
        #[derive(Clone, Debug)]
        pub struct Limits {
            $(pub $name: $type,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Limits {
            pub fn set(&mut self, name: &str, value: &str) -> Result<(), InvalidLimit> {
                let unfit = |rule| InvalidLimit(format!("the limit `{name}` takes {rule}"));
                match name {
                    $(stringify!($name) => self.$name = $parse(value.trim(), $range).map_err(unfit)?,)*
                    _ => {
                        let known = [$(stringify!($name)),*].join(", ");
                        return Err(InvalidLimit(format!("there is no limit {name:?}; there are {known}")));
                    }
                }
                Ok(())
            }
        }
    };
}

const ANY: RangeInclusive<usize> = 1..=usize::MAX;

/// The most that MQTT can say. As limits, they are none.
const LONGEST_KEEP_ALIVE: Duration = Duration::from_secs(u16::MAX as u64);
const NEVER_EXPIRES: Duration = Duration::from_secs(u32::MAX as u64);

limits! {
    connections: usize = 100_000, count(ANY);
    connections_per_address: usize = 25_000, count(ANY);
    pending_logins: usize = 6_000, count(ANY);
    login_timeout: Duration = Duration::from_secs(30), time(Duration::from_millis(100)..=Duration::from_secs(3600));
    login_size: usize = 32 * KIB, size(8 * KIB..=MIB);
    failed_logins: usize = 100, count(ANY);
    frame_size: usize = MAX_CLIENT_FRAME_BYTES, size(MIN_FRAME_LIMIT_BYTES..=MAX_CLIENT_FRAME_BYTES);
    topic_length: usize = MAX_TOPIC_BYTES, size(1..=MAX_TOPIC_BYTES);
    topic_depth: usize = MAX_TOPIC_LEVELS, count(1..=MAX_TOPIC_LEVELS);
    header_size: usize = MAX_METADATA_BYTES, size(1..=MAX_METADATA_BYTES);
    filters: usize = MAX_FILTERS, count(1..=MAX_FILTERS);
    names: usize = 100_000, count(ANY);
    names_per_user: usize = 25_000, count(ANY);
    publisher_ids: usize = 250_000, count(10..=usize::MAX);
    publish_rate: usize = 100_000_000, count(ANY);
    publish_bandwidth: usize = (10 * KIB).saturating_mul(MIB), size(ANY);
    listed_topics: usize = 250_000, count(0..=100_000_000);
    linger_after_failure: Duration = Duration::from_secs(10), time(Duration::ZERO..=Duration::from_secs(24 * 3600));
    mqtt_keep_alive: Duration = LONGEST_KEEP_ALIVE, time(Duration::from_secs(1)..=LONGEST_KEEP_ALIVE);
    mqtt_session_expiry: Duration = NEVER_EXPIRES, time(Duration::from_secs(1)..=NEVER_EXPIRES);
    mqtt_in_flight: usize = MAX_FLIGHTS, count(1..=MAX_FLIGHTS);
    client_memory: usize = 256 * MIB, size(32 * MIB..=usize::MAX);
}

impl Limits {
    /// Whether a topic or a filter is short and shallow enough. The broker's own, and those of
    /// replies, are not up to their users.
    pub fn allows_topic(&self, text: &str) -> bool {
        let is_shallow =
            || text.len() < self.topic_depth || text.split('/').count() <= self.topic_depth;
        (text.len() <= self.topic_length && is_shallow())
            || ["$sys/", "$replies/"].iter().any(|own| text.starts_with(own))
    }
}

fn count(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let rule = || format!("a whole number{}", bounds(&range, |number| number.to_string()));
    text.replace('_', "").parse().ok().filter(|number| range.contains(number)).ok_or_else(rule)
}

fn size(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let show = |bytes: usize| {
        if bytes < KIB { format!("{bytes}B") } else { format!("{}KiB", bytes / KIB) }
    };
    let rule = || format!("a size{}", bounds(&range, show));
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.filter(|bytes| range.contains(bytes)).ok_or_else(rule)
}

fn time(text: &str, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let [least, most] = [range.start(), range.end()].map(|end| humantime::format_duration(*end));
    let rule = || format!("a duration from {least} to {most}");
    humantime::parse_duration(text).ok().filter(|time| range.contains(time)).ok_or_else(rule)
}

fn bounds(range: &RangeInclusive<usize>, show: impl Fn(usize) -> String) -> String {
    match *range.end() {
        usize::MAX => format!(" of at least {}", show(*range.start())),
        most => format!(" from {} to {}", show(*range.start()), show(most)),
    }
}
