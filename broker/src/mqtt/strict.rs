//! The rules for a decoded packet that the codec leaves to its caller.

use std::borrow::Cow;

use bytestring::ByteString;
use holdline_protocol::topic::{NameError, Topic};
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Packet, UserProperty};

use super::fault::{Fault, Reason, malformed};

pub fn check(packet: &Packet) -> Result<(), Fault> {
    let (texts, properties): (&[Option<&ByteString>], _) = match packet {
        Packet::Publish(publish) => return check_message(publish),
        Packet::Connect(connect)
            if connect.auth_data.is_some() && connect.auth_method.is_none() =>
        {
            return Err(Reason::PROTOCOL_ERROR.because("it has authentication data and no method"));
        }
        Packet::Connect(connect) => {
            (&[Some(&connect.client_id), connect.username.as_ref()], &connect.user_properties)
        }
        Packet::Subscribe(subscribe) => {
            subscribe.topic_filters.iter().try_for_each(|(filter, _)| check_text(filter))?;
            (&[], &subscribe.user_properties)
        }
        Packet::Unsubscribe(unsubscribe) => {
            unsubscribe.topic_filters.iter().try_for_each(|filter| check_text(filter))?;
            (&[], &unsubscribe.user_properties)
        }
        Packet::PublishAck(ack) | Packet::PublishReceived(ack) => {
            return check_remark(ack.reason_string.as_ref(), &ack.properties);
        }
        Packet::PublishRelease(ack) | Packet::PublishComplete(ack) => {
            return check_remark(ack.reason_string.as_ref(), &ack.properties);
        }
        Packet::Disconnect(goodbye) => {
            return check_remark(goodbye.reason_string.as_ref(), &goodbye.user_properties);
        }
        _ => return Ok(()),
    };
    texts
        .iter()
        .flatten()
        .copied()
        .chain(each_text(properties))
        .try_for_each(|text| check_text(text))
}

/// For a will too.
pub fn check_message(publish: &Publish) -> Result<(), Fault> {
    if publish.dup && publish.qos == QoS::AtMostOnce {
        return Err(malformed("a message at QoS 0 is marked as a repeat"));
    }
    check_text(&publish.topic)?;
    let Some(properties) = &publish.properties else { return Ok(()) };
    if properties.response_topic.as_ref().is_some_and(|topic| !is_response_topic(topic)) {
        return Err(Reason::PROTOCOL_ERROR.because("a response topic is empty or has a wildcard"));
    }
    let texts = properties.content_type.iter().chain(&properties.response_topic);
    texts.chain(each_text(&properties.user_properties)).try_for_each(|text| check_text(text))
}

/// It may be for another broker, so this one's limits do not count.
pub fn is_response_topic(text: &str) -> bool {
    matches!(Topic::new(text), Ok(_) | Err(NameError::TooLong | NameError::TooDeep))
}

/// `text` as MQTT can carry it. Other front ends take characters at which clients disconnect.
pub fn fit(text: &str) -> ByteString {
    let text: Cow<str> =
        if is_plain(text) { text.into() } else { text.replace(is_barred, "\u{FFFD}").into() };
    text[..text.floor_char_boundary(u16::MAX.into())].into()
}

/// An error's text may well have line ends, and no one is sent it.
fn check_remark(reason: Option<&ByteString>, properties: &[UserProperty]) -> Result<(), Fault> {
    let with_nul = reason.into_iter().chain(each_text(properties)).find(|text| text.contains('\0'));
    with_nul.map_or(Ok(()), |text| check_text(text))
}

fn each_text(properties: &[UserProperty]) -> impl Iterator<Item = &ByteString> {
    properties.iter().flat_map(|(name, value)| [name, value])
}

#[inline]
fn check_text(text: &str) -> Result<(), Fault> {
    if is_plain(text) {
        return Ok(());
    }
    Err(malformed("a string has a control character or a noncharacter"))
}

#[inline]
fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~')) || !text.contains(is_barred)
}

fn is_barred(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{FDD0}'..='\u{FDEF}')
        || u32::from(character) & 0xFFFE == 0xFFFE
}
