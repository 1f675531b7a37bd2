//! Frames in either direction: however the bytes are split, the same ones come out, and they
//! survive being sent on.

#![no_main]

use std::fmt::Debug;

use bytes::{Buf, BytesMut};
use holdline_protocol::codec::{self, FrameDecoder};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Frame};
use tokio_util::codec::Decoder;

/// The frames up to the first error.
fn decode<F: Frame>(stream: &[u8], step: usize) -> Vec<F> {
    let (mut decoder, mut buffer, mut frames) =
        (FrameDecoder::default(), BytesMut::new(), Vec::new());
    for piece in stream.chunks(step) {
        buffer.extend_from_slice(piece);
        while let Some(decoded) = decoder.decode(&mut buffer).transpose() {
            let Ok(frame) = decoded else { return frames };
            frames.push(frame);
        }
    }
    frames
}

fn encode<F: Frame>(frames: Vec<F>) -> Vec<u8> {
    let mut encoder = codec::preamble();
    frames.into_iter().for_each(|frame| codec::encode(frame, &mut encoder));
    encoder.copy_to_bytes(encoder.remaining()).to_vec()
}

fn check<F: Frame + Clone + Debug + PartialEq>(step: u8, bytes: &[u8]) {
    // The fuzzer would spend its time on finding a length that fits.
    let fitted = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    for body in [bytes, &fitted] {
        let stream = [&encode::<F>(Vec::new()), body].concat();
        let frames = decode::<F>(&stream, usize::MAX);
        assert_eq!(decode::<F>(&stream, usize::from(step) + 1), frames);
        assert_eq!(decode::<F>(&encode(frames.clone()), usize::MAX), frames);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((step, rest)) = bytes.split_first() {
        check::<ClientFrame>(*step, rest);
        check::<BrokerFrame>(*step, rest);
    }
});
