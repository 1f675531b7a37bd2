//! A good client beside strangers that stall or talk nonsense.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::stream::Stream;
use crate::peers::Peer;
use crate::server::Server;

const STRANGERS: usize = 5000;

/// Measures deliveries a second, and the broker's peak MiB. Half of the strangers say nothing, and
/// half send a byte a second of a first frame. One more connects, sends junk, and does so again as
/// soon as it is closed.
pub async fn rate(
    peer: &impl Peer,
    server: &Server,
    work: &Stream,
    is_besieged: bool,
) -> Result<Vec<f64>> {
    let (address, mut besiegers) = (("127.0.0.1", server.port), JoinSet::<Result<()>>::new());
    for number in (0..STRANGERS).filter(|_| is_besieged) {
        let mut stream = TcpStream::connect(address).await?;
        besiegers.spawn(async move {
            if number % 2 == 0 {
                return std::future::pending().await;
            }
            stream.write_all(b"HOLDLINE\x01\0\0\0\0\x10\0\0").await?;
            sleep(Duration::from_millis(fastrand::u64(..1000))).await;
            loop {
                stream.write_all(&[0]).await?;
                sleep(Duration::from_secs(1)).await;
            }
        });
    }
    if is_besieged {
        besiegers.spawn(async move {
            let junk = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(4096));
            loop {
                let mut stream = TcpStream::connect(address).await?;
                let _ = stream.write_all(&junk).await;
                let _ = stream.read_to_end(&mut Vec::new()).await;
            }
        });
    }
    let rate = work.rate(peer, server).await?;
    besiegers.try_join_next().transpose()?.transpose()?;
    Ok(vec![rate, server.peak_mebibytes()?])
}
