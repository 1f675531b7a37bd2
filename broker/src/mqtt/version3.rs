//! The packets of MQTT 3 as those of 5, and back.

use rmqtt_codec::types::QoS;
use rmqtt_codec::v3::{self, Packet as Old};
use rmqtt_codec::v5::{self, Packet};

use super::fault::{Fault, Reason};

/// One that a client may send.
#[inline]
pub fn upgrade(packet: Old) -> Result<Packet, Fault> {
    let ack = |packet_id| v5::PublishAck { packet_id, ..Default::default() };
    let second_ack = |packet_id| v5::PublishAck2 { packet_id, ..Default::default() };
    Ok(match packet {
        Old::Publish(publish) => Packet::Publish(publish),
        Old::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        Old::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        Old::PublishRelease { packet_id } => Packet::PublishRelease(second_ack(packet_id)),
        Old::PublishComplete { packet_id } => Packet::PublishComplete(second_ack(packet_id)),
        Old::Connect(connect) => Packet::Connect(upgrade_connect(*connect).into()),
        Old::Subscribe { packet_id, topic_filters } => {
            let options = |qos| v5::SubscriptionOptions { qos, ..Default::default() };
            let filters = topic_filters.into_iter().map(|(filter, qos)| (filter, options(qos)));
            let (topic_filters, user_properties) = (filters.collect(), Vec::new());
            Packet::Subscribe(v5::Subscribe { packet_id, id: None, user_properties, topic_filters })
        }
        Old::Unsubscribe { packet_id, topic_filters } => {
            let user_properties = Vec::new();
            Packet::Unsubscribe(v5::Unsubscribe { packet_id, user_properties, topic_filters })
        }
        Old::PingRequest => Packet::PingRequest,
        Old::Disconnect => Packet::Disconnect(v5::Disconnect::default()),
        _ => return Err(Reason::PROTOCOL_ERROR.because("it sent a packet that only servers may")),
    })
}

fn upgrade_connect(connect: v3::Connect) -> v5::Connect {
    let v3::Connect { clean_session, keep_alive, client_id, username, password, .. } = connect;
    let last_will =
        connect.last_will.map(|v3::LastWill { qos, retain, topic, message }| v5::LastWill {
            qos,
            retain,
            topic,
            message,
            will_delay_interval_sec: None,
            correlation_data: None,
            message_expiry_interval: None,
            content_type: None,
            user_properties: Vec::new(),
            is_utf8_payload: None,
            response_topic: None,
        });
    v5::Connect {
        clean_start: clean_session,
        session_expiry_interval_secs: if clean_session { 0 } else { u32::MAX },
        keep_alive,
        client_id,
        username,
        password,
        last_will,
        ..Default::default()
    }
}

/// One that a server sends. `None` if version 3 has no way to say it.
#[inline]
pub fn downgrade(packet: Packet) -> Option<Old> {
    Some(match packet {
        Packet::Publish(publish) => Old::Publish(publish),
        Packet::PublishAck(ack) => Old::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => Old::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => Old::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => Old::PublishComplete { packet_id: ack.packet_id },
        Packet::ConnectAck(ack) => Old::ConnectAck(v3::ConnectAck {
            return_code: return_code(Reason(ack.reason_code.into()))?,
            session_present: ack.session_present,
        }),
        Packet::SubscribeAck(v5::SubscribeAck { packet_id, status, .. }) => {
            let code = |reason| match QoS::try_from(u8::from(reason)) {
                Ok(granted) => v3::SubscribeReturnCode::Success(granted),
                Err(_) => v3::SubscribeReturnCode::Failure,
            };
            Old::SubscribeAck { packet_id, status: status.into_iter().map(code).collect() }
        }
        Packet::UnsubscribeAck(ack) => Old::UnsubscribeAck { packet_id: ack.packet_id },
        Packet::PingResponse => Old::PingResponse,
        _ => return None,
    })
}

fn return_code(reason: Reason) -> Option<v3::ConnectAckReason> {
    use v3::ConnectAckReason::*;
    Some(match reason {
        Reason(0) => ConnectionAccepted,
        Reason::UNSUPPORTED_VERSION => UnacceptableProtocolVersion,
        Reason::INVALID_CLIENT_ID => IdentifierRejected,
        Reason::BAD_LOGIN => BadUserNameOrPassword,
        Reason::NOT_AUTHORIZED => NotAuthorized,
        Reason::MALFORMED_PACKET | Reason::PROTOCOL_ERROR | Reason::INVALID_TOPIC => return None,
        _ => ServiceUnavailable,
    })
}
