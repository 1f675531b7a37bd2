//! Topics, filters, URLs and positions as people write them.

use holdline_protocol::address::Address;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::position::{Epoch, Position};
use holdline_protocol::topic::{Filter, NameError, Topic};

#[test]
fn a_bad_topic_or_filter_says_what_is_wrong() {
    let (long, deep) = ("x".repeat(4097), "/".repeat(128));
    for (text, error) in [
        ("", NameError::Empty),
        (&long, NameError::TooLong),
        (&deep, NameError::TooDeep),
        ("a\0", NameError::Nul),
    ] {
        assert_eq!(Topic::new(text), Err(error));
        assert_eq!(text.parse::<Filter>(), Err(error));
    }
    assert!(Topic::new(&long[1..]).is_ok() && Topic::new(&deep[1..]).is_ok());
    for text in ["a/+", "a#"] {
        assert_eq!(Topic::new(text), Err(NameError::WildcardInTopic));
    }
    for text in ["a+", "#/a", "a/b#", "++", "a/#/"] {
        assert_eq!(text.parse::<Filter>(), Err(NameError::MisplacedWildcard));
    }
}

#[test]
fn urls_are_read_as_people_type_them() {
    let parsed = Address::parse_list(" TCP://Host-1.local/ , tcp://[::1]:9,tcp://[::1],\r\n");
    assert_eq!(
        Vec::from_iter(parsed.unwrap().iter().map(Address::to_string)),
        ["tcp://Host-1.local:7420", "tcp://[::1]:9", "tcp://[::1]:7420"]
    );
}

#[test]
fn each_scheme_has_its_port_and_only_the_web_has_paths() {
    let parsed = Address::parse_list("tls://a,WSS://a,ws://a:1/x/y,http://[::1]/,unix:///run/a b");
    assert_eq!(
        Vec::from_iter(parsed.unwrap().iter().map(Address::to_string)),
        ["tls://a:7420", "wss://a:443", "ws://a:1/x/y", "http://[::1]:80", "unix:///run/a b"]
    );
}

#[test]
fn an_error_does_not_repeat_a_secret_in_a_url() {
    for url in ["tls://user:secret@host", "wss://host/?access_token=secret", "secret@host"] {
        assert!(!url.parse::<Address>().unwrap_err().to_string().contains("secret"));
    }
}

#[test]
fn a_mistyped_url_names_the_cause_and_the_fix() {
    for (url, cause) in [
        ("", "no scheme"),
        ("localhost:7420", "no scheme"),
        ("tpc://localhost", "the schemes are"),
        ("tcp://localhost:74200", "port"),
        ("tcp://:7420", "no host"),
        ("tcp://::1:7420", "brackets"),
        ("tcp://127.0.0.1.7420", "IP address"),
        ("tcp://localhost/orders", "path"),
        ("tcp://local host", "character"),
        ("unix://", "no file"),
        ("ws://host/a b", "percent"),
    ] {
        let message = Address::parse_list(url).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("tcp://127.0.0.1:7420"), "{message}");
    }
}

#[test]
fn a_position_reads_back_from_its_text() {
    let position = Position { epoch: Epoch(0xab), seq: 42 };
    assert_eq!(position.to_string(), "00000000000000ab-42");
    assert_eq!("00000000000000ab-42".parse(), Ok(position));
    assert!("2027-01".parse::<Position>().is_err());
}

#[test]
fn a_peers_error_text_cannot_drive_a_terminal() {
    let shown = ErrorCode::SHUTTING_DOWN.because("\x1b[2J\nbye").to_string();
    assert_eq!(shown, r"the broker is shutting down: \u{1b}[2J\nbye (error 100)");
}
