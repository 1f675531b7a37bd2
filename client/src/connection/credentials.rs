//! How a client proves who it is, and whom it trusts.

use std::io;
use std::path::{Path, PathBuf};

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::login::Token;

/// How a client proves who it is, and whom it trusts. Files are read again for each connection, so
/// a new token or certificate needs no restart. A [`Builder`](crate::Builder) has a method for each
/// field.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// A token to log in with.
    pub token: Option<Token>,
    /// A file that holds one. It counts before `token`.
    pub token_file: Option<PathBuf>,
    /// A PEM file with the authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with a certificate to log in with.
    pub certificate: Option<PathBuf>,
    /// A PEM file with its private key, if that is not in the same file.
    pub certificate_key: Option<PathBuf>,
    /// Whether a token may leave this machine without TLS.
    pub allow_cleartext: bool,
}

impl Credentials {
    /// From `HOLDLINE_TOKEN`, `HOLDLINE_TOKEN_FILE`, `HOLDLINE_CA`, `HOLDLINE_CERT`,
    /// `HOLDLINE_CERT_KEY` and `HOLDLINE_ALLOW_CLEARTEXT`, which takes `true` or `1`.
    pub fn from_env() -> Self {
        let value = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let is_set = |value: std::ffi::OsString| value == "1" || value.eq_ignore_ascii_case("true");
        Self {
            token: value("HOLDLINE_TOKEN").map(|text| Token::from(&*text.to_string_lossy())),
            token_file: value("HOLDLINE_TOKEN_FILE").map(Into::into),
            ca: value("HOLDLINE_CA").map(Into::into),
            certificate: value("HOLDLINE_CERT").map(Into::into),
            certificate_key: value("HOLDLINE_CERT_KEY").map(Into::into),
            allow_cleartext: value("HOLDLINE_ALLOW_CLEARTEXT").is_some_and(is_set),
        }
    }

    /// The token as it is now. It blocks if there is a file.
    pub(super) fn current_token(&self) -> Result<Option<Token>, ProtocolError> {
        self.token_file
            .as_deref()
            .map_or(Ok(self.token.clone()), |path| read_token(path).map(Some))
            .map_err(unusable)
    }

    /// The TLS settings as they are now. It blocks.
    #[cfg(feature = "tls")]
    pub(super) fn current_tls(
        &self,
    ) -> Result<holdline_transport::tls::ClientSettings, ProtocolError> {
        use holdline_transport::tls::{client_settings, read_identity};
        let identity = self.certificate.as_deref().map(|certificate| {
            read_identity(certificate, self.certificate_key.as_deref().unwrap_or(certificate))
        });
        identity
            .transpose()
            .and_then(|identity| client_settings(self.ca.as_deref(), identity))
            .map_err(unusable)
    }
}

fn read_token(path: &Path) -> io::Result<Token> {
    let problem = match std::fs::read_to_string(path).map(|text| Token::from(&*text)) {
        Ok(token) if token.is_plausible() => return Ok(token),
        Ok(_) => format!("{path:?} does not hold a token, and only that"),
        Err(error) => format!("cannot read the token in {path:?}: {error}"),
    };
    Err(io::Error::other(problem))
}

pub(super) fn unusable(problem: impl std::fmt::Display) -> ProtocolError {
    ErrorCode::UNUSABLE_CREDENTIALS.because(Token::hide_in(&problem.to_string()))
}
