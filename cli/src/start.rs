//! The value of `--from`.

use std::time::SystemTime;

use anyhow::{Context, bail};
use holdline_client::Start;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

pub fn parse(text: &str) -> anyhow::Result<Start> {
    parse_at(text, SystemTime::now(), TimeZone::system())
}

fn parse_at(text: &str, now: SystemTime, zone: TimeZone) -> anyhow::Result<Start> {
    let text = text.trim();
    Ok(if let Some(start) = Start::from_word(text) {
        start
    } else if let Ok(time) = text.parse::<Timestamp>() {
        SystemTime::try_from(time)?.into()
    } else if let Ok(local) = text.parse::<DateTime>() {
        SystemTime::try_from(zone.to_timestamp(local)?)?.into()
    } else if let Ok(age) = humantime::parse_duration(text.trim_end_matches("ago")) {
        now.checked_sub(age).context("that is too long ago; use `start`")?.into()
    } else {
        bail!(
            "write `start`, `now`, `last`, a seq such as 42, a position from --json, an age such as 10m, or \
             a time with the year first, such as 2027-01-31T09:00:00Z or '2027-01-31 09:00' (local)"
        );
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn each_spelling_means_what_it_says() {
        const NINE_UTC: u64 = 1_801_386_000_000;
        let now = UNIX_EPOCH + Duration::from_millis(NINE_UTC + 600_000);
        let parse = |text| parse_at(text, now, TimeZone::fixed(jiff::tz::offset(2)));
        for text in [
            "2027-01-31T09:00:00Z",
            "2027-01-31t09:00z",
            "2027-01-31 10:00:00+01:00",
            "2027-01-31 11:00",
            "10m",
            "10 minutes ago",
        ] {
            assert_eq!(parse(text).unwrap(), Start::UnixMillis(NINE_UTC), "{text}");
        }
        assert_eq!(parse("2027-01-31").unwrap(), Start::UnixMillis(NINE_UTC - 11 * 3_600_000));
        assert_eq!(parse("Start").unwrap(), Start::Beginning);
        assert_eq!(parse(" 42\r").unwrap(), Start::Seq(42));
        assert_matches!(parse("00000000000000ab-7").unwrap(), Start::After(at) if at.seq == 7);
        for ambiguous in ["01/02/2027", "09:00", "yesterday", ""] {
            assert!(parse(ambiguous).unwrap_err().to_string().contains("year first"));
        }
    }
}
