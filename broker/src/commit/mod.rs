//! Orders batches, drops resends, and syncs a group at a time.
//!
//! Every front end goes through [`Intake`]. One [`Committer`] takes whatever has gathered there,
//! writes it, and syncs once. Only then does it confirm or deliver anything.
//!
//! | Module | Job |
//! |---|---|
//! | `intake`, `sender`, `lane` | The way in, a batch's way there, and a publisher's |
//! | `admission`, `ownership` | Which events a user may publish, and which names it may use |
//! | `gate`, `overdraft`, `quotas` | Who must wait for room |
//! | `committer`, `lookout` | The loop, and its wait for the next request |
//! | `publishing`, `holds`, `grant`, `managing`, `letters`, `workers` | What each kind of request adds to the log |
//! | `tenancy`, `sessions`, `interests` | The same for an MQTT connection; its session's end and will; its name's filters |
//! | `listing` | Reading the names out of it |

mod admission;
mod committer;
pub mod gate;
mod grant;
mod holds;
mod intake;
mod interests;
mod lane;
mod letters;
mod listing;
mod lookout;
mod managing;
mod overdraft;
mod ownership;
mod publishing;
mod quotas;
mod sender;
mod sessions;
mod tenancy;
mod workers;

pub use committer::Committer;
pub use grant::Grant;
pub use holds::{Application, HolderRequest, Notice};
pub use intake::{Intake, Seat};
pub use lane::{Lane, Outcome};
pub use letters::Rejected;
pub use managing::{Creation, Instruction, Origin};
pub use sender::Sender;
pub use tenancy::{Resumed, Tenancy};
pub use workers::Presence;
