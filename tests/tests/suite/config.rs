//! The config file, what overrides it, and the commands that write it.

use holdline_client::Publisher;
use holdline_tests::process::{Ran, await_news, command};
use holdline_tests::secured::Secured;
use holdline_tests::{unused_port, unused_url};

async fn check(text: &str) -> Ran {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("holdline.toml"), text).unwrap();
    Ran::of(command("holdline-broker", &["check"]).current_dir(&directory).spawn().unwrap()).await
}

#[tokio::test]
async fn an_unknown_key_or_a_bad_value_is_an_error_with_its_line() {
    let hash = format!("token_hash = \"sha256:{}\"", "0".repeat(64));
    for (text, words) in [
        ("\n\nlisen = []", "unknown field `lisen`"),
        ("\nlisten = [\n\"tpc://a\"]", "the schemes are"),
        ("\n\nmax_disk = \"1KiB\"", "too small"),
        ("\n\nsocket_mode = \"rw\"", "octal"),
        ("\n\nallow_origins = [\"example.com\"]", "like https://"),
        ("\n[limits]\nconections = 1", "there are connections,"),
        ("\n[limits]\nconnections = 0", "at least 1"),
        ("\n[limits]\nframe_size = \"1GiB\"", "from 128KiB to"),
        ("\n[limits]\nlogin_timeout = 5", "a duration"),
        ("\n\n[tls]\ncertificate = \"none.pem\"\nkey = \"none.key\"", "cannot read \"none.pem\""),
        ("\n\n[users.\"a/b\"]", "a user's name"),
        ("\n[users.a]\ntoken = \"x\"", "unknown field `token`"),
        ("\n[users.a]\ntoken_hash = \"x\"", "64 hex digits"),
        ("\n[users.a]\npublish = [\"a/{name}\"]", "`{user}`"),
        ("\n[users.a]\nsubscribe = [\"#/a\"]", "wildcard"),
        ("\n[users.a]\nroles = [\"r\"]", "no [roles.r]"),
        ("\n[users.a]\ncertificate = \"any\"", "needs `client_ca`"),
        (&format!("[users]\na.{hash}\nb.{hash}"), "a has the same token"),
        ("\n\ndata = \"unfinished", "string"),
        ("\n\ndata = \"data\\temp\"", "single quotes"),
    ] {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            check(&text).await.failure(&["holdline.toml", "line 3:", words]);
        }
    }
}

#[tokio::test]
async fn the_manuals_example_is_valid_and_lists_every_limit() {
    let (page, broker) =
        (include_str!("../../../docs/configuration.md"), Secured::prepare(&[]).await);
    let example = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(
        broker.file("holdline.toml"),
        example.replace("sha256:…", &format!("sha256:{}", "0".repeat(64))),
    )
    .unwrap();
    broker.manage("check").await.success();

    let complaint = check("limits.none = 1").await.stderr;
    for name in complaint.split_once("there are ").unwrap().1.trim().split(", ") {
        let row = page.lines().find(|line| line.starts_with(&format!("| `{name}` |"))).expect(name);
        check(&format!("limits.{name} = {}", row.split('|').nth(2).unwrap().replace('`', "")))
            .await
            .success();
    }
}

#[tokio::test]
async fn beyond_loopback_it_needs_both_tls_and_users_or_to_be_told() {
    let broker = Secured::prepare(&[]).await;
    let secured = broker.read("holdline.toml");
    let open = &secured[..secured.find("[users]").unwrap()];
    for (config, scheme, problem) in [
        (&*secured, "tls", None),
        (&secured, "https", None),
        (&secured, "tcp", Some("without TLS")),
        (&secured, "ws", Some("without TLS")),
        (open, "tls", Some("no users")),
    ] {
        std::fs::write(broker.file("holdline.toml"), config).unwrap();
        let checked = broker.manage(&format!("--listen {scheme}://0.0.0.0:1 check")).await;
        problem.map_or_else(
            || assert_eq!(checked.code, Some(0)),
            |problem| checked.clone().failure(&[problem, "init --host", "--insecure"]),
        );
        broker.manage(&format!("--listen {scheme}://0.0.0.0:1 --insecure check")).await.success();
    }
}

