//! Certificates and handshakes.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::link::Transport;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, CipherSuite, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::read_ahead::ReadAhead;

/// A certificate, and then those that vouch for it.
pub type Chain = Vec<CertificateDer<'static>>;

/// Whom a client trusts, and its own certificate.
pub type ClientSettings = Arc<ClientConfig>;

/// The ciphers of both ends. It is passed by hand, so a program's own default does not matter.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        // As browsers do. It has fewer rounds than AES-256, which rustls would put first.
        provider
            .cipher_suites
            .sort_by_key(|one| one.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.into()
    });
    PROVIDER.clone()
}

/// Reads a PEM file with `parse`. Its errors are not shown, since they can quote a private key.
fn read_pem<T>(
    path: &Path,
    what: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> io::Result<T> {
    let text = std::fs::read(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {path:?}: {error}")))?;
    let parsed = parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
    parsed.map_err(|_| io::Error::other(format!("{path:?} holds no {what} in PEM form")))
}

/// The certificates in a PEM file. There is at least one.
pub fn read_chain(path: &Path) -> io::Result<Chain> {
    read_pem(path, "certificate", |text| {
        let chain = CertificateDer::pem_slice_iter(text).collect::<Result<Chain, _>>()?;
        if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) }
    })
}

/// The authorities in a PEM file.
pub fn read_roots(path: &Path) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let added = read_chain(path)?.into_iter().try_for_each(|one| roots.add(one));
    added.map_err(|error| {
        io::Error::other(format!("{path:?} is not a CA's certificate: {error}"))
    })?;
    Ok(roots)
}

/// A certificate with its private key. Both may be in one file.
pub fn read_identity(certificate: &Path, key: &Path) -> io::Result<SingleCertAndKey> {
    let chain = read_chain(certificate)?;
    let secret = read_pem(key, "unencrypted private key", PrivateKeyDer::from_pem_slice)?;
    let unfit =
        |error| io::Error::other(format!("{key:?} is not a key for {certificate:?}: {error}"));
    Ok(CertifiedKey::from_der(chain, secret, &provider()).map_err(unfit)?.into())
}

/// Without a `ca`, a client trusts the authorities that the system does.
pub fn client_settings(
    ca: Option<&Path>,
    identity: Option<SingleCertAndKey>,
) -> io::Result<ClientSettings> {
    static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    let roots = ca.map_or_else(|| Ok(SYSTEM_ROOTS.clone()), |ca| read_roots(ca).map(Arc::new))?;
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(io::Error::other)?.with_root_certificates(roots);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(identity)),
        None => builder.with_no_client_auth(),
    };
    // Each connection has settings of its own, from the files as they are then.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config.into())
}

/// A client's handshake with `host`.
pub async fn connect(
    transport: Box<dyn Transport>,
    host: &str,
    settings: ClientSettings,
) -> io::Result<Box<dyn Transport>> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(TlsConnector::from(settings).connect(name, ReadAhead::new(transport)).await?))
}

/// A broker's handshake. It also gives the client's certificates, if it showed any.
pub async fn accept(
    transport: Box<dyn Transport>,
    config: Arc<ServerConfig>,
) -> io::Result<(Box<dyn Transport>, Option<Chain>)> {
    let stream = TlsAcceptor::from(config).accept(ReadAhead::new(transport)).await?;
    let chain = stream.get_ref().1.peer_certificates().map(Chain::from);
    Ok((Box::new(stream), chain))
}

/// What a client's user is told, if `error` is TLS's refusal of a handshake. A broker's refusal of
/// the client's certificate comes only with the first read.
pub fn refusal(error: &io::Error) -> Option<ProtocolError> {
    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    let advice = match error {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => "give the CA that signed the broker's certificate, with --ca or `ca`",
        rustls::Error::InvalidCertificate(_) => {
            "check the URL's host, this machine's clock and the broker's certificate"
        }
        rustls::Error::InvalidMessage(_) => "the port may not speak TLS; try tcp:// or ws://",
        rustls::Error::AlertReceived(_) => "the broker refused; check this client's certificate",
        _ => return None,
    };
    Some(ErrorCode::TLS_FAILED.because(format_args!("{error}; {advice}")))
}
