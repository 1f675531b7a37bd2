//! What the code under test logs.

use std::io;
use std::sync::{Arc, Mutex, Once};

thread_local! {
    static LINES: Arc<Mutex<Vec<u8>>> = Arc::default();
}

struct ThreadWriter;

impl io::Write for ThreadWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LINES.with(|lines| lines.lock().unwrap().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts collecting. The result gives all that this thread has logged so far.
pub fn capture() -> impl Fn() -> String {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing_subscriber::fmt().with_ansi(false).with_writer(|| ThreadWriter).init()
    });
    let lines = LINES.with(Arc::clone);
    move || String::from_utf8(lines.lock().unwrap().clone()).unwrap()
}
