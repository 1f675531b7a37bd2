//! `init`: from nothing to a secured broker. And `renew`, for its certificate.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use holdline_broker::NodeAddresses;
use toml_edit::{Array, Value};

use crate::authority::{Authority, new_cluster_key, new_token, parse_host};
use crate::config_file::ConfigFile;
use crate::config_values::Text;
use crate::files;
use crate::settings::Flags;

#[derive(clap::Args)]
pub struct Hosts {
    /// A name or an address that clients will dial; may be repeated [default: the hosts of
    /// --cluster]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_host)]
    host: Vec<String>,
}

impl Hosts {
    /// All nodes of a cluster share one certificate.
    fn with(&self, nodes: Option<&NodeAddresses>) -> anyhow::Result<Vec<String>> {
        let mut all = self.host.clone();
        for (_, host) in nodes.iter().flat_map(|nodes| nodes.hosts()) {
            let host = parse_host(host)?;
            all.extend((!all.contains(&host)).then_some(host));
        }
        ensure!(!all.is_empty(), "name the broker with --host NAME, or its nodes with --cluster");
        Ok(all)
    }
}

pub fn run(flags: &Flags, hosts: &Hosts) -> anyhow::Result<()> {
    let nodes = flags.cluster.cluster.as_ref();
    let hosts = &hosts.with(nodes)?;
    let cluster = nodes.map(|nodes| format!("cluster = \"{nodes}\"\n")).unwrap_or_default();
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
        format!(
            include_str!("first_config.toml"),
            listen = listen,
            data = data,
            hash = hash,
            cluster = cluster
        ),
    );
    ConfigFile::parse(config, text.clone())?;

    let beside = |name| config.with_file_name(name);
    // The config comes last, so that a broker never starts on half of this.
    let all = [
        (beside("ca.pem"), ca.certificate),
        (beside("ca.key"), ca.key),
        (beside("broker.pem"), broker.certificate),
        (beside("broker.key"), broker.key),
        (beside("cluster.pem"), new_cluster_key()?),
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
    let start = match nodes {
        None => format!("Start the broker:\n  holdline-broker --config {config}\n"),
        Some(nodes) => nodes.hosts().fold(
            "Copy those files to each machine, apart from ca.key and admin.token, and start each node:\n".into(),
            |text, (number, host)| {
                format!(
                    "{text}  holdline-broker --config {config} --node {number}    # on {host}\n"
                )
            },
        ),
    };
    Ok(writeln!(
        io::stdout(),
        "Wrote {config}, a CA, the broker's certificate, a cluster key, and the first user's token.\n\n\
         {start}\n\
         Use it, from any machine that has these two files:\n  \
         holdline --url tls://{host} --ca {ca} --token-file {token} pub hello world\n\n\
         Add a user:\n  holdline-broker --config {config} user add NAME --publish 'orders/#' --out NAME.token"
    )?)
}

/// Clients trust the CA, so they need nothing new.
pub fn renew(flags: &Flags, hosts: &Hosts) -> anyhow::Result<()> {
    let file = flags.read_config()?;
    let nodes = flags.cluster.cluster.as_ref().or(file.cluster.as_ref().map(|Text(nodes)| nodes));
    let hosts = &hosts.with(nodes)?;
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
