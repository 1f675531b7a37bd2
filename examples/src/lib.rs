//! What the demo programs in `src/bin` share.

pub mod numbers;
pub mod relay;

use holdline_client::{DEFAULT_URL, StateWatcher};

/// The URL given as the first argument, or else the default broker's.
pub fn url_from_arguments() -> String {
    std::env::args().nth(1).unwrap_or_else(|| DEFAULT_URL.to_owned())
}

/// Prints each change of a client's connection as it happens.
pub fn print_changes(role: &'static str, mut states: StateWatcher) {
    tokio::spawn(async move {
        while let Some(state) = states.changed().await {
            println!("[{role}] {state}");
        }
    });
}
