//! The `holdline-broker` command.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `config_file`, `config_values` | The flags, the environment and the file |
//! | `serve` | Running the broker, and its signals |
//! | `init`, `users` | The commands that write a config |
//! | `authority`, `files` | The secrets that they make, and writing them |

mod authority;
mod config_file;
mod config_values;
mod files;
mod init;
mod serve;
mod settings;
mod users;

use std::ffi::OsStr;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use holdline_broker::{Error, Findings, back_up, check};
use holdline_journal::storage::DirectoryError;
use holdline_protocol::login::Token;
use tracing::info;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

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
                  and certificates."
)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(Subcommand)]
enum Task {
    /// Write a secured config, with a CA, the broker's certificate and a first user's token
    Init(init::Hosts),
    /// Add a user, give one a new login, or remove one
    #[command(subcommand)]
    User(users::Action),
    /// Replace the broker's certificate with a new one from the CA of `init`
    Renew(init::Hosts),
    /// Validate the config, and verify every record of the log unless a broker is running on it
    Check,
    /// Copy the log, even while the broker runs, and verify the copy
    Backup {
        /// A new or empty directory; to restore, start a broker on it or on a copy of it
        destination: PathBuf,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = match parse_arguments() {
        Err(error) if error.to_string().contains(Token::PREFIX) => {
            eprint!("{}", Token::hide_in(&error.to_string()));
            return ExitCode::from(2);
        }
        parsed => parsed.unwrap_or_else(|error| error.exit()),
    };
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match run(arguments).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", Token::hide_in(&format!("{error:#}")));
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

async fn run(Arguments { mut flags, task }: Arguments) -> anyhow::Result<()> {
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
        Some(Task::Renew(hosts)) => init::renew(&flags.read_config()?, &hosts),
        Some(Task::Check) => check_all(&flags, has_config).await,
        Some(Task::Backup { destination }) => {
            report(&back_up(&flags.data(&flags.read_config()?), &destination)?)
        }
    }
}

async fn check_all(flags: &Flags, has_config: bool) -> anyhow::Result<()> {
    let file = flags.read_config()?;
    flags.settings(&file).await?;
    if has_config {
        writeln!(io::stdout(), "the config {:?} is valid", flags.config_path())?;
    }
    // Whoever names no log is asking about the config, as before a first start or a reload.
    let may_skip = has_config && flags.data.is_none();
    match check(&flags.data(&file)) {
        Err(Error::NoLog(_)) if may_skip => Ok(writeln!(io::stdout(), "there is no log yet")?),
        Err(Error::Directory(DirectoryError::Locked(_))) if may_skip => {
            Ok(writeln!(io::stdout(), "the log is in use, and was not checked")?)
        }
        checked => report(&checked?),
    }
}

fn report(findings: &Findings) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{findings}")?;
    ensure!(findings.is_sound(), "the log is damaged");
    Ok(())
}
