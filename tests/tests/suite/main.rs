//! Holdline's promises, each tested on real sockets, and on real processes where a fault needs
//! them.

mod bad_input;
mod catching_up;
mod cli;
mod cli_durable;
mod connecting;
mod crashes;
mod damage;
mod dead_links;
mod delivery;
mod event_options;
mod fan_out;
mod giving_up;
mod kills;
mod named;
mod outbox;
mod retention;
mod slow_disk;
mod startup;
