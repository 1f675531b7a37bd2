//! The broker to use, and how to log in to it.

use std::path::PathBuf;

use holdline_client::{Builder, Credentials, DEFAULT_URL};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// The broker, by tcp, tls, unix, ws or wss; several may be given, separated by commas
    #[arg(long, global = true, env = "HOLDLINE_URL", hide_env_values = true, default_value = DEFAULT_URL)]
    url: String,

    /// A file with the token to log in with [env: HOLDLINE_TOKEN_FILE, or HOLDLINE_TOKEN itself]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// The CA that signed the broker's certificate, if the system's do not [env: HOLDLINE_CA]
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,

    /// A certificate to log in with [env: HOLDLINE_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    cert: Option<PathBuf>,

    /// Its private key, if that is in another file [env: HOLDLINE_CERT_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    cert_key: Option<PathBuf>,

    /// Let the token leave this machine without TLS [env: HOLDLINE_ALLOW_CLEARTEXT]
    #[arg(long, global = true)]
    allow_cleartext: bool,
}

impl Target {
    /// The builder that `new` makes for this broker, with the login.
    pub fn builder<'a, Role>(
        &'a self,
        new: impl FnOnce(&'a str) -> Builder<Role>,
    ) -> Builder<Role> {
        let mut given = Credentials::from_env();
        // A token counts before a certificate, and the environment must not override a flag.
        if self.cert.is_some() {
            (given.token, given.token_file, given.certificate_key) = (None, None, None);
        }
        new(&self.url).credentials(Credentials {
            token: given.token,
            token_file: self.token_file.clone().or(given.token_file),
            ca: self.ca.clone().or(given.ca),
            certificate: self.cert.clone().or(given.certificate),
            certificate_key: self.cert_key.clone().or(given.certificate_key),
            allow_cleartext: self.allow_cleartext || given.allow_cleartext,
        })
    }
}
