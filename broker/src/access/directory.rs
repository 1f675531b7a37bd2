//! Finding the user for a login, and what a reload changes.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_transport::tls::Chain;

use super::account::Rights;
use super::{Access, Account, Certificate, Digest, Origin, PasswordHash, Tls, UserName, tls};
use crate::limits::Limits;

/// What a client has shown.
#[derive(Clone)]
pub enum Proof {
    None,
    /// The same, over MQTT, where a user may stand for those.
    Anonymous,
    Token(Digest),
    /// With the hash that it has matched.
    Password(Arc<(UserName, PasswordHash)>),
    /// With the CA that the handshake held it against.
    Certificate(Arc<(Chain, Option<Digest>)>),
}

/// One version of [`Access`], ready for logins.
pub struct Directory {
    /// On a broker without users.
    everyone: Option<Arc<Account>>,
    by_name: HashMap<UserName, (Arc<Account>, Option<Certificate>)>,
    by_token: HashMap<Digest, Arc<Account>>,
    passwords: HashMap<UserName, PasswordHash>,
    anonymous: Option<Arc<Account>>,
    /// Those that have lost a right since the version before.
    narrowed: HashSet<UserName>,
    pub tls: Option<Tls>,
    pub origins: Vec<Origin>,
}

impl Directory {
    /// A user that `old` has keeps its account, so its connections have the new rights at once.
    pub fn new(access: Access, limits: &Limits, old: Option<&Self>) -> Self {
        let Access { users, tls, origins } = access;
        let everyone = users.is_none().then(|| {
            let kept = old.and_then(|old| old.everyone.clone());
            kept.unwrap_or_else(|| Account::new(None, Rights::new(None, limits)).into())
        });
        let (mut by_name, mut by_token, mut narrowed) =
            (HashMap::new(), HashMap::new(), HashSet::new());
        let (mut passwords, mut anonymous) = (HashMap::new(), None);
        for (name, user) in users.into_iter().flatten() {
            let rights = Rights::new(Some((&name, &user)), limits);
            let account = match old.and_then(|old| old.by_name.get(&name)) {
                Some((account, _)) => {
                    if !account.replace_rights(rights) {
                        narrowed.insert(name.clone());
                    }
                    account.clone()
                }
                None => Account::new(Some(name.clone()), rights).into(),
            };
            by_token.extend(user.tokens.iter().map(|token| (*token, account.clone())));
            passwords.extend(user.password.map(|hash| (name.clone(), hash)));
            anonymous = anonymous.or_else(|| user.is_anonymous.then(|| account.clone()));
            by_name.insert(name, (account, user.certificate));
        }
        Self { everyone, by_name, by_token, passwords, anonymous, narrowed, tls, origins }
    }

    pub fn is_open(&self) -> bool {
        self.everyone.is_some()
    }

    pub fn has_anonymous(&self) -> bool {
        self.anonymous.is_some()
    }

    pub fn password_of(&self, user: &str) -> Option<(UserName, PasswordHash)> {
        let (name, hash) = self.passwords.get_key_value(&user.parse::<UserName>().ok()?)?;
        Some((name.clone(), hash.clone()))
    }

    /// That of `user`; or on a broker without users, everyone's.
    pub fn account(&self, user: &str) -> Option<&Arc<Account>> {
        self.everyone
            .as_ref()
            .or_else(|| Some(&self.by_name.get(&user.parse::<UserName>().ok()?)?.0))
    }

    pub fn find(&self, proof: &Proof) -> Result<&Arc<Account>, ProtocolError> {
        let found = match (&self.everyone, proof) {
            (Some(everyone), _) => Ok(everyone),
            (None, Proof::None) => {
                Err("this broker needs a token or a certificate, and none was given")
            }
            (None, Proof::Anonymous) => self.anonymous.as_ref().ok_or("this broker needs a login"),
            (None, Proof::Password(shown)) => (self.account(shown.0.as_str()))
                .filter(|_| self.passwords.get(&shown.0) == Some(&shown.1))
                .ok_or("the password was changed"),
            (None, Proof::Token(token)) => {
                self.by_token.get(token).ok_or("the token is wrong, or was revoked")
            }
            (None, Proof::Certificate(shown)) => self
                .holder_of(&shown.0, shown.1)
                .ok_or("the certificate is no user's, or was revoked"),
        };
        found.map_err(|detail| ErrorCode::LOGIN_FAILED.because(detail))
    }

    /// Whether a connection that logged in under the version before may stay.
    pub fn keeps(&self, proof: &Proof, account: &Arc<Account>) -> bool {
        self.find(proof).is_ok_and(|found| Arc::ptr_eq(found, account))
            && account.name.as_ref().is_none_or(|name| !self.narrowed.contains(name))
    }

    fn holder_of(&self, chain: &Chain, checked_by: Option<Digest>) -> Option<&Arc<Account>> {
        let (account, certificate) = self.by_name.get(&tls::name_in(chain)?)?;
        let is_own = match (*certificate)? {
            Certificate::Any => true,
            Certificate::Only(hash) => hash == Digest::of(&chain[0]),
        };
        let tls = self.tls.as_ref()?;
        (is_own && (checked_by == tls.client_ca || tls.trusts(chain))).then_some(account)
    }
}