#[tokio::test]
async fn flags_override_the_environment_which_overrides_the_file() {
    let (urls, directory) = ([(); 3].map(|()| unused_url()), tempfile::tempdir().unwrap());
    let config = directory.path().join("other.toml");
    std::fs::write(
        &config,
        format!("listen = [{:?}]\ndata = \"log\"\nlimits.topic_depth = 1", urls[0]),
    )
    .unwrap();
    for (layers, url) in (1..).zip(&urls) {
        let mut command = command("holdline-broker", &[]);
        command.env("HOLDLINE_CONFIG", &config).env("HOLDLINE_LISTEN", "").env("HOLDLINE_DATA", "");
        if layers > 1 {
            command.env("HOLDLINE_LISTEN", &urls[1]).env("HOLDLINE_LIMITS", "topic_depth=2");
            command.args(["--limit", "names=9"]);
        }
        if layers > 2 {
            command.args(["--listen", &urls[2], "--limit", "topic_depth=3"]);
        }
        let mut child = command.spawn().unwrap();
        await_news(&mut child, url).await;
        let publisher = Publisher::connect(url).await.unwrap();
        publisher.publish(&vec!["a"; layers].join("/"), "").await.unwrap();
        publisher.publish(&vec!["a"; layers + 1].join("/"), "").await.unwrap_err();
        child.kill().await.unwrap();
    }
    assert!(directory.path().join("log").is_dir());
}

#[cfg(unix)]
#[tokio::test]
async fn init_writes_private_files_once_and_users_keep_a_windows_file_as_it_was() {
    use std::os::unix::fs::PermissionsExt;
    let mut broker = Secured::prepare(&["ann --publish a"]).await;
    broker.manage("init --host localhost").await.failure(&["exists"]);
    broker
        .manage(&format!("init --host tls://localhost:{}", unused_port()))
        .await
        .failure(&["no scheme or port"]);
    let saved = format!("\u{feff}{}", broker.read("holdline.toml").replace('\n', "\r\n"));
    std::fs::write(broker.file("holdline.toml"), &saved).unwrap();

    let users = Vec::from_iter((0..8).map(|number| format!("user.{number} --role device")));
    futures_util::future::join_all(users.iter().map(|user| broker.add_user(user))).await;
    for (arguments, words) in [
        ("add ann --admin", "exists"),
        ("add bob", "could do nothing"),
        ("add bob --role none", "no [roles.none]"),
        ("rotate bob", "no user bob"),
    ] {
        broker.manage(&format!("user {arguments}")).await.failure(&[words]);
    }
    let edited = broker.read("holdline.toml");
    assert!(
        edited.starts_with(&saved[3..]) && !edited.contains(broker.read("ann.token").trim()),
        "{edited}"
    );
    for file in broker.file("").read_dir().unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }

    broker.serve(&[]).await;
    broker.manage("check").await.success();
    for number in 0..8 {
        broker
            .holdline(&format!("user.{number}"), &format!("pub devices/user.{number}/a b"))
            .await
            .success();
    }
}

#[tokio::test]
async fn no_command_replaces_a_file_that_is_not_its_own() {
    let (broker, other) =
        (Secured::prepare(&["ann --publish a"]).await, Secured::prepare(&[]).await);
    broker.edit("\"\npublish = [\"a\"]", "\" # held by Ann\npublish = [\"a\"]");
    let files = ["ca.key", "admin.token", "holdline.toml", "broker.pem"];
    for file in files {
        let (before, path) = (broker.read(file), broker.file(file));
        for command in ["add bob --publish a", "rotate ann"] {
            broker
                .manage(&format!("user {command} --out {}", path.display()))
                .await
                .failure(&["exists"]);
        }
        assert_eq!(broker.read(file), before);
    }
    broker
        .manage(&format!("user rotate ann --out {}", broker.file("ann.token").display()))
        .await
        .success();
    assert!(broker.read("holdline.toml").contains("# held by Ann"));

    for (file, words) in [("broker.pem", "from another CA"), ("ca.key", "not that certificate's")] {
        std::fs::copy(other.file(file), broker.file(file)).unwrap();
        broker.manage("renew --host localhost").await.failure(&[words]);
    }
}
