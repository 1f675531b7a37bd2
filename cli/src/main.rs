//! The `holdline` command. Data goes to stdout, and news to stderr.
//!
//! | Module | Job |
//! |---|---|
//! | `publish`, `message`, `lines` | `holdline pub`, its events, and splitting its input |
//! | `subscribe`, `start`, `output` | `holdline sub`, its `--from`, and what it prints |
//! | `work`, `program`, `process_group` | `holdline work`, and the commands that it runs |
//! | `request`, `subscriptions`, `workers`, `dead_letters`, `outbox` | The verbs of those names |
//! | `target`, `listing` | The options that all of them share, and those that three do |
//! | `progress`, `confirm`, `interrupt` | When to give up, when to ask, and Ctrl-C |

mod confirm;
mod dead_letters;
mod interrupt;
mod lines;
mod listing;
mod message;
mod outbox;
mod output;
mod process_group;
mod program;
mod progress;
mod publish;
mod request;
mod start;
mod subscribe;
mod subscriptions;
mod target;
mod work;
mod workers;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use holdline_client::Token;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::target::Target;

/// Lines that wait for a full stderr. Past this they are dropped; the broker has the status.
const MAX_QUEUED_NEWS: usize = 10_000;

/// Publish and subscribe from a shell. Both ride out broker restarts and dead links.
#[derive(Parser)]
#[command(name = "holdline", version)]
struct Arguments {
    #[command(flatten)]
    target: Target,

    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Publish a message, a file, or each line of stdin; succeeds once all is on the broker's disk
    Pub(publish::Arguments),
    /// Print the payload of each matching event, one a line
    Sub(subscribe::Arguments),
    /// Run a command for each matching event, with retries and a watchdog
    Work(work::Arguments),
    /// Send a request, and print the reply
    Request(request::Arguments),
    /// List workers, stop and start them, and change their settings
    Workers(workers::Arguments),
    /// List, retry or discard the events that workers have given up on
    DeadLetters(dead_letters::Arguments),
    /// List, create, move and delete named subscriptions
    Subscriptions(subscriptions::Arguments),
    /// Look into an outbox, drain it, or deal with its rejected events
    Outbox(outbox::Arguments),
}

fn main() -> ExitCode {
    let Arguments { target, verb } = match Arguments::try_parse() {
        Err(error) if error.to_string().contains(Token::PREFIX) => {
            eprint!("{}", Token::hide_in(&error.to_string()));
            return ExitCode::from(2);
        }
        parsed => parsed.unwrap_or_else(|error| error.exit()),
    };
    // Commands may fill stderr, and a worker's watchdog must not wait for that.
    let (news, _flushed_on_drop) = if matches!(verb, Verb::Work(_)) {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_NEWS);
        let (writer, guard) = builder.finish(io::stderr());
        (BoxMakeWriter::new(writer), Some(guard))
    } else {
        (BoxMakeWriter::new(io::stderr), None)
    };
    tracing_subscriber::fmt()
        .with_writer(news)
        .with_ansi(false)
        .with_level(false)
        .with_target(false)
        .without_time()
        .log_internal_errors(false)
        .init();
    match run(&target, verb) {
        Ok(()) => ExitCode::SUCCESS,
        // As in `holdline sub | head`.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("error: {}", Token::hide_in(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn run(target: &Target, verb: Verb) -> anyhow::Result<()> {
    // The verb runs on this thread and the client's task on the worker, so a full pipe on stdout
    // never stops the probes.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let result = match verb {
        Verb::Pub(arguments) => runtime.block_on(publish::run(target, arguments)),
        Verb::Subscriptions(arguments) => runtime.block_on(subscriptions::run(target, arguments)),
        Verb::Work(arguments) => runtime.block_on(work::run(target, arguments)),
        Verb::Request(arguments) => runtime.block_on(request::run(target, arguments)),
        Verb::Workers(arguments) => runtime.block_on(workers::run(target, arguments)),
        Verb::DeadLetters(arguments) => runtime.block_on(dead_letters::run(target, arguments)),
        Verb::Outbox(arguments) => runtime.block_on(outbox::run(target, arguments)),
        Verb::Sub(arguments) => runtime.block_on(subscribe::run(target, arguments)),
    };
    // A read of stdin cannot be cancelled, and must not delay the exit for long. A task that is
    // dropped here kills its command.
    runtime.shutdown_timeout(Duration::from_millis(100));
    result
}
