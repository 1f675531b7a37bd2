//! Orders batches, drops resends, and syncs a group at a time.
//!
//! Every front end publishes through [`Intake`]. One [`Committer`] takes whatever has gathered
//! there, writes it, and syncs once. Only then does it confirm or deliver anything.

mod committer;
mod decide;
mod intake;
mod retention;

pub use committer::Committer;
pub use intake::{Intake, Outcome};
