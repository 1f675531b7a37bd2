//! The example page, in a real browser.
#![cfg(target_os = "linux")]

use std::process::Stdio;
use std::sync::{Arc, Mutex};

use axum::response::Html;
use axum::routing::{get, post};
use holdline_client::Publisher;
use holdline_tests::secured::Secured;
use holdline_tests::{soon, until};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};

const PAGE: &str = include_str!("../../../examples/web/index.html");
const FEED: &str = include_str!("../../../examples/web/feed.js");
const WATCH: &str = include_str!("../../web/watch.js");

/// Chromium, with all its processes.
struct Browser(std::process::Child, #[expect(dead_code)] tempfile::TempDir);

impl Browser {
    fn open(url: &str) -> Self {
        let (profile, mut command) =
            (tempfile::tempdir().unwrap(), std::process::Command::new("chromium"));
        command.args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--remote-debugging-port=0",
        ]);
        command.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]);
        command.args([
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
        ]);
        command.args(geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display())).arg(url);
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        Self(
            command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("install chromium"),
            profile,
        )
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

/// Serves the example, and returns its origin and the lines that it shows.
async fn serve_page() -> (String, impl Fn() -> Vec<String>) {
    let shown = Arc::<Mutex<Vec<String>>>::default();
    let (reported, script) =
        (shown.clone(), |text| get(async move || ([("content-type", "text/javascript")], text)));
    let routes = axum::Router::new()
        .route("/", get(Html(format!("{PAGE}<script type=module src=watch.js></script>"))))
        .route("/feed.js", script(FEED))
        .route("/watch.js", script(WATCH))
        .route(
            "/shown",
            post(async move |lines: String| {
                *reported.lock().unwrap() = serde_json::from_str(&lines).unwrap()
            }),
        );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    (origin, move || shown.lock().unwrap().clone())
}

#[tokio::test]
#[ignore = "it needs Chromium"]
async fn the_example_page_is_refused_until_listed_and_rides_through_restarts() {
    let ((origin, shown), mut broker) = (serve_page().await, Secured::prepare(&[]).await);
    let config = broker.read("holdline.toml");
    broker.edit(&config[config.find("[users]").unwrap()..], "");
    broker.serve(&[]).await;
    let url = format!("{origin}/?broker={}", broker.url("http"));
    let unlisted = Browser::open(&url);
    until(|| shown().first().is_some_and(|state| state.starts_with("Refused"))).await;
    drop(unlisted);

    let flags = ["--allow-origin", &origin];
    broker.serve(&flags).await;
    let _browser = Browser::open(&url);
    until(|| shown() == ["Connected."]).await;
    let (publisher, mut expected) =
        (Publisher::connect(broker.url("tcp")).await.unwrap(), vec!["Connected.".to_owned()]);
    // The first restart comes before the page has had any event.
    for round in 0..3 {
        broker.serve(&flags).await;
        for number in 0..300 {
            let payload = format!("<b>{round}</b>\r\n\ndata: {number}");
            publisher.enqueue("demo/a", &payload).await.unwrap();
            expected.push(format!("demo/a: {payload}"));
        }
        soon(publisher.publish("demo/b", [0xff, 0])).await.unwrap();
        expected.push("demo/b: (base64) /wA=".into());
        until(|| shown().len() > expected.len() - 300).await;
    }
    until(|| shown().len() >= expected.len()).await;
    assert_eq!(shown(), expected);
}
