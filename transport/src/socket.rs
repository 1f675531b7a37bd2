//! The options of TCP and Unix sockets.

use std::io;

use tokio::net::TcpStream;

/// Readies a connection at either end.
pub fn tune_tcp(stream: &TcpStream) -> io::Result<()> {
    // Loopback has no congestion, and where BBR is the default, its pacing costs a sixth.
    #[cfg(target_os = "linux")]
    if stream.peer_addr()?.ip().to_canonical().is_loopback() {
        let _ = socket2::SockRef::from(stream).set_tcp_congestion(b"reno");
    }
    stream.set_nodelay(true)
}

/// Readies a connection at either end.
#[cfg(unix)]
pub fn tune_unix(stream: &tokio::net::UnixStream) {
    // Unlike TCP's, this buffer does not grow by itself. The system may allow less.
    let _ = socket2::SockRef::from(stream).set_send_buffer_size(2 * 1024 * 1024);
}
