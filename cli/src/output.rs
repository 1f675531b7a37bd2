//! What goes to stdout.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use holdline_client::Event;
use serde::Serialize;

const BUFFER_BYTES: usize = 64 * 1024;

pub struct Output {
    stdout: BufWriter<Stdout>,
    is_json: bool,
    is_terminal: bool,
    json: Vec<u8>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        let stdout = BufWriter::with_capacity(BUFFER_BYTES, io::stdout());
        Self { is_terminal: stdout.get_ref().is_terminal(), stdout, is_json, json: Vec::new() }
    }

    pub fn print(&mut self, event: &Event) -> io::Result<()> {
        self.write(event)?;
        self.stdout.write_all(b"\n")
    }

    /// For the only event. A program that reads it gets the payload and nothing more.
    pub fn print_alone(&mut self, event: &Event) -> io::Result<()> {
        let needs_line_end =
            self.is_json || (self.is_terminal && !event.payload().ends_with(b"\n"));
        if needs_line_end { self.print(event) } else { self.write(event) }
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        match (self.is_json, self.is_terminal) {
            (true, _) => self.write_json(event),
            (_, true) => write_inert(&mut self.stdout, event.payload()),
            _ => self.stdout.write_all(event.payload()),
        }
    }

    fn write_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.json.clear();
        serde_json::to_writer(&mut self.json, value)?;
        match self.is_terminal {
            true => write_inert(&mut self.stdout, &self.json),
            false => self.stdout.write_all(&self.json),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

/// Prints a line of a report, which may hold users' text.
pub fn print_line(line: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    write_inert(&mut stdout, line.as_bytes())?;
    writeln!(stdout)
}

/// Prints one object a line.
pub fn print_json(values: impl IntoIterator<Item: Serialize>) -> io::Result<()> {
    let mut output = Output::new(true);
    for value in values {
        output.write_json(&value)?;
        output.stdout.write_all(b"\n")?;
    }
    output.flush()
}

/// Users' text on one line.
pub fn inert(bytes: &[u8]) -> String {
    let mut shown = Vec::new();
    write_inert(&mut shown, bytes).expect("a vector grows");
    String::from_utf8_lossy(&shown).replace('\n', "\\n").replace('\t', "\\t")
}

/// Users' text as one short cell of a table. `--json` has all of it.
pub fn cell(bytes: &[u8]) -> String {
    const MOST_BYTES: usize = 100;
    let shown = inert(&bytes[..bytes.len().min(2 * MOST_BYTES)]);
    match shown.len() {
        0 => "-".into(),
        1..=MOST_BYTES => shown,
        _ => format!("{}…", &shown[..shown.floor_char_boundary(MOST_BYTES)]),
    }
}

/// Shows any bytes as text that cannot drive a terminal. JSON stays valid JSON.
fn write_inert(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() && !matches!(character, '\t' | '\n') {
                write!(out, "\\u{:04x}", u32::from(character))?;
            } else {
                write!(out, "{character}")?;
            }
        }
        write!(out, "{}", chunk.invalid().escape_ascii())?;
    }
    Ok(())
}

/// Ends when the reader of stdout has gone, so that `sub | head` ends on a quiet topic too.
pub async fn reader_gone() {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        // Unchecked leaves stdout blocking. A file cannot be watched, and has no reader to lose.
        let watched = io::stdout().as_fd().try_clone_to_owned();
        if let Ok(pipe) = watched.and_then(tokio::net::unix::pipe::Sender::from_owned_fd_unchecked)
        {
            let _ = pipe.ready(tokio::io::Interest::ERROR).await;
            return;
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_payload_cannot_drive_a_terminal() {
        let mut shown = Vec::new();
        super::write_inert(&mut shown, b"\x1b[2J\r\xc2\x9b\xff\tcaf\xc3\xa9").unwrap();
        assert_eq!(String::from_utf8(shown).unwrap(), "\\u001b[2J\\u000d\\u009b\\xff\tcafé");
    }
}
