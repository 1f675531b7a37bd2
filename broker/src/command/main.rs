//! The `holdline-broker` command.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `cluster`, `config_file`, `config_values` | The flags, the environment and the file |
//! | `serve`, `logging` | Running the broker, its signals, and its own log |
//! | `verify` | The commands that read a log |
//! | `init`, `users` | The commands that write a config |
//! | `authority`, `files` | The secrets that they make, and writing them |

mod authority;
mod cluster;
mod config_file;
mod config_values;
mod files;
mod init;
mod logging;
mod serve;
mod settings;
mod users;
mod verify;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use holdline_protocol::login::Token;
use tracing::info;

use crate::settings::Flags;

/// Batches are made on one thread and freed on another. glibc's allocator is a tenth slower at it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A publish/subscribe broker that syncs every event to disk before it confirms it.
#[derive(Parser)]
#[command(
    name = "holdline-broker",
    version,
    after_help = "Logs go to stderr; RUST_LOG=debug shows each connection. SIGHUP reloads users, rules \
and certificates. The dashboard is at / on the HTTP listener.

Examples:
  holdline-broker
  holdline-broker --data /var/lib/holdline --max-disk 50GiB
  holdline-broker --node 1 --cluster 1=10.0.0.1:7422,2=10.0.0.2:7422,3=10.0.0.3:7422
  holdline-broker init --host broker.example.com
  holdline-broker user add billing --subscribe 'orders/#' --out billing.token
  holdline-broker backup /backups/monday

Exit codes: 0 for success, 1 for a failure, and 2 for a command line that cannot be parsed."
)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,

    /// The form of its own log
    #[arg(
        long,
        value_name = "FORMAT",
        env = "HOLDLINE_LOG_FORMAT",
        value_enum,
        default_value_t,
        ignore_case = true
    )]
    log_format: logging::Format,

    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(Subcommand)]
enum Task {
    /// Write a secured config, with a CA, the broker's certificate, a first user's token and a
    /// cluster key
    Init(init::Hosts),
    /// Add a user, give one a new login, or remove one
    #[command(subcommand)]
    User(users::Action),
    /// Replace the broker's certificate with a new one from the CA of `init`
    Renew(init::Hosts),
    /// Validate the config, and verify every record of the log unless a broker is running on it
    Check(verify::Report),
    /// Copy the log, even while the broker runs, and verify the copy
    Backup {
        /// A new or empty directory; to restore, start a broker on it or on a copy of it
        destination: PathBuf,
        #[command(flatten)]
        report: verify::Report,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    // The allocator wants no huge pages, and has barred them for the journal's buffers too.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    let arguments = match parse_arguments() {
        Err(error) if error.to_string().contains(Token::PREFIX) => {
            let _ = write!(io::stderr(), "{}", Token::hide_in(&error.to_string()));
            return ExitCode::from(2);
        }
        parsed => parsed.unwrap_or_else(|error| error.exit()),
    };
    let log_format = arguments.log_format;
    logging::start(log_format);
    match run(arguments).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let text = Token::hide_in(&format!("{error:#}"));
            match log_format {
                logging::Format::Text => _ = writeln!(io::stderr(), "error: {text}"),
                logging::Format::Json => tracing::error!("{text}"),
            }
            ExitCode::FAILURE
        }
    }
}

/// A variable that is empty counts as unset, as a Compose file leaves it.
fn parse_arguments() -> Result<Arguments, clap::Error> {
    let is_empty = |name: &OsStr| std::env::var_os(name).is_some_and(|value| value.is_empty());
    let command = Arguments::command()
        .mut_args(|flag| if flag.get_env().is_some_and(is_empty) { flag.env(None) } else { flag });
    Arguments::from_arg_matches(&command.try_get_matches()?)
}

async fn run(Arguments { mut flags, task, .. }: Arguments) -> anyhow::Result<()> {
    let has_config = flags.settle_on_config();
    match task {
        None => {
            if has_config {
                info!("using the config {:?}", flags.config_path());
            }
            serve::run(flags).await
        }
        Some(Task::Init(hosts)) => init::run(&flags, &hosts),
        Some(Task::User(action)) => users::run(flags.config_path(), action),
        Some(Task::Renew(hosts)) => init::renew(&flags, &hosts),
        Some(Task::Check(report)) => verify::check(&flags, has_config, &report).await,
        Some(Task::Backup { destination, report }) => {
            verify::back_up(&flags, &destination, &report)
        }
    }
}
