//! The names of sessions and of shared subscriptions. They are stored, so they must not change.
//!
//! ```text
//! mqtt:[USER/]CLIENT
//! mqtt:[USER/]$share/GROUP/FILTER
//! ```
//!
//! Each user has its own, so none can take over another's session or draw off its messages.

use std::fmt::Write;

use holdline_protocol::frame::Id;
use holdline_protocol::limits::MAX_NAME_BYTES;
use holdline_protocol::named::Name;

use crate::access::{Account, Digest};

pub const SHARE: &str = "$share/";

pub fn of_session(account: &Account, client_id: &str) -> (Name, Id) {
    let name = compose(account, client_id, &['/', '$']);
    let id = Id(*Digest::of(name.as_str()).bytes().first_chunk().expect("a hash is longer"));
    (name, id)
}

pub fn user_of(session: &Name) -> Option<&str> {
    Some(session.as_str().strip_prefix(Name::MQTT_PREFIX)?.split_once('/')?.0)
}

/// `text` is all that the client subscribed to.
pub fn of_group(account: &Account, text: &str) -> Name {
    compose(account, text, &[])
}

/// What marks an event as this session's own.
pub fn sender_of(Id(client): Id) -> u64 {
    u64::from_le_bytes(*client.first_chunk().expect("an id is longer"))
}

fn compose(account: &Account, text: &str, reserved: &[char]) -> Name {
    let mut name = String::from(Name::MQTT_PREFIX);
    name.extend(account.user().into_iter().flat_map(|user| [user, "/"]));
    for character in text.chars() {
        if character == '%' || character.is_whitespace() || reserved.contains(&character) {
            let bytes = character.to_string().into_bytes();
            bytes.iter().for_each(|byte| _ = write!(name, "%{byte:02X}"));
        } else {
            name.push(character);
        }
    }
    if name.len() > MAX_NAME_BYTES {
        let ending = format!("%%{}", hex::encode(&Digest::of(&name).bytes()[..16]));
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES - ending.len()));
        name += &ending;
    }
    name.try_into().expect("MQTT's strings have no control characters")
}
