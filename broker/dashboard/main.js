// The dashboard. This file follows the broker's status, the link to it, and the login.
//
//   overview, charts    what needs attention, the traffic and the disk
//   nodes               a cluster's nodes and its leader
//   lists, table        subscriptions, workers, connections and topics
//   letters             dead letters
//   tail, publish       watching events, and sending one
//   api, dom, format    the routes, the page, and text

import { get, login, poll, refresh } from "./api.js";
import { updateCharts } from "./charts.js";
import { byId, show } from "./dom.js";
import { age } from "./format.js";
import { startLetters } from "./letters.js";
import { startLists } from "./lists.js";
import { showNodes } from "./nodes.js";
import { showOverview } from "./overview.js";
import { startPublish } from "./publish.js";
import { startTail } from "./tail.js";

const main = document.getElementsByTagName("main")[0];
const token = byId("token", HTMLInputElement);

/** When the broker last answered. @type {Date | undefined} */
let heardAt;

/** @param {boolean} isLost */
function showLink(isLost) {
  show(byId("link"), isLost ? "Lost" : "Live", isLost ? "badge bad" : "badge good");
  document.body.classList.toggle("is-lost", isLost);
  byId("lost").hidden = !isLost;
  if (!isLost) return;
  document.title = "Lost · Holdline";
  const since = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString("en-GB")}.` : "";
  show(byId("lost"), `The broker does not answer; trying again.${since}`);
}

async function lookAtStatus() {
  /** @type {import("./reports.js").Status} */
  const status = await get("status").catch((error) => {
    if (!login.isRefused) showLink(true);
    throw error;
  });
  const [isFirst, wasLost] = [!heardAt, !byId("lost").hidden];
  heardAt = new Date();
  main.hidden = false;
  byId("log-out").hidden = !login.token;
  show(
    byId("about"),
    [status.user, `v${status.version}`, `up ${age(status.uptime_ms)}`].filter(Boolean).join(" · "),
  );
  showLink(false);
  showOverview(status);
  showNodes(status.cluster);
  // Not before, so that a page with no login asks only once.
  if (isFirst)
    [() => poll(updateCharts), startLists, startLetters, startTail, startPublish].forEach((start) =>
      start(),
    );
  else if (wasLost) refresh();
}

login.onRefused = (message) => {
  main.hidden = byId("lost").hidden = byId("log-out").hidden = true;
  byId("login").hidden = false;
  byId("letter-dialog", HTMLDialogElement).close();
  show(byId("link"), "Logged out", "badge");
  show(byId("about"), "");
  show(byId("login-error"), login.token ? message : "");
  token.focus();
};

/** A fresh page has nothing that the last user saw. @param {string} text */
function logIn(text) {
  login.token = text;
  location.reload();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // Anything else is a slip in pasting, and could not go in a header.
  logIn(token.value.replace(/[^!-~]/g, "") || "?");
});
byId("log-out").addEventListener("click", () => logIn(""));
document.addEventListener("visibilitychange", refresh);
// It is also what notices an outage.
poll(lookAtStatus, 2000);
