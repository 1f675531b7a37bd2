//! Holdline's promises, each tested on real sockets, and on real processes where a fault needs them.

mod bad_input;
mod cli;
mod connecting;
mod crashes;
mod dead_links;
mod delivery;
mod giving_up;
mod slow_disk;
mod startup;
