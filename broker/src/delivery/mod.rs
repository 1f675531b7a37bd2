//! Serves each subscriber from its position, out of memory or off the disk.
//!
//! Nothing is queued for a subscriber. A [`Subscription`] pulls from the shared log when its client
//! has room, so a slow one falls behind and costs the others nothing.
//!
//! | Module | Job |
//! |---|---|
//! | `feed` | What all subscribers share |
//! | `tail`, `stored` | The newest batches, in memory |
//! | `router`, `bell` | Who wants a batch, and waking them |
//! | `strain` | Putting live delivery first when the cores are busy |
//! | `history`, `catch_up`, `pick` | Older batches, off the disk; and single events |
//! | `subscription`, `open`, `start` | One subscriber's position, and where it begins |
//! | `filters`, `scope`, `select` | Its part of a batch |

mod bell;
mod catch_up;
mod feed;
mod filters;
mod history;
mod open;
mod pick;
mod router;
mod scope;
mod select;
mod start;
mod stored;
mod strain;
mod subscription;
mod tail;

pub use feed::Feed;
pub use pick::Picked;
pub use router::Routing;
pub use start::resolve;
pub use stored::Stored;
pub use subscription::{Delivery, Subscription};
