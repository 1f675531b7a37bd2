//! The flags and the environment, and what they and the config file come to.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use holdline_broker::{Access, Config, Origin, Tls};
use holdline_protocol::address::{DEFAULT_HTTP_URL, DEFAULT_URL};

use crate::cluster::ClusterFlags;
use crate::config_file::ConfigFile;
use crate::config_values::{Mode, Text};

const DEFAULT_CONFIG: &str = "holdline.toml";
const DEFAULT_DATA: &str = "./holdline-data";

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// A TOML file with these settings, users and retention rules; flags override it [default:
    /// ./holdline.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "HOLDLINE_CONFIG", global = true)]
    config: Option<PathBuf>,

    /// Where to listen, by tcp, tls, unix, http, https, mqtt or mqtts; may be repeated [default:
    /// tcp://127.0.0.1:7420 and http://127.0.0.1:7421]
    #[arg(long, value_name = "URL", env = "HOLDLINE_LISTEN", value_delimiter = ',', global = true)]
    pub listen: Vec<String>,

    /// Where to keep the log [default: ./holdline-data]
    #[arg(long, value_name = "DIR", env = "HOLDLINE_DATA", global = true)]
    pub data: Option<PathBuf>,

    /// Keep the log in memory only, so that it ends with the broker; no data directory is used
    #[arg(long)]
    memory: bool,

    /// The size past which the oldest events are removed [default: 10GiB, or 256MiB with --memory]
    #[arg(long, value_name = "SIZE", env = "HOLDLINE_MAX_DISK")]
    max_disk: Option<ByteSize>,

    /// The broker's certificate, in PEM form
    #[arg(long, value_name = "FILE", env = "HOLDLINE_TLS_CERT", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", env = "HOLDLINE_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// A site whose pages may use the broker, such as http://localhost:8000; may be repeated
    #[arg(long, value_name = "ORIGIN", env = "HOLDLINE_ALLOW_ORIGINS", value_delimiter = ',')]
    allow_origin: Vec<Origin>,

    /// One of the config's [limits], such as connections=5000; may be repeated [env:
    /// HOLDLINE_LIMITS]
    #[arg(long, value_name = "NAME=VALUE", value_delimiter = ',')]
    limit: Vec<String>,

    /// Allow listening beyond this machine without TLS, or without users
    #[arg(long, env = "HOLDLINE_INSECURE", value_parser = BoolishValueParser::new(), num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    insecure: Option<bool>,

    /// Let retention go on after damage has suspended it
    #[arg(long)]
    resume_retention: bool,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

/// All that a start needs.
pub struct Settings {
    pub fixed: Fixed,
    pub access: Access,
}

/// What a reload cannot change.
#[derive(Debug)]
pub struct Fixed {
    pub listen: Vec<String>,
    pub socket_mode: u32,
    pub config: Config,
}

impl Flags {
    /// The file to edit or to write.
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(DEFAULT_CONFIG.as_ref())
    }

    /// From now on the config file must be there, if it is now. Says whether it is.
    pub fn settle_on_config(&mut self) -> bool {
        // A file that cannot be looked at may hold users, so it must not pass for none.
        let is_absent = self.config.is_none()
            && self
                .config_path()
                .symlink_metadata()
                .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        self.config = (!is_absent).then(|| self.config_path().to_owned());
        !is_absent
    }

    pub fn read_config(&self) -> anyhow::Result<ConfigFile> {
        self.config.as_deref().map_or_else(|| Ok(ConfigFile::default()), ConfigFile::read)
    }

    pub fn data(&self, file: &ConfigFile) -> PathBuf {
        self.data.as_ref().or(file.data.as_ref()).map_or(DEFAULT_DATA.into(), PathBuf::clone)
    }

    /// Reads every file that the settings name, and checks them as a whole.
    pub async fn settings(&self, file: &ConfigFile) -> anyhow::Result<Settings> {
        let given = [self.listen.clone(), file.listen()].into_iter().find(|urls| !urls.is_empty());
        let listen = given.unwrap_or_else(|| vec![DEFAULT_URL.into(), DEFAULT_HTTP_URL.into()]);
        let socket_mode = file.socket_mode.as_ref().map_or(0o600, |Text(Mode(mode))| *mode);
        let (config, access) = (self.config(file).await?, self.access(file)?);
        config.clone().access(access.clone()).check(&listen).await?;
        Ok(Settings { fixed: Fixed { listen, socket_mode, config }, access })
    }

    async fn config(&self, file: &ConfigFile) -> anyhow::Result<Config> {
        let mut config = file.apply_to(if self.memory {
            Config::memory()
        } else {
            Config::disk(self.data(file))
        })?;
        if let Some(size) = self.max_disk {
            config = config.max_disk(size.as_u64());
        } else if let Some(size) = &file.max_disk {
            config = config.max_disk(size.get_ref().as_u64());
            config.check(&[]).await.map_err(|error| file.error_at(size.span(), error))?;
        }
        // Not through clap, where one flag would hide the whole variable.
        let from_env = std::env::var("HOLDLINE_LIMITS").unwrap_or_default();
        for pair in from_env.split_terminator(',').chain(self.limit.iter().map(String::as_str)) {
            let (name, value) = pair.split_once('=').context("write a limit as NAME=VALUE")?;
            config = config.limit(name.trim(), value)?;
        }
        config = self.cluster.apply_to(config, file)?;
        config = if self.insecure.unwrap_or(file.insecure) { config.insecure() } else { config };
        Ok(if self.resume_retention { config.resume_retention() } else { config })
    }

    fn access(&self, file: &ConfigFile) -> anyhow::Result<Access> {
        let client_ca = file.tls.as_ref().and_then(|files| files.get_ref().client_ca.as_deref());
        let tls = match (self.tls_cert.as_ref().zip(self.tls_key.as_ref()), &file.tls) {
            (Some((certificate, key)), _) => Some(Tls::read(certificate, key, client_ca)?),
            (None, Some(files)) => {
                let read = Tls::read(&files.get_ref().certificate, &files.get_ref().key, client_ca);
                Some(read.map_err(|error| file.error_at(files.span(), error))?)
            }
            (None, None) => None,
        };
        let origins = match &self.allow_origin[..] {
            [] => file.allow_origins.iter().map(|Text(origin)| origin.clone()).collect(),
            given => given.to_vec(),
        };
        Ok(Access { users: file.users()?, tls, origins })
    }
}
