//! `init`: from nothing to a secured broker. And `renew`, for its certificate.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use toml_edit::{Array, Value};

use crate::authority::{Authority, new_token, parse_host};
use crate::config_file::ConfigFile;
use crate::files;
use crate::settings::Flags;

#[derive(clap::Args)]
pub struct Hosts {
    /// A name or an address that clients will dial; may be repeated
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',', value_parser = parse_host)]
    host: Vec<String>,
}

pub fn run(flags: &Flags, Hosts { host: hosts }: &Hosts) -> anyhow::Result<()> {
    let is_loopback = |host: &String| {
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    let interface =
        match (hosts.iter().all(is_loopback), hosts.iter().any(|host| host.contains(':'))) {
            (true, false) => "127.0.0.1",
            (true, true) => "[::1]",
            (false, false) => "0.0.0.0",
            (false, true) => "[::]",
        };
    let ((authority, ca), (token, hash)) = (Authority::create()?, new_token()?);
    let broker = authority.issue_for_broker(hosts)?;
    let usual = [format!("tls://{interface}:7420"), format!("https://{interface}:7421")];
    let listen = Array::from_iter(if flags.listen.is_empty() { &usual[..] } else { &flags.listen });
    let data = flags.data.as_ref().map_or(Ok("holdline-data".into()), std::path::absolute)?;
    let data = Value::from(data.to_str().context("the data directory's name is not UTF-8")?);
    let (config, text) = (
        flags.config_path(),
        format!(include_str!("first_config.toml"), listen = listen, data = data, hash = hash),
    );
    ConfigFile::parse(config, text.clone())?;

    let beside = |name| config.with_file_name(name);
    // The config comes last, so that a broker never starts on half of this.
    let all = [
        (beside("ca.pem"), ca.certificate),
        (beside("ca.key"), ca.key),
        (beside("broker.pem"), broker.certificate),
        (beside("broker.key"), broker.key),
        (beside("admin.token"), token),
        (config.to_owned(), text),
    ];
    for (path, _) in all.iter().rev() {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists, and `init` replaces nothing; choose another directory with --config DIR/holdline.toml"
        );
    }
    let mut directory = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut directory, 0o700);
    directory
        .recursive(true)
        .create(beside(""))
        .with_context(|| format!("cannot create {:?}", beside("")))?;
    all.iter().try_for_each(|(path, contents)| files::write_secret(path, contents))?;

    let host = if hosts[0].contains(':') { format!("[{}]", hosts[0]) } else { hosts[0].clone() };
    let [config, ca, token] = [config, &beside("ca.pem"), &beside("admin.token")].map(quoted);
    Ok(writeln!(
        io::stdout(),
        "Wrote {config}, a CA, the broker's certificate, and the first user's token.\n\n\
         Start the broker:\n  holdline-broker --config {config}\n\n\
         Use it, from any machine that has these two files:\n  \
         holdline --url tls://{host} --ca {ca} --token-file {token} pub hello world\n\n\
         Add a user:\n  holdline-broker --config {config} user add NAME --publish 'orders/#' --out NAME.token"
    )?)
}

/// Clients trust the CA, so they need nothing new.
pub fn renew(file: &ConfigFile, Hosts { host: hosts }: &Hosts) -> anyhow::Result<()> {
    let tls = file
        .tls
        .as_ref()
        .context("the config has no [tls]; run `holdline-broker init` first")?
        .get_ref();
    let (authority, path) = (Authority::read(tls.client_ca.as_deref())?, &tls.certificate);
    ensure!(
        !path.exists() || authority.has_issued(path)?,
        "{path:?} is from another CA, so renew it there"
    );
    let issued = authority.issue_for_broker(hosts)?;
    ensure!(tls.key != tls.certificate, "the certificate and its key must have a file each");
    files::write_secret(&tls.key, &issued.key)?;
    files::write(&tls.certificate, &issued.certificate)?;
    crate::users::tell_how_to_reload(&format!("wrote {:?}", tls.certificate));
    Ok(())
}

/// As a shell takes it.
fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
