//! `user add`, `rotate` and `revoke`. They edit the config file, and keep its comments.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use holdline_broker::{Rule, UserName};
use toml_edit::{Array, DocumentMut, Item, TableLike, table, value};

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
        /// A role of the config whose rules it gets too; may be repeated
        #[arg(long)]
        role: Vec<String>,
        /// Let it manage all users' subscriptions, workers and dead letters
        #[arg(long)]
        admin: bool,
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
    /// Write it to this file, private to you, and not to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(path: &Path, action: Action) -> anyhow::Result<()> {
    let _lock = files::lock(path).with_context(|| {
        format!(
            "cannot open the config {path:?}; run `holdline-broker init`, or name it with --config"
        )
    })?;
    let old_text = read_text(path)?;
    let file = ConfigFile::parse(path, old_text.clone())?;
    let mut document: DocumentMut = old_text.parse()?;
    // Without its heading, the table would go with the last user, and the broker would be open.
    let users = document.entry("users").or_insert_with(table);
    users.as_table_mut().into_iter().for_each(|users| users.set_implicit(false));
    let (secret, news) =
        edit(users.as_table_like_mut().context("`users` is not a table")?, &file, action)?;

    let line_end = if old_text.contains("\r\n") { "\r\n" } else { "\n" };
    let text = String::from_iter(document.to_string().lines().flat_map(|line| [line, line_end]));
    ConfigFile::parse(path, text.clone())?.users()?;
    // The secret goes first: if it cannot be had, the old one must go on working.
    match secret {
        Some((secret, Destination { out: Some(out) })) => {
            ensure!(out.canonicalize().ok() != path.canonicalize().ok(), "--out names the config");
            files::write(&out, &secret)?
        }
        Some((secret, _)) => io::stdout().write_all(secret.as_bytes())?,
        None => {}
    }
    files::write(path, &text)?;
    tell_how_to_reload(&news);
    Ok(())
}

pub fn tell_how_to_reload(news: &str) {
    eprintln!("{news}; a running broker takes this up on SIGHUP (`kill -HUP PID`)");
}

/// Gives the new secret, if there is one, and what to tell the operator.
fn edit(
    users: &mut dyn TableLike,
    file: &ConfigFile,
    action: Action,
) -> anyhow::Result<(Option<(String, Destination)>, String)> {
    Ok(match action {
        Action::Add { name, publish, subscribe, role, admin, certificate, destination } => {
            ensure!(
                !users.contains_key(name.as_str()),
                "{name} exists; `user rotate` gives it a new login, and the config has its rules"
            );
            ensure!(
                admin || publish.len() + subscribe.len() + role.len() > 0,
                "{name} could do nothing; give --publish, --subscribe, --role or --admin"
            );
            users.insert(name.as_str(), table());
            let entry = find(users, &name)?;
            let secret = give_login(entry, &name, certificate, file)?;
            let rules = |rules: &[Rule]| Array::from_iter(rules.iter().map(Rule::as_str));
            let lists = [
                ("roles", Array::from_iter(role)),
                ("publish", rules(&publish)),
                ("subscribe", rules(&subscribe)),
            ];
            let lists = lists
                .into_iter()
                .filter(|(_, list)| !list.is_empty())
                .map(|(key, list)| (key, value(list)));
            admin
                .then(|| ("admin", value(true)))
                .into_iter()
                .chain(lists)
                .for_each(|(key, item)| drop(entry.insert(key, item)));
            (Some((secret, destination)), format!("added {name}"))
        }
        Action::Rotate { name, keep_old, destination } => {
            let entry = find(users, &name)?;
            let (token, certificate) = (
                entry.get(TOKEN).and_then(Item::as_str).map(value),
                entry.get(CERTIFICATE).and_then(Item::as_str),
            );
            let is_certificate = token.is_none() && certificate.is_some();
            if is_certificate
                && (keep_old || certificate.is_some_and(|kind| kind.eq_ignore_ascii_case("any")))
            {
                bail!(
                    "{name} logs in by certificate; this replaces only one that `user add` made, and keeps no old one"
                );
            }
            entry.remove(OLD_TOKEN);
            token
                .filter(|_| keep_old)
                .into_iter()
                .for_each(|old| drop(entry.insert(OLD_TOKEN, old)));
            (
                Some((give_login(entry, &name, is_certificate, file)?, destination)),
                format!("gave {name} a new login"),
            )
        }
        Action::Revoke { name, old_token: true } => {
            find(users, &name)?
                .remove(OLD_TOKEN)
                .with_context(|| format!("{name} has no old token"))?;
            (None, format!("removed the old token of {name}"))
        }
        Action::Revoke { name, old_token: false } => {
            find(users, &name)?;
            users.remove(name.as_str());
            (None, format!("removed {name}"))
        }
    })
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
    *entry.entry(key).or_insert(Item::None) = value(hash.to_string());
    Ok(secret)
}
