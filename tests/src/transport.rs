//! The transport that the tests use. It is TCP, unless [`rerun_over`] has started them.

use std::path::{Path, PathBuf};

use holdline_broker::{Access, Tls};
use holdline_protocol::address::Address;
use holdline_protocol::link::Transport;
use holdline_transport::{tls, websocket};

use crate::process::{Ran, run};

const SCHEME: &str = "HOLDLINE_TEST_SCHEME";

/// A directory that `holdline-broker init` has filled. Unix sockets go there too.
const DIRECTORY: &str = "HOLDLINE_TEST_DIRECTORY";

/// Runs this program's tests whose names contain any of `names` again, over `scheme`.
pub async fn rerun_over(scheme: &str, names: &[&str]) -> Ran {
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("holdline.toml");
    run(
        "holdline-broker",
        &["init", "--host", "localhost", "--config", config.to_str().unwrap()],
        b"",
    )
    .await
    .success();
    let mut tests = tokio::process::Command::new(std::env::current_exe().unwrap());
    tests
        .args(names)
        .args(["--test-threads", "4"])
        .env(SCHEME, scheme)
        .env(DIRECTORY, directory.path());
    // The clients are given no CA, so this is also the test of the system's roots.
    tests.env("SSL_CERT_FILE", directory.path().join("ca.pem")).env_remove("SSL_CERT_DIR");
    tests.kill_on_drop(true).output().await.unwrap().into()
}

/// The scheme of this run.
pub fn scheme() -> String {
    std::env::var(SCHEME).unwrap_or("tcp".into())
}

fn directory() -> Option<PathBuf> {
    std::env::var_os(DIRECTORY).map(Into::into)
}

/// The URL for a port that is the caller's own.
pub fn url_for(port: u16) -> String {
    match directory().filter(|_| scheme() == "unix") {
        Some(directory) => format!("unix://{}/{port}", directory.display()),
        None => format!("{}://127.0.0.1:{port}", scheme()),
    }
}

/// A broker's certificate and key, if this run may need them.
pub fn certificate() -> Option<[PathBuf; 2]> {
    directory().map(|directory| ["broker.pem", "broker.key"].map(|name| directory.join(name)))
}

/// What a broker without users needs for this run.
pub fn access() -> Option<Access> {
    let tls = certificate().map(|[certificate, key]| Tls::read(&certificate, &key, None).unwrap());
    tls.is_some().then(|| Access { tls, ..Access::default() })
}

/// A connection to `url` with TLS if its scheme has that, and nothing more.
pub async fn dial_secured(url: &str, ca: Option<&Path>) -> Box<dyn Transport> {
    let address: Address = url.parse().unwrap();
    let bare = holdline_examples::relay::dial(&address).await.unwrap();
    match address {
        Address::Host(at) if at.scheme.is_tls => {
            tls::connect(bare, &at.host, tls::client_settings(ca, None).unwrap()).await.unwrap()
        }
        _ => bare,
    }
}

/// A connection to `url` that is ready for frames.
pub async fn dial_layered(url: &str) -> Box<dyn Transport> {
    let secured = dial_secured(url, None).await;
    match url.parse().unwrap() {
        Address::Host(at) if at.scheme.is_web => websocket::connect(secured, &at).await.unwrap(),
        _ => secured,
    }
}
