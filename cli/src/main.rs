//! The `holdline` command. Data goes to stdout, and news to stderr.
//!
//! | Module | Job |
//! |---|---|
//! | `publish`, `message`, `lines` | `holdline pub`, its events, and splitting its input |
//! | `subscribe`, `start`, `output` | `holdline sub`, its `--from`, and what it prints |
//! | `work`, `program`, `process_group` | `holdline work`, and the commands that it runs |
//! | `request`, `subscriptions`, `workers`, `dead_letters`, `nodes`, `outbox` | The verbs of those names |
//! | `status`, `top`, `topics`, `connections`, `ping`, `bench` | Those that look at a broker |
//! | `target`, `listing`, `table` | The options that they share, and their lists |
//! | `patience`, `bar`, `confirm`, `interrupt` | When to give up, progress bars, when to ask, and Ctrl-C |

mod bar;
mod bench;
mod confirm;
mod connections;
mod dead_letters;
mod interrupt;
mod lines;
mod listing;
mod message;
mod nodes;
mod outbox;
mod output;
mod patience;
mod ping;
mod process_group;
mod program;
mod publish;
mod request;
mod start;
mod status;
mod subscribe;
mod subscriptions;
mod table;
mod target;
mod top;
mod topics;
mod work;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use holdline_client::Token;
use tracing::Level;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use crate::target::Target;

/// Lines that wait for a full stderr. Past this they are dropped; the broker has the status.
const MAX_QUEUED_NEWS: usize = 10_000;

/// Publish and subscribe from a shell, riding out restarts and dead links; and watch a broker.
#[derive(Parser)]
#[command(
    name = "holdline",
    version,
    after_help = "Examples:
  holdline pub orders/eu/created '{\"id\":17}'
  holdline sub 'orders/#' --from start
  holdline status

Exit codes: 0 for success, 1 for a failure, and 2 for a command line that cannot be parsed."
)]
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
    /// Say what needs attention, and give the broker's main figures
    Status(status::Arguments),
    /// Watch the same, with each list, on a full screen
    Top(top::Arguments),
    /// List the topics that have had events since the broker started, busiest first
    Topics(topics::Arguments),
    /// List the clients that are connected, or those that have gone
    Connections(connections::Arguments),
    /// List workers, stop and start them, and change their settings
    Workers(workers::Arguments),
    /// List, retry or discard the events that workers have given up on
    DeadLetters(dead_letters::Arguments),
    /// List, create, move and delete named subscriptions
    Subscriptions(subscriptions::Arguments),
    /// List the nodes of a cluster, or remove one
    Nodes(nodes::Arguments),
    /// Look into an outbox, drain it, or deal with its rejected events
    Outbox(outbox::Arguments),
    /// Run the connect check once, and say which step fails
    Ping(ping::Arguments),
    /// Load a broker, and print its rate and latencies
    Bench(bench::Arguments),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Examples:
  holdline completions bash > ~/.local/share/bash-completion/completions/holdline
  holdline completions fish > ~/.config/fish/completions/holdline.fish")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Arguments { target, verb } = match Arguments::try_parse() {
        Err(error) if error.to_string().contains(Token::PREFIX) => {
            let _ = write!(io::stderr(), "{}", Token::hide_in(&error.to_string()));
            return ExitCode::from(2);
        }
        parsed => parsed.unwrap_or_else(|error| error.exit()),
    };
    // Commands may fill stderr, and a worker's watchdog must not wait for that.
    let (news, _flushed_on_drop) = if matches!(verb, Verb::Work(_)) {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_NEWS);
        let (writer, guard) = builder.finish(io::stderr());
        (BoxMakeWriter::new(writer), Some(guard))
    } else if matches!(&verb, Verb::Top(arguments) if arguments.takes_the_screen()) {
        (BoxMakeWriter::new(io::stderr.with_max_level(Level::ERROR)), None)
    } else {
        (BoxMakeWriter::new(|| bar::News), None)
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
            tracing::error!(
                "error: {}",
                output::inert(Token::hide_in(&format!("{error:#}")).as_bytes())
            );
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
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(verb, Verb::Bench(_)) {
        runtime.worker_threads(1);
    }
    let runtime = runtime.enable_all().build()?;
    let result = match verb {
        Verb::Pub(arguments) => runtime.block_on(publish::run(target, arguments)),
        Verb::Subscriptions(arguments) => runtime.block_on(subscriptions::run(target, arguments)),
        Verb::Work(arguments) => runtime.block_on(work::run(target, arguments)),
        Verb::Request(arguments) => runtime.block_on(request::run(target, arguments)),
        Verb::Workers(arguments) => runtime.block_on(workers::run(target, arguments)),
        Verb::DeadLetters(arguments) => runtime.block_on(dead_letters::run(target, arguments)),
        Verb::Nodes(arguments) => runtime.block_on(nodes::run(target, arguments)),
        Verb::Outbox(arguments) => runtime.block_on(outbox::run(target, arguments)),
        Verb::Sub(arguments) => runtime.block_on(subscribe::run(target, arguments)),
        Verb::Status(arguments) => runtime.block_on(status::run(target, arguments)),
        Verb::Top(arguments) => runtime.block_on(top::run(target, arguments)),
        Verb::Topics(arguments) => runtime.block_on(topics::run(target, arguments)),
        Verb::Connections(arguments) => runtime.block_on(connections::run(target, arguments)),
        Verb::Ping(arguments) => runtime.block_on(ping::run(target, arguments)),
        Verb::Bench(arguments) => runtime.block_on(bench::run(target, arguments)),
        Verb::Completions { shell } => {
            // Given stdout itself, it would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "holdline", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    };
    // A read of stdin cannot be cancelled, and must not delay the exit for long. A task that is
    // dropped here kills its command.
    runtime.shutdown_timeout(Duration::from_millis(100));
    result
}
