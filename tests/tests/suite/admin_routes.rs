//! The admin routes of HTTP, and the dashboard's files.

use holdline_broker::Config;
use holdline_client::{Failure, Job, Supervisor, WorkerState};
use holdline_tests::embedded::{Embedded, first_listed};
use holdline_tests::http::Http;
use holdline_tests::numbers::{number, store};
use holdline_tests::secured::Secured;
use holdline_tests::workers::{Diary, numbers_worker, reach};
use serde_json::json;

#[tokio::test]
async fn a_worker_of_any_name_is_stopped_and_started_and_its_dead_letters_are_paged_retried_and_discarded()
 {
    let ((broker, http), name) = (Embedded::with_http(Config::memory()).await, "name=../%2B%26");
    let (supervisor, retried) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
    let diary = retried.clone();
    let worker = numbers_worker(&supervisor, "../+&").handle(async move |job: Job| {
        diary.note(number(&job));
        if job.seq() <= 5 { Err(Failure::reject("no")) } else { Ok(()) }
    });
    let worker = worker.unwrap();
    http.post(&format!("/v1/workers/stop?{}", "name=nobody"), "").await.refusal(404, "no worker");
    broker.until_worker("../+&", |_| true).await;
    assert_eq!(
        http.post(&format!("/v1/workers/stop?{name}"), "").await.json["rows"][0]["desired"],
        "stopped"
    );
    reach(&worker, WorkerState::Stopped).await;
    store(&broker.publisher().await, 0..5, 8).await;
    http.post(&format!("/v1/workers/start?{name}"), "").await;
    let counts = async || vec![http.get("/v1/dead-letters").await.json];
    first_listed(counts, |page| page["rows"] == json!([{"name": "../+&", "count": 5}])).await;

    let first = http.get(&format!("/v1/dead-letters/list?{name}&limit=3")).await.json;
    let rest = http.get(&format!("/v1/dead-letters/list?{name}&from={}", first["next"])).await.json;
    let originals = |page: &serde_json::Value| {
        Vec::from_iter(
            page["rows"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| row["original_seq"].as_u64().unwrap()),
        )
    };
    assert_eq!(
        (originals(&first), originals(&rest), &rest["next"]),
        (vec![1, 2, 3], vec![4, 5], &json!(null))
    );

    let act = async |action: &str, query: String| {
        http.post(&format!("/v1/dead-letters/{action}?{name}{query}"), "").await
    };
    for (slip, words) in
        [("&seqs=6", "unknown parameter"), ("&seq=", "whole number"), ("&seq=6&seq=7", "only once")]
    {
        act("discard", slip.into()).await.refusal(400, words);
    }
    assert_eq!(act("discard", format!("&seq={}", first["rows"][0]["seq"])).await.json["count"], 1);
    assert_eq!(act("retry", format!("&seq={}", rest["rows"][1]["seq"])).await.json["count"], 1);
    assert_eq!(act("retry", String::new()).await.json["count"], 3);
    assert_eq!(retried.at_least(9).await[5..], [4, 1, 2, 3]);
}

#[tokio::test]
async fn the_page_needs_no_login_and_names_nothing_outside_and_all_data_does_need_one() {
    let broker = Secured::start(&[]).await;
    let stranger = Http::new(&broker.url("http"));
    let page = stranger.get("/").await;
    assert!(
        page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'")
    );
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../broker/dashboard");
    let names = std::fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| name.ends_with(".js") || name.ends_with(".css")) {
        let file = stranger.get(&format!("/dashboard/{name}")).await;
        assert!(file.status == 200 && !(file.text + &page.text).contains("://"), "{name}");
    }
    for route in [
        "/v1/status",
        "/v1/topics",
        "/v1/connections",
        "/v1/workers",
        "/v1/dead-letters",
        "/metrics",
    ] {
        stranger.get(route).await.refusal(401, "login");
    }
    let foreign = broker.http("http", "admin").header("origin", "https://elsewhere.example");
    foreign.post("/v1/workers/stop?name=a", "").await.refusal(403, "not allowed");
    assert_eq!(
        (stranger.get("/healthz").await.status, stranger.get("/readyz").await.status),
        (200, 200)
    );
}
