//! A client of MQTT 5 that does only what it is told, a packet at a time.

use std::num::NonZeroU16;

use bytes::BytesMut;
use holdline_protocol::link::Transport;
pub use rmqtt_codec::types::{Publish, QoS};
pub use rmqtt_codec::v5::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::{Decoder, Encoder};

use crate::raw::dial;
use crate::soon;

/// One connection.
pub struct Client {
    transport: Box<dyn Transport>,
    codec: Codec,
    arrived: BytesMut,
}

/// The CONNECT of a session that ends with its connection.
pub fn clean(id: &str) -> Connect {
    Connect { client_id: id.into(), clean_start: true, ..Connect::default() }
}

/// The CONNECT of one that lasts a day.
pub fn lasting(id: &str) -> Connect {
    Connect { client_id: id.into(), session_expiry_interval_secs: 86_400, ..Connect::default() }
}

/// A will at QoS 1, whose payload is `gone`.
pub fn will(topic: &str, delay_seconds: u32) -> Option<LastWill> {
    Some(LastWill {
        qos: QoS::AtLeastOnce,
        retain: false,
        topic: topic.into(),
        message: "gone".into(),
        will_delay_interval_sec: Some(delay_seconds),
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    })
}

/// A message. Above QoS 0, its packet id is 1.
pub fn message(topic: &str, payload: &str, qos: u8) -> Publish {
    Publish {
        dup: false,
        retain: false,
        qos: qos.try_into().unwrap(),
        topic: topic.into(),
        packet_id: (qos > 0).then_some(NonZeroU16::MIN),
        payload: payload.to_owned().into(),
        properties: None,
    }
}

/// The payload of `message`.
pub fn text(message: &Publish) -> &str {
    str::from_utf8(&message.payload).unwrap()
}

/// A PUBACK or a PUBREC.
pub fn ack(packet_id: NonZeroU16) -> PublishAck {
    PublishAck { packet_id, ..Default::default() }
}

/// A PUBREL or a PUBCOMP.
pub fn second_ack(packet_id: NonZeroU16) -> PublishAck2 {
    PublishAck2 { packet_id, ..Default::default() }
}

/// The bytes of `packet`.
pub fn encode(packet: Packet) -> BytesMut {
    let mut bytes = BytesMut::new();
    Codec::default().encode(packet, &mut bytes).unwrap();
    bytes
}

impl Client {
    /// One that has sent nothing yet.
    pub fn over(transport: Box<dyn Transport>) -> Self {
        Self { transport, codec: Codec::default(), arrived: BytesMut::new() }
    }

    /// One that has sent `connect` to `url`, with the answer.
    pub async fn try_connect(url: &str, connect: Connect) -> (Self, Box<ConnectAck>) {
        let mut client = Self::over(Box::new(dial(url).await));
        let answer = client.greet(connect).await;
        (client, answer)
    }

    /// One that is accepted, and finds a session or not as `is_present` says.
    pub async fn connect(url: &str, connect: Connect, is_present: bool) -> Self {
        let (client, answer) = Self::try_connect(url, connect).await;
        assert_eq!((u8::from(answer.reason_code), answer.session_present), (0, is_present));
        client
    }

    /// One with a clean session and a subscription at QoS 2.
    pub async fn watching(url: &str, filter: &str) -> Self {
        let mut client = Self::connect(url, clean(""), false).await;
        assert!(client.subscribe(filter, 2).await <= 2);
        client
    }

    /// Sends `connect`, and gives the answer.
    pub async fn greet(&mut self, connect: Connect) -> Box<ConnectAck> {
        self.send(Packet::Connect(connect.into())).await;
        match self.expect().await {
            Packet::ConnectAck(answer) => answer,
            other => panic!("{other:?}"),
        }
    }

    /// A failure shows when it next receives.
    pub async fn send(&mut self, packet: Packet) {
        self.send_bytes(&encode(packet)).await;
    }

