//! Holdline's promises, each tested on real sockets, and on real processes where a fault needs
//! them.

mod bad_input;
mod catching_up;
mod cli;
mod cli_durable;
mod cli_workers;
mod connecting;
mod crashes;
mod damage;
mod dead_letters;
mod dead_links;
mod delivery;
mod event_options;
mod fan_out;
mod giving_up;
mod groups;
mod handlers;
mod kills;
mod named;
mod outbox;
mod remote_control;
mod requests;
mod retention;
mod slow_disk;
mod startup;
mod watchdog;
