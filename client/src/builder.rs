//! The settings that all clients share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::address::Address;
use holdline_protocol::limits::{MAX_DEAD_AFTER_MILLIS, MIN_DEAD_AFTER_MILLIS};

use crate::Error;
use crate::connection::{
    Connector, Credentials, Dialer, Network, StateWatcher, SystemNetwork, Timing, check_support,
    usual_label,
};

/// A client's settings. See [`PublisherBuilder`](crate::PublisherBuilder) and
/// [`SubscriberBuilder`](crate::SubscriberBuilder). Mistakes are reported when the client starts.
#[must_use]
#[derive(Clone)]
pub struct Builder<Role> {
    urls: String,
    dialer: Dialer,
    pub(crate) timing: Timing,
    pub(crate) timeout: Option<Duration>,
    pub(crate) role: Role,
}

impl<Role> Builder<Role> {
    pub(crate) fn with_role(urls: &str, role: Role) -> Self {
        let dialer = Dialer {
            network: Arc::new(SystemNetwork),
            credentials: Credentials::default(),
            label: usual_label(),
        };
        Self { urls: urls.to_owned(), dialer, timing: Timing::DEFAULT, timeout: None, role }
    }

    /// The same way to the same broker, with no timeout, for another kind of client.
    pub(crate) fn for_role<Other: Default>(&self) -> Builder<Other> {
        let (urls, dialer) = (self.urls.clone(), self.dialer.clone());
        Builder { urls, dialer, timing: self.timing, timeout: None, role: Other::default() }
    }

    /// The deadline for `connect`, and for each later call that waits for the broker to answer.
    /// By default there is none, and calls wait out any outage.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The silence that counts as a fault: from 100 ms to an hour, and 5 s by default.
    pub fn dead_after(mut self, silence: Duration) -> Self {
        self.timing.dead_after = silence;
        self
    }

    /// The time for one connect check, handshake included: 4 s by default. While checks keep
    /// running out of time, they get longer, up to 30 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.timing.connect_timeout = timeout;
        self
    }

    /// Timing for links that charge by the byte: a probe every 60 s, a fault after 150 s of
    /// silence, and 30 s to connect.
    pub fn metered(mut self) -> Self {
        self.timing = Timing::METERED;
        self
    }

    /// What operators see this client as: `PROGRAM@HOST:PID` by default. The first 255 bytes count.
    pub fn label(mut self, label: impl AsRef<str>) -> Self {
        self.dialer.label = label.as_ref().into();
        self
    }

    /// Logs in with the token in this file, which is read again for each connection.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.dialer.credentials.token_file = Some(path.into());
        self
    }

    /// Logs in with this token.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.dialer.credentials.token = Some(token.as_ref().into());
        self
    }

    /// Trusts the authorities in this PEM file, in place of the system's.
    pub fn ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.dialer.credentials.ca = Some(path.into());
        self
    }

    /// Logs in with the certificate and the private key in these PEM files, which may be the same.
    pub fn certificate(mut self, path: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.dialer.credentials.certificate = Some(path.into());
        self.dialer.credentials.certificate_key = Some(key.into());
        self
    }

    /// Lets a token leave this machine without TLS, on a network that you trust.
    pub fn allow_cleartext(mut self) -> Self {
        self.dialer.credentials.allow_cleartext = true;
        self
    }

    /// Sets all of those at once, such as to [`Credentials::from_env`].
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.dialer.credentials = credentials;
        self
    }

    /// Resolves names and opens connections your way, such as through a proxy or a simulation.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.dialer.network = network;
        self
    }

    pub(crate) fn connector(&self) -> Result<(Connector, StateWatcher), Error> {
        let allowed = u128::from(MIN_DEAD_AFTER_MILLIS)..=u128::from(MAX_DEAD_AFTER_MILLIS);
        if !allowed.contains(&self.timing.dead_after.as_millis()) {
            return Err(Error::Setting("dead_after must be between 100 ms and an hour"));
        }
        if !(1..=*allowed.end()).contains(&self.timing.connect_timeout.as_millis()) {
            return Err(Error::Setting("connect_timeout must be between 1 ms and an hour"));
        }
        if self.dialer.credentials.token.as_ref().is_some_and(|token| !token.is_plausible()) {
            return Err(Error::Setting(
                "a token is one word, as `holdline-broker user add` prints it",
            ));
        }
        if self.dialer.label.is_empty() {
            return Err(Error::Setting("a label must not be empty"));
        }
        let addresses = Address::parse_list(&self.urls)?;
        addresses.iter().try_for_each(check_support)?;
        Ok(Connector::new(addresses, self.dialer.clone(), self.timing))
    }
}