    /// The same, for any bytes.
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        let _ = soon(self.transport.write_all(bytes)).await;
    }

    /// `None` at the end of the connection. Cancel safe.
    pub async fn receive(&mut self) -> Option<Packet> {
        loop {
            if let Some((packet, _)) = self.codec.decode(&mut self.arrived).unwrap() {
                return Some(packet);
            }
            self.arrived.reserve(4096);
            soon(self.transport.read_buf(&mut self.arrived))
                .await
                .ok()
                .filter(|count| *count > 0)?;
        }
    }

    /// The next packet.
    pub async fn expect(&mut self) -> Packet {
        self.receive().await.expect("the connection has ended")
    }

    /// The next packet, which is a message. It is not acknowledged.
    pub async fn message(&mut self) -> Publish {
        match self.expect().await {
            Packet::Publish(message) => *message,
            other => panic!("{other:?}"),
        }
    }

    /// The next packet, which is a message, once it is acknowledged in full.
    pub async fn take(&mut self) -> Publish {
        let message = self.message().await;
        match (message.qos, message.packet_id) {
            (QoS::ExactlyOnce, Some(id)) => {
                self.send(Packet::PublishReceived(ack(id))).await;
                assert_eq!(self.expect().await, Packet::PublishRelease(second_ack(id)));
                self.send(Packet::PublishComplete(second_ack(id))).await;
            }
            (_, Some(id)) => self.send(Packet::PublishAck(ack(id))).await,
            _ => {}
        }
        message
    }

    /// Sends `message`, goes through its acknowledgements, and gives the reason code.
    pub async fn publish(&mut self, message: Publish) -> u8 {
        let packet_id = message.packet_id;
        self.send(Packet::Publish(message.into())).await;
        let Some(id) = packet_id else { return 0 };
        match self.expect().await {
            Packet::PublishReceived(answer) if answer == ack(id) => {
                self.send(Packet::PublishRelease(second_ack(id))).await;
                assert_eq!(self.expect().await, Packet::PublishComplete(second_ack(id)));
                0
            }
            Packet::PublishAck(answer) | Packet::PublishReceived(answer) => {
                answer.reason_code.into()
            }
            other => panic!("{other:?}"),
        }
    }

    /// Gives the reason code.
    pub async fn subscribe(&mut self, filter: &str, qos: u8) -> u8 {
        let options = SubscriptionOptions { qos: qos.try_into().unwrap(), ..Default::default() };
        self.subscribe_with(filter, options, 0).await
    }

    /// The same, with options, and an id unless that is zero.
    pub async fn subscribe_with(
        &mut self,
        filter: &str,
        options: SubscriptionOptions,
        id: u32,
    ) -> u8 {
        let (packet_id, topic_filters) = (NonZeroU16::MAX, vec![(filter.into(), options)]);
        let (id, user_properties) = (id.try_into().ok(), Vec::new());
        self.send(Packet::Subscribe(Subscribe { packet_id, id, user_properties, topic_filters }))
            .await;
        match self.expect().await {
            Packet::SubscribeAck(answer) => answer.status[0].into(),
            other => panic!("{other:?}"),
        }
    }

    /// Gives the reason code.
    pub async fn unsubscribe(&mut self, filter: &str) -> u8 {
        let (packet_id, topic_filters) = (NonZeroU16::MAX, vec![filter.into()]);
        let user_properties = Vec::new();
        self.send(Packet::Unsubscribe(Unsubscribe { packet_id, user_properties, topic_filters }))
            .await;
        match self.expect().await {
            Packet::UnsubscribeAck(answer) => answer.status[0].into(),
            other => panic!("{other:?}"),
        }
    }

    /// Checks that nothing comes before the answer to a ping.
    pub async fn ping(&mut self) {
        self.send(Packet::PingRequest).await;
        assert_eq!(self.expect().await, Packet::PingResponse);
    }

    /// Says goodbye, and waits for the broker to close.
    pub async fn leave(mut self) {
        self.send(Packet::Disconnect(Disconnect::default())).await;
        while self.receive().await.is_some() {}
    }

    /// Reads to the end of the connection, and gives the reason code of its DISCONNECT.
    pub async fn closing_reason(mut self) -> u8 {
        loop {
            if let Packet::Disconnect(goodbye) = self.expect().await {
                assert_eq!(self.receive().await, None);
                return goodbye.reason_code as u8;
            }
        }
    }
}
