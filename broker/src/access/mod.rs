//! Who may get in, and what each may do.
//!
//! | Module | Job |
//! |---|---|
//! | `user`, `password`, `tls`, `origin` | What an operator sets |
//! | `directory` | Finding the user for a login, and what a reload changes |
//! | `account`, `pace` | One user's rights and publish rate, shared by its connections |
//! | `caller` | One connection's login, which each front end passes on with each request |

mod account;
mod caller;
mod directory;
mod origin;
mod pace;
mod password;
mod tls;
mod user;

use std::collections::BTreeMap;

pub use self::account::Account;
pub use self::caller::Caller;
pub use self::directory::{Directory, Proof};
pub use self::origin::Origin;
pub use self::password::PasswordHash;
pub use self::tls::Tls;
pub use self::user::{Certificate, Digest, InvalidText, Rule, User, UserName};

/// Who may get in. All of it can be [reloaded](crate::Reloader).
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// With `None`, anyone who connects may do anything. With an empty map, no one gets in.
    pub users: Option<BTreeMap<UserName, User>>,
    /// For `tls://` and `https://` listeners.
    pub tls: Option<Tls>,
    /// The other sites whose pages may use HTTP and WebSocket.
    pub origins: Vec<Origin>,
}
