//! `user add`, `rotate` and `revoke`. They edit the config file, and keep its comments.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use holdline_broker::{Digest, Rule, UserName};
use holdline_protocol::login::Token;
use holdline_transport::tls::read_chain;
use toml_edit::{Array, DocumentMut, Item, TableLike, Value, table, value};

use crate::authority::{Authority, new_token};
use crate::config_file::{ConfigFile, read_text};
use crate::files;

const TOKEN: &str = "token_hash";
const OLD_TOKEN: &str = "old_token_hash";
const CERTIFICATE: &str = "certificate";

#[derive(clap::Subcommand)]
pub enum Action {
    /// Add a user, and print its token; the config keeps only a hash of that
    Add {
        name: UserName,
        /// Topics that it may publish to, as a filter in which {user} is its name; may be repeated
        #[arg(long, value_name = "FILTER")]
        publish: Vec<Rule>,
        /// Topics that it may read; may be repeated
        #[arg(long, value_name = "FILTER")]
        subscribe: Vec<Rule>,
        /// Topics that it may neither publish to nor read, in spite of those; may be repeated
        #[arg(long, value_name = "FILTER")]
        deny: Vec<Rule>,
        /// A role of the config whose rules it gets too; may be repeated
        #[arg(long)]
        role: Vec<String>,
        /// Let it manage all users' subscriptions, workers and dead letters
        #[arg(long)]
        admin: bool,
        /// Let it see all users' connections and names, and the metrics, and change none of them
        #[arg(long)]
        monitor: bool,
        /// Give it a certificate with its key, in place of a token
        #[arg(long)]
        certificate: bool,
        #[command(flatten)]
        destination: Destination,
    },
    /// Replace a user's token or certificate, and print the new one
    Rotate {
        name: UserName,
        /// Let the old token work too, until `revoke --old-token` or the next rotation
        #[arg(long)]
        keep_old: bool,
        #[command(flatten)]
        destination: Destination,
    },
    /// Remove a user; its subscriptions stay, for an admin to delete or to give away
    Revoke {
        name: UserName,
        /// Remove only the token that `rotate --keep-old` kept
        #[arg(long)]
        old_token: bool,
    },
}

