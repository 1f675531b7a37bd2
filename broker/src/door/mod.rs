//! Every connection, from its accept to its end: how many there may be, who has logged in, and who
//! must leave.
//!
//! A connection is a stranger until it logs in. No newcomer is turned away before that: when there
//! are too many strangers, one of them goes, so that those who stall cannot keep out the rest.
//!
//! | Module | Job |
//! |---|---|
//! | `guest` | One connection's way through |
//! | `strangers` | Which of them goes |
//! | `failures` | Failed logins, and how much of them is logged |

mod failures;
mod guest;
mod strangers;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::info;

use self::failures::Failures;
pub use self::guest::Guest;
use self::strangers::Strangers;
use crate::Error;
use crate::access::{Access, Account, Directory, Proof};
use crate::dismissal::Dismissal;
use crate::limits::{Limits, max_sockets};
use crate::memory::Memory;

/// What limits count by. `None` is this machine, with no network between.
type Source = Option<IpAddr>;

pub struct Door {
    pub limits: Arc<Limits>,
    /// Strangers and users together, as far as the system's files go.
    pub max_sockets: usize,
    /// Rung at the start if there are users, and at each reload.
    pub has_new_users: Notify,
    memory: Arc<Memory>,
    hall: Mutex<Hall>,
    /// One reload at a time.
    reloading: Mutex<()>,
}

/// One lock covers the directory and the logins, so that none slips past a reload.
struct Hall {
    directory: Arc<Directory>,
    arrivals: u64,
    strangers: Strangers,
    logins: HashMap<u64, Login>,
    logins_by_source: HashMap<Source, usize>,
    failures: Failures,
}

#[derive(Clone)]
struct Login {
    proof: Proof,
    account: Arc<Account>,
    dismissal: Arc<Dismissal>,
}

/// Changes the [`Access`] of a running broker.
#[derive(Clone)]
pub struct Reloader(pub(crate) Arc<Door>);

impl Door {
    pub fn new(access: Access, limits: Arc<Limits>) -> Arc<Self> {
        let hall = Hall {
            directory: Directory::new(access, &limits, None).into(),
            arrivals: 0,
            strangers: Strangers::default(),
            logins: HashMap::new(),
            logins_by_source: HashMap::new(),
            failures: Failures::default(),
        };
        let (memory, has_new_users) = (Memory::new(limits.client_memory), Notify::new());
        if !hall.directory.is_open() {
            has_new_users.notify_one();
        }
        Arc::new(Self {
            limits,
            max_sockets: max_sockets(),
            has_new_users,
            memory,
            hall: hall.into(),
            reloading: Mutex::default(),
        })
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.hall().directory.clone()
    }

    /// Lets in a stranger.
    pub fn admit(self: &Arc<Self>, address: Option<IpAddr>) -> Guest {
        let (source, payer, mut hall) = (address.map(source_of), self.memory.payer(), self.hall());
        hall.arrivals += 1;
        let serial = hall.arrivals;
        hall.strangers.add(serial, source, payer.dismissal.clone());
        let most =
            self.limits.pending_logins.min(self.max_sockets.saturating_sub(hall.logins.len()));
        if hall.strangers.len() > most {
            hall.strangers.dismiss_one();
        }
        Guest::new(self.clone(), serial, source, payer)
    }

    /// Ends the strangers whose time is up.
    pub fn tick(&self) {
        let (now, mut hall) = (Instant::now(), self.hall());
        hall.strangers.dismiss_overdue(now, self.limits.login_timeout);
        hall.failures.tick(now);
    }

    fn hall(&self) -> MutexGuard<'_, Hall> {
        self.hall.lock().unwrap()
    }

    /// An HTTP connection logs in again with each request.
    fn log_in(
        &self,
        serial: u64,
        source: Source,
        proof: Proof,
        dismissal: &Arc<Dismissal>,
    ) -> Result<Arc<Account>, ProtocolError> {
        let Hall { directory, strangers, logins, logins_by_source, .. } = &mut *self.hall();
        dismissal.reason().map_or(Ok(()), Err)?;
        let account = directory.find(&proof)?.clone();
        if !logins.contains_key(&serial) {
            // Some sockets stay free, so that newcomers can be told.
            let most =
                self.limits.connections.min(self.max_sockets - (self.max_sockets / 8).min(64));
            let from_source = logins_by_source.get(&source).copied().unwrap_or(0);
            if logins.len() >= most {
                return Err(
                    ErrorCode::TOO_MANY_CONNECTIONS.because(format_args!("the limit is {most}"))
                );
            } else if source.is_some() && from_source >= self.limits.connections_per_address {
                let detail = format_args!("the limit for one address is {from_source}");
                return Err(ErrorCode::TOO_MANY_CONNECTIONS.because(detail));
            }
            logins_by_source.insert(source, from_source + 1);
            strangers.remove(serial);
        }
        logins.insert(
            serial,
            Login { proof, account: account.clone(), dismissal: dismissal.clone() },
        );
        Ok(account)
    }

    fn leave(&self, serial: u64, source: Source) {
        let Hall { strangers, logins, logins_by_source, .. } = &mut *self.hall();
        strangers.remove(serial);
        if logins.remove(&serial).is_some()
            && let Some(count @ 2..) = logins_by_source.remove(&source)
        {
            logins_by_source.insert(source, count - 1);
        }
    }
}

/// One machine has a whole /64 of IPv6.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Reloader {
    /// Takes all of `access`, or none of it. A connection ends only if its login is gone or its
    /// user has lost a right; its client then logs in again. It blocks while it goes through the
    /// users.
    pub fn reload(&self, access: Access) -> Result<(), Error> {
        let (door, _turn) = (&self.0, self.0.reloading.lock().unwrap());
        let old = door.directory();
        if access.users.is_none() && !old.is_open() {
            return Err(Error::Reload("it has no users, and so would let anyone in"));
        } else if access.tls.is_none() && old.tls.is_some() {
            return Err(Error::Reload("it has no certificate"));
        }
        let (users, directory) = (
            access.users.as_ref().map_or(0, |users| users.len()),
            Directory::new(access, &door.limits, Some(&old)),
        );
        let directory = Arc::new(directory);
        let logins = {
            let mut hall = door.hall();
            hall.directory = directory.clone();
            Vec::from_iter(hall.logins.values().cloned())
        };
        // Not under the lock, since a new CA means checking every certificate's signature.
        let revoked = logins.iter().filter(|login| !directory.keeps(&login.proof, &login.account));
        let closed =
            revoked.inspect(|login| login.dismissal.give(ErrorCode::ACCESS_CHANGED)).count();
        info!(users, closed, "reloaded users, rules and certificates");
        door.has_new_users.notify_one();
        Ok(())
    }
}
