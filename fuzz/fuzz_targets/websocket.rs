//! A client's WebSocket frames: however they are split, the same payload comes out.

#![no_main]

use std::io::Cursor;

use futures_util::FutureExt;
use holdline_transport::websocket::WebSocket;
use tokio::io::{AsyncReadExt, join, sink};

/// `None` if they are refused.
fn payload(bytes: &[u8], step: usize) -> Option<Vec<u8>> {
    let mut socket = WebSocket::server(Box::new(join(Cursor::new(bytes.to_vec()), sink())));
    let (mut all, mut piece) = (Vec::new(), vec![0; step]);
    loop {
        match socket.read(&mut piece).now_or_never().unwrap().ok()? {
            0 => return Some(all),
            count => all.extend_from_slice(&piece[..count]),
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((step, rest)) = bytes.split_first() {
        assert_eq!(payload(rest, usize::from(*step) + 1), payload(rest, rest.len() + 1));
    }
});