#[derive(clap::Args)]
pub struct Destination {
    /// Write it to this file, private to you, and not to stdout; it replaces only this user's old
    /// one
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// What an action comes to.
struct Outcome {
    /// A new token or certificate, and the file for it.
    secret: Option<(String, Option<PathBuf>)>,
    news: String,
}

pub fn run(path: &Path, action: Action) -> anyhow::Result<()> {
    let _lock = files::lock(path).with_context(|| {
        format!(
            "cannot open the config {path:?}; run `holdline-broker init`, or name it with --config"
        )
    })?;
    let old_text = read_text(path)?;
    let file = ConfigFile::parse(path, old_text.clone())?;
    file.users()?;
    let mut document: DocumentMut = old_text.parse()?;
    let users = document.entry("users").or_insert_with(table);
    // Without a heading, the table would go with its last user, and the broker would be open.
    if let Some(users) = users.as_table_mut() {
        users.set_implicit(false);
        users.set_dotted(false);
    }
    let Outcome { secret, news } =
        edit(users.as_table_like_mut().context("`users` is not a table")?, &file, action)?;

    let line_end = if old_text.contains("\r\n") { "\r\n" } else { "\n" };
    let text = String::from_iter(document.to_string().lines().flat_map(|line| [line, line_end]));
    ConfigFile::parse(path, text.clone())?.users()?.context("that would leave the broker open")?;
    // The secret goes first: if it cannot be had, the old one must go on working.
    match secret {
        Some((secret, Some(out))) => files::write_secret(&out, &secret)?,
        Some((secret, None)) => io::stdout().write_all(secret.as_bytes())?,
        None => {}
    }
    files::write(path, &text)?;
    tell_how_to_reload(&news);
    Ok(())
}

pub fn tell_how_to_reload(news: &str) {
    let _ = writeln!(
        io::stderr(),
        "{news}; a running broker takes this up on SIGHUP (`kill -HUP PID`)"
    );
}

fn edit(users: &mut dyn TableLike, file: &ConfigFile, action: Action) -> anyhow::Result<Outcome> {
    Ok(match action {
        Action::Add {
            name,
            publish,
            subscribe,
            deny,
            role,
            admin,
            monitor,
            certificate,
            destination,
        } => {
            ensure!(
                !users.contains_key(name.as_str()),
                "{name} exists; `user rotate` gives it a new login, and the config has its rules"
            );
            ensure!(
                admin || monitor || publish.len() + subscribe.len() + role.len() > 0,
                "{name} could do nothing; give --publish, --subscribe, --role, --monitor or --admin"
            );
            if let Some(missing) = role.iter().find(|role| !file.has_role(role)) {
                bail!("the config has no [roles.{missing}]");
            }
            users.insert(name.as_str(), table());
            let entry = find(users, &name)?;
            let out = destination.checked(entry)?;
            let secret = give_login(entry, &name, certificate, file)?;
            for (key, _) in [("admin", admin), ("monitor", monitor)].iter().filter(|(_, is)| *is) {
                entry.insert(key, value(true));
            }
            let rules = |rules: &[Rule]| Array::from_iter(rules.iter().map(Rule::as_str));
            for (key, list) in [
                ("roles", Array::from_iter(role)),
                ("publish", rules(&publish)),
                ("subscribe", rules(&subscribe)),
                ("deny", rules(&deny)),
            ] {
                if !list.is_empty() {
                    entry.insert(key, value(list));
                }
            }
            Outcome { secret: Some((secret, out)), news: format!("added {name}") }
        }
        Action::Rotate { name, keep_old, destination } => {
            let entry = find(users, &name)?;
            let (out, token) =
                (destination.checked(entry)?, entry.get(TOKEN).and_then(Item::as_str).map(value));
            let certificate = entry.get(CERTIFICATE).and_then(Item::as_str);
            match certificate {
                Some(_) if token.is_some() => bail!(
                    "{name} has both a token and a certificate; remove one from the config first"
                ),
                Some(kind) if kind.eq_ignore_ascii_case("any") => {
                    bail!("{name} takes any certificate of its CA, so renew it there")
                }
                Some(_) if keep_old => bail!("--keep-old is only for tokens"),
                _ => {}
            }
            let is_certificate = certificate.is_some();
            let secret = give_login(entry, &name, is_certificate, file)?;
            match token.filter(|_| keep_old) {
                Some(old) => entry.insert(OLD_TOKEN, old),
                None => entry.remove(OLD_TOKEN),
            };
            Outcome { secret: Some((secret, out)), news: format!("gave {name} a new login") }
        }
        Action::Revoke { name, old_token: true } => {
            find(users, &name)?
                .remove(OLD_TOKEN)
                .with_context(|| format!("{name} has no old token"))?;
            Outcome { secret: None, news: format!("removed the old token of {name}") }
        }
        Action::Revoke { name, old_token: false } => {
            find(users, &name)?;
            users.remove(name.as_str());
            Outcome { secret: None, news: format!("removed {name}, but not its subscriptions") }
        }
    })
}

impl Destination {
    /// The only file that it may replace is one with the present login of this `user`.
    fn checked(self, user: &dyn TableLike) -> anyhow::Result<Option<PathBuf>> {
        if let Some(path) = self.out.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
            let by_certificate = || read_chain(path).map(|chain| Digest::of(&chain[0]));
            let by_token = |_| {
                std::fs::read_to_string(path).map(|text| Digest::of(Token::from(&*text).reveal()))
            };
            let hash = path.is_file().then(|| by_certificate().or_else(by_token).ok()).flatten();
            let mut own = [TOKEN, OLD_TOKEN, CERTIFICATE]
                .into_iter()
                .filter_map(|key| user.get(key)?.as_str()?.parse().ok());
            ensure!(
                own.any(|own| Some(own) == hash),
                "{path:?} exists, and is not this user's login"
            );
        }
        Ok(self.out)
    }
}

fn find<'a>(
    users: &'a mut dyn TableLike,
    name: &UserName,
) -> anyhow::Result<&'a mut dyn TableLike> {
    let entry = users.get_mut(name.as_str()).and_then(Item::as_table_like_mut);
    entry.with_context(|| format!("the config has no user {name}"))
}

/// Stores the hash of a new token or certificate, and returns what its user needs.
fn give_login(
    entry: &mut dyn TableLike,
    name: &UserName,
    is_certificate: bool,
    file: &ConfigFile,
) -> anyhow::Result<String> {
    let (key, (secret, hash)) = if is_certificate {
        let ca = file.tls.as_ref().and_then(|tls| tls.get_ref().client_ca.as_deref());
        let issued = Authority::read(ca)?.issue_for_user(name)?;
        (CERTIFICATE, (issued.certificate + &issued.key, issued.hash))
    } else {
        (TOKEN, new_token()?)
    };
    let (stored, mut new) = (entry.entry(key).or_insert(Item::None), Value::from(hash.to_string()));
    // The comment beside it stays.
    *new.decor_mut() = stored.as_value().map(|old| old.decor().clone()).unwrap_or_default();
    *stored = new.into();
    Ok(secret)
}
