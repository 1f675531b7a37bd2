//! The dashboard's files, from `broker/dashboard`. They hold no data, and so need no login.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// Nothing from outside, no framing by another site, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($kind:literal: $($name:literal)*;)*) => {
        [$($((concat!("/dashboard/", $name), $kind, include_str!(concat!("../../dashboard/", $name))),)*)*]
    };
}

pub(super) fn routes() -> Router {
    let page = ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html"));
    let files = files! {
        "text/css; charset=utf-8": "style.css" "uplot/uPlot.min.css";
        "image/svg+xml": "icon.svg";
        "text/javascript; charset=utf-8": "main.js" "api.js" "dom.js" "format.js" "overview.js" "charts.js"
            "nodes.js" "table.js" "lists.js" "letters.js" "tail.js" "publish.js" "uplot/uPlot.iife.min.js";
    };
    files.into_iter().chain([page]).fold(Router::new(), |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get(async move || (headers, text)))
    })
}
