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
//! | `departures` | Who has gone, and why |
//! | `failures` | Failed logins, and how much of them is logged |

mod departures;
mod failures;
mod guest;
mod strangers;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::report::Departure;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::info;

use self::departures::Departures;
pub use self::departures::Ending;
use self::failures::Failures;
pub use self::guest::Guest;
use self::strangers::Strangers;
use crate::Error;
use crate::access::{Access, Account, Directory, Proof};
use crate::dismissal::Dismissal;
use crate::limits::Limits;
use crate::memory::Memory;
use crate::statistics::{Activity, Totals};

/// What limits count by. `None` is this machine, with no network between.
type Source = Option<IpAddr>;

pub struct Door {
    pub limits: Arc<Limits>,
    /// Strangers and users together, as far as the system's files go.
    pub max_sockets: usize,
    /// Rung at the start if there are users, and at each reload.
    pub has_new_users: Notify,
    pub memory: Arc<Memory>,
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
    departures: Departures,
}

#[derive(Clone)]
struct Login {
    proof: Proof,
    account: Arc<Account>,
    dismissal: Arc<Dismissal>,
    activity: Arc<Activity>,
}

/// Changes the [`Access`] of a running broker.
#[derive(Clone)]
pub struct Reloader(pub(crate) Arc<Door>);

impl Door {
    pub fn new(access: Access, limits: Arc<Limits>, max_sockets: usize) -> Arc<Self> {
        let hall = Hall {
            directory: Directory::new(access, &limits, None).into(),
            arrivals: 0,
            strangers: Strangers::default(),
            logins: HashMap::new(),
            logins_by_source: HashMap::new(),
            failures: Failures::default(),
            departures: Departures::default(),
        };
        let (memory, has_new_users) = (Memory::new(limits.client_memory), Notify::new());
        if !hall.directory.is_open() {
            has_new_users.notify_one();
        }
        Arc::new(Self {
            limits,
            max_sockets,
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
    pub fn admit(self: &Arc<Self>, peer: Option<SocketAddr>, totals: Arc<Totals>) -> Guest {
        let (source, activity) =
            (peer.map(|peer| source_of(peer.ip())), Activity::new(totals, peer));
        let (payer, mut hall) = (self.memory.payer(), self.hall());
        hall.arrivals += 1;
        let serial = hall.arrivals;
        hall.strangers.add(serial, source, payer.dismissal.clone());
        let most =
            self.limits.pending_logins.min(self.max_sockets.saturating_sub(hall.logins.len()));
        if hall.strangers.len() > most {
            hall.strangers.dismiss_one();
        }
        Guest::new(self.clone(), serial, source, payer, activity.into())
    }

    /// How many have logged in.
    pub fn connections(&self) -> usize {
        self.hall().logins.len()
    }

    /// The connections that have logged in and that `viewer` may see, each with its user.
    pub fn present(&self, viewer: &Account) -> Vec<(Arc<Account>, Arc<Activity>)> {
        let (sees_all, hall) = (viewer.sees_all(), self.hall());
        let visible =
            hall.logins.values().filter(|login| sees_all || login.account.name == viewer.name);
        visible.map(|login| (login.account.clone(), login.activity.clone())).collect()
    }

    /// Those that `viewer` may see, in no order.
    pub fn departures(&self, viewer: &Account) -> Vec<Departure> {
        let sees_all = viewer.sees_all();
        self.hall().departures.list(|user| sees_all || user == viewer.user())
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
    fn log_in(&self, guest: &Guest, proof: Proof) -> Result<Arc<Account>, ProtocolError> {
        let (serial, source, dismissal) = (guest.serial, guest.source, &guest.payer.dismissal);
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
        let (dismissal, activity) = (dismissal.clone(), guest.activity.clone());
        let before =
            logins.insert(serial, Login { proof, account: account.clone(), dismissal, activity });
        // A proxy may send several users' requests over one connection.
        if before.is_some_and(|before| before.account.name != account.name) {
            guest.activity.part.lock().unwrap().take();
        }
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
