//! One connection's way through the door.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use holdline_journal::storage::run_work;
use holdline_protocol::address::Scheme;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Claim, Id};
use holdline_protocol::login::Token;
use holdline_transport::tls::Chain;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::departures::is_routine;
use super::{Door, Ending, Hall, Source};
use crate::access::{Caller, Digest, Proof, Tls};
use crate::cluster::relay::Origin;
use crate::limits::{FAILED_LOGIN_PAUSE, FAREWELL_TIMEOUT};
use crate::memory::Payer;
use crate::statistics::{Activity, Part};

/// A connection's place among the strangers or the logins, until it is dropped.
pub struct Guest {
    pub door: Arc<Door>,
    pub payer: Payer,
    pub activity: Arc<Activity>,
    pub scheme: Scheme,
    /// Present if it may have to be passed on to a cluster's leader.
    pub origin: Option<Box<Origin>>,
    /// Present if another node has passed it on to this one.
    pub tunnel: Option<u64>,
    pub(super) serial: u64,
    pub(super) source: Source,
    /// For a login without a token.
    certificate: Proof,
}

impl Guest {
    pub(super) fn new(
        door: Arc<Door>,
        serial: u64,
        source: Source,
        payer: Payer,
        activity: Arc<Activity>,
    ) -> Self {
        let (scheme, certificate) = (Scheme::TCP, Proof::None);
        Self {
            door,
            payer,
            activity,
            scheme,
            origin: None,
            tunnel: None,
            serial,
            source,
            certificate,
        }
    }

    /// Notes the certificate that a handshake under `tls` has verified.
    pub fn show(&mut self, chain: Chain, tls: &Tls) {
        self.certificate = Proof::Certificate((chain, tls.client_ca).into());
    }

    pub async fn log_in(&self, token: Option<&Token>) -> Result<Caller, ProtocolError> {
        let proof = token.map(|token| Proof::Token(Digest::of(token.reveal())));
        self.enter(async { proof.unwrap_or_else(|| self.certificate.clone()) }).await
    }

    /// MQTT's login. The password is the one that the user has, or else a token.
    pub async fn log_in_as(
        &self,
        user: Option<&str>,
        password: Option<Bytes>,
    ) -> Result<Caller, ProtocolError> {
        let proof = async {
            let Some(password) = password.filter(|password| !password.is_empty()) else {
                return match self.certificate {
                    Proof::None if user.is_none_or(str::is_empty) => Proof::Anonymous,
                    _ => self.certificate.clone(),
                };
            };
            let token = Proof::Token(Digest::of(password.trim_ascii()));
            let Some(stored) = user.and_then(|user| self.door.directory().password_of(user)) else {
                return token;
            };
            let check = move || stored.1.matches(&password).then(|| Proof::Password(stored.into()));
            run_work(true, check).await.unwrap_or(token)
        };
        match self.enter(proof).await {
            Ok(caller) => Ok(Caller { is_mqtt: true, ..caller }),
            Err(error) if error.code == ErrorCode::LOGIN_FAILED => {
                Err(error.code.because("it gave no user's password, token or certificate"))
            }
            Err(error) => Err(error),
        }
    }

    /// A source that is past its failed logins waits for each answer, right or wrong. That slows
    /// guessing, and does not lock out a good client that shares its address with a bad one.
    async fn enter(&self, proof: impl Future<Output = Proof>) -> Result<Caller, ProtocolError> {
        let is_suspect = self.pause_if_suspect().await;
        match self.door.log_in(self, proof.await) {
            Ok(account) => {
                self.payer.join(account.name.as_ref().ok_or(self.source));
                let (payer, activity) = (self.payer.clone(), self.activity.clone());
                let limits = self.door.limits.clone();
                Ok(Caller { account, limits, payer, activity, is_mqtt: false })
            }
            Err(error) if error.code == ErrorCode::LOGIN_FAILED => {
                self.door.hall().failures.note(self.source);
                self.activity.totals.failed_logins.add(1);
                Err(if is_suspect {
                    ErrorCode::TOO_MANY_FAILED_LOGINS.because(error.detail)
                } else {
                    error
                })
            }
            Err(error) => Err(error),
        }
    }

    /// For a client that does not count its own connections.
    pub fn next_claim(&self, client: Id) -> Claim {
        Claim { client, connection: self.door.hall().departures.connections_of(client) + 1 }
    }

    /// Lists it among the connections.
    pub fn take_part(&self, part: Part) {
        if let Some(claim) = part.claim {
            let Hall { logins, departures, .. } = &mut *self.door.hall();
            let user = logins.get(&self.serial).and_then(|login| login.account.user());
            departures.arrive(claim, user, part.name.as_deref(), self.serial);
        }
        *self.activity.part.lock().unwrap() = Some(part);
    }

    /// Moves it from there to the departures.
    pub fn depart(&self, ending: Ending) {
        let Some(part) = self.activity.part.lock().unwrap().take() else { return };
        self.activity.totals.lost_clients.add(matches!(ending, Ending::Fault(_)).into());
        let Hall { logins, departures, .. } = &mut *self.door.hall();
        let client = self
            .activity
            .client(&part, logins.get(&self.serial).and_then(|login| login.account.user()));
        departures.depart(part.claim.map(|claim| claim.client), self.serial, client, ending);
    }

    /// Its login is the leader's business, so the door here stops timing it.
    pub fn pass_through(&self) {
        self.door.hall().strangers.remove(self.serial);
    }

    pub fn has_logged_in(&self) -> bool {
        self.door.hall().logins.contains_key(&self.serial)
    }

    /// Gives `farewell` a little time, unless the connection's socket is needed for another.
    pub async fn see_off(&self, farewell: impl Future) {
        let farewell = timeout(FAREWELL_TIMEOUT, farewell);
        match self.payer.dismissal.reason() {
            None => drop(self.payer.dismissal.ends(farewell).await),
            Some(_) if self.has_logged_in() => drop(farewell.await),
            Some(_) => drop(farewell.now_or_never()),
        }
    }

    pub fn log_closing(&self, error: &ProtocolError) {
        match error.code {
            code if is_routine(code) => debug!("closing: {error}"),
            _ if !self.may_complain() => debug!("closing: {error}"),
            ErrorCode::TIMED_OUT | ErrorCode::ACCESS_CHANGED => info!("closing: {error}"),
            _ => warn!("closing: {error}"),
        }
    }

    /// Whether to log what has gone wrong, since clients must not be able to flood the log.
    pub fn may_complain(&self) -> bool {
        self.door.hall().failures.may_complain()
    }

    async fn pause_if_suspect(&self) -> bool {
        let is_suspect = {
            let hall = self.door.hall();
            hall.failures.of(self.source) >= self.door.limits.failed_logins
                && !hall.logins.contains_key(&self.serial)
        };
        if is_suspect {
            Box::pin(sleep(FAILED_LOGIN_PAUSE)).await;
        }
        is_suspect
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.depart(Ending::vanished());
        self.door.leave(self.serial, self.source);
    }
}
