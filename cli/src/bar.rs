//! Progress bars, for work that lasts. indicatif draws nothing unless stderr is a terminal.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// Work that is over sooner shows no bar.
const QUIET_START: Duration = Duration::from_millis(500);
const REDRAW: Duration = Duration::from_millis(100);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// It is cleared when it is dropped.
pub struct Bar(ProgressBar, JoinHandle<()>);

/// stderr, for lines that must not land in the middle of a bar.
pub struct News;

impl Bar {
    /// `look` gives how much of `total` is done, and a few words. With no total, only they show.
    pub fn show(total: Option<u64>, look: impl Fn() -> (u64, String) + Send + 'static) -> Self {
        let template = if total.is_some() {
            "{wide_bar} {percent:>3}%  {msg}, {eta} left"
        } else {
            "{spinner} {msg}, {elapsed}"
        };
        let style = ProgressStyle::with_template(template).expect("the template is sound");
        let bar =
            BARS.add(total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style));
        let drawn = bar.clone();
        let drawing = tokio::spawn(async move {
            sleep(QUIET_START).await;
            while !drawn.is_hidden() && !drawn.is_finished() {
                let (done, words) = look();
                drawn.set_message(words);
                drawn.set_position(done);
                sleep(REDRAW).await;
            }
        });
        Self(bar, drawing)
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.1.abort();
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}

impl Write for News {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
