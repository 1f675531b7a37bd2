//! Serves each subscriber from its position, out of memory or off the disk.
//!
//! Nothing is queued for a subscriber. A [`Subscription`] pulls from the shared log when its client
//! has room, so a slow one falls behind and costs the others nothing.

mod feed;
mod filters;
mod history;
mod open;
mod router;
mod scope;
mod select;
mod start;
mod stored;
mod subscription;

pub use feed::Feed;
pub use start::resolve;
pub use stored::Stored;
pub use subscription::{Delivery, Subscription};
