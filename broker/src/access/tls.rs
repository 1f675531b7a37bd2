//! The broker's certificate, and the check of its clients'.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use holdline_transport::tls::{Chain, provider, read_chain, read_identity, read_roots};
use rustls::ServerConfig;
use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use tracing::warn;
use x509_parser::parse_x509_certificate;

use super::{Digest, UserName};

const EXPIRY_NOTICE: Duration = Duration::from_secs(30 * 24 * 3600);

/// The broker's certificate, and the CA of its clients'.
#[derive(Clone)]
pub struct Tls {
    pub(crate) server: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    /// The hash of its file, which tells a reload whether it has changed.
    pub(crate) client_ca: Option<Digest>,
}

impl Tls {
    /// Reads PEM files. With a `client_ca`, clients may show a certificate that it has signed.
    pub fn read(certificate: &Path, key: &Path, client_ca: Option<&Path>) -> io::Result<Self> {
        let verifier = match client_ca {
            Some(path) => {
                let builder = WebPkiClientVerifier::builder_with_provider(
                    read_roots(path)?.into(),
                    provider(),
                );
                builder.allow_unauthenticated().build().map_err(io::Error::other)?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder =
            builder.map_err(io::Error::other)?.with_client_cert_verifier(verifier.clone());
        let server = builder.with_cert_resolver(Arc::new(read_identity(certificate, key)?)).into();
        if let Ok((_, own)) = parse_x509_certificate(&read_chain(certificate)?[0])
            && own.validity().time_to_expiration().is_none_or(|left| left < EXPIRY_NOTICE)
        {
            let (from, until) = (own.validity().not_before, own.validity().not_after);
            warn!("{certificate:?} is valid only from {from} until {until}; renew it");
        }
        let client_ca = client_ca.map(std::fs::read).transpose()?.map(Digest::of);
        Ok(Self { server, verifier, client_ca })
    }

    /// Whether a handshake with `chain` would succeed now.
    pub(crate) fn trusts(&self, chain: &Chain) -> bool {
        self.client_ca.is_some()
            && self.verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).is_ok()
    }
}

/// The common name of the certificate that begins `chain`.
pub(super) fn name_in(chain: &Chain) -> Option<UserName> {
    let (_, certificate) = parse_x509_certificate(chain.first()?).ok()?;
    certificate.subject().iter_common_name().next()?.as_str().ok()?.parse().ok()
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tls").finish_non_exhaustive()
    }
}
