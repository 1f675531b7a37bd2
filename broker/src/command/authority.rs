//! The local CA, and the certificates and tokens that the commands give out.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use holdline_broker::{ClusterKey, Digest, UserName};
use holdline_protocol::login::Token;
use holdline_transport::tls::read_chain;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, date_time_ymd,
};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, parse_x509_certificate};

/// Long, since a device whose broker's certificate expires is cut off. They are valid from 1975, so
/// that one with no clock can connect too.
const LIFE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub struct Authority(Issuer<'static, KeyPair>);

/// A certificate and its key in PEM form, and the certificate's hash.
pub struct Issued {
    pub certificate: String,
    pub key: String,
    pub hash: Digest,
}

impl Issued {
    fn new(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        Self {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            hash: Digest::of(certificate.der()),
        }
    }
}

impl Authority {
    pub fn create() -> anyhow::Result<(Self, Issued)> {
        // Each has a name of its own, so that a client can trust several.
        let name = format!("Holdline CA {:08x}", getrandom::u32()?);
        let (mut params, key) = (parameters(&name, &[], 2 * LIFE)?, KeyPair::generate()?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let own = Issued::new(&params.self_signed(&key)?, &key);
        Ok((Self(Issuer::new(params, key)), own))
    }

    /// Its key lies beside its certificate, and ends in `.key`.
    pub fn read(certificate: Option<&Path>) -> anyhow::Result<Self> {
        let certificate =
            certificate.context("the config has no `client_ca` under [tls] to sign with")?;
        let key = certificate.with_extension("key");
        let read = || {
            let (own, key) =
                (read_chain(certificate)?.swap_remove(0), std::fs::read_to_string(&key)?);
            // The parser's error could quote the key.
            let key = KeyPair::from_pem(&key).ok().context("the key is not in PKCS #8 form")?;
            ensure!(
                parse_x509_certificate(&own)?.1.public_key().raw == key.subject_public_key_info(),
                "the key is not that certificate's"
            );
            Ok(Self(Issuer::from_ca_cert_der(&own, key)?))
        };
        read().with_context(|| format!("cannot sign with the CA in {certificate:?} and {key:?}"))
    }

    pub fn has_issued(&self, certificate: &Path) -> anyhow::Result<bool> {
        let (chain, own_key) = (read_chain(certificate)?, self.0.key().subject_public_key_info());
        let (_, own_key) = SubjectPublicKeyInfo::from_der(&own_key)?;
        Ok(parse_x509_certificate(&chain[0])?.1.verify_signature(Some(&own_key)).is_ok())
    }

    /// It is also good for loopback.
    pub fn issue_for_broker(&self, hosts: &[String]) -> anyhow::Result<Issued> {
        let mut all = hosts.to_vec();
        all.extend(
            ["localhost", "127.0.0.1", "::1"]
                .map(String::from)
                .into_iter()
                .filter(|own| !hosts.contains(own)),
        );
        self.issue(parameters("Holdline broker", &all, LIFE)?, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn issue_for_user(&self, name: &UserName) -> anyhow::Result<Issued> {
        self.issue(parameters(name.as_str(), &[], LIFE)?, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// With one purpose only, so that no user can pass for the broker.
    fn issue(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> anyhow::Result<Issued> {
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        (params.key_usages, params.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], vec![purpose]);
        let key = KeyPair::generate()?;
        Ok(Issued::new(&params.signed_by(&key, &self.0)?, &key))
    }
}

fn parameters(name: &str, hosts: &[String], life: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()? + life;
    Ok(params)
}

/// A name or an address for the broker's certificate.
pub fn parse_host(text: &str) -> anyhow::Result<String> {
    let host = text.trim().trim_matches(['[', ']']);
    let is_wildcard =
        host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_unspecified());
    ensure!(
        rustls::pki_types::ServerName::try_from(host).is_ok() && !is_wildcard,
        "give the name or the address that clients will dial, with no scheme or port"
    );
    Ok(host.to_ascii_lowercase())
}

/// A certificate and its key, in one text. No CA signs it, so no user's or broker's certificate can
/// pass for a node's.
pub fn new_cluster_key() -> anyhow::Result<String> {
    let (name, key) = (format!("Holdline cluster {:08x}", getrandom::u32()?), KeyPair::generate()?);
    let mut params = parameters(&name, &[ClusterKey::NAME.into()], 2 * LIFE)?;
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
}

/// A token, and the hash to store.
pub fn new_token() -> anyhow::Result<(String, Digest)> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    let token = format!("{}{}", Token::PREFIX, hex::encode(secret));
    let hash = Digest::of(&token);
    Ok((token + "\n", hash))
}
