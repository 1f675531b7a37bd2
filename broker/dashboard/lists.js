// Subscriptions, workers, connections, departures and topics.

import { post } from "./api.js";
import { age, ago, bytes, count, short } from "./format.js";
import { section } from "./table.js";

/** @import {Client, Connection, Departure, Subscription, Topic, Worker} from "./reports.js" */

/** From here on, the broker counts a backlog as a problem too. */
const BEHIND_MS = 30_000;

/** @param {number | null} millis */
const lag = (millis) =>
  millis === null ? "–" : { text: age(millis), tone: millis >= BEHIND_MS ? "warn" : "" };

/** @param {Client} client */
const who = ({ label, user, address, transport }) => ({
  text: label,
  note: [user && `user ${user}`, transport, address].filter(Boolean).join(" · "),
});

/** @param {Client} client */
const role = ({ role, name, filters }) => ({
  text: name ? `${role} of ${name}` : role,
  note: filters.join("  "),
});

/** @param {Connection} connection */
function lease({ lease_ms, silent_ms }) {
  if (lease_ms === null) return { text: "–", note: `heard ${age(silent_ms)} ago` };
  return {
    text: `${(silent_ms / 1000).toFixed(1)}s`,
    note: `of ${age(lease_ms)}`,
    tone: silent_ms > lease_ms / 2 ? "warn" : "",
  };
}

/** @param {Connection} connection */
function state({ waiting, behind_ms, connected_ms }) {
  const note = `for ${age(connected_ms)}`;
  if (waiting) return { text: waiting, tone: "warn" };
  return behind_ms === null
    ? { text: "connected", note, tone: "good" }
    : { text: `${age(behind_ms)} behind`, tone: "warn" };
}

/** @param {Worker} worker */
function orders({ name, desired, state, gone, troubled }) {
  // An order goes to every process of the name, and this one is not among them.
  if (gone && !troubled && desired !== "stopped") return [];
  const order = (/** @type {string} */ text) => ({
    text,
    of: name,
    run: async () => {
      await post(`workers/${text.toLowerCase()}`, { name });
      return `Told ${name} to ${text.toLowerCase()}.`;
    },
  });
  const hasEnded = !gone && ["failed", "stopped"].includes(state);
  return [order(desired === "stopped" || hasEnded ? "Start" : "Stop")];
}

export function startLists() {
  section("subscriptions", {
    title: "Subscriptions",
    route: "subscriptions",
    empty: "None has a name. `holdline sub '#' --name archive` makes one that keeps its place.",
    key: (/** @type {Subscription} */ one) => one.name,
    columns: [
      ["Name", 22, (one) => ({ text: one.name, note: one.owner ? `user ${one.owner}` : "" })],
      [
        "State",
        18,
        (one) => ({
          text: one.summary,
          tone: ["held", "shared"].includes(one.state) && !one.overflowing ? "good" : "warn",
        }),
      ],
      ["Filters", 24, (one) => ({ text: one.filters.join("  "), tone: "code" })],
      [
        "Backlog",
        14,
        (one) => ({ text: count(one.backlog_events), note: one.counting ? "still counting" : "" }),
        "number",
      ],
      ["Size", 11, (one) => bytes(one.backlog_bytes), "number"],
      ["Behind by", 11, (one) => lag(one.backlog_age_ms), "number"],
    ],
  });

  section("workers", {
    title: "Workers",
    route: "workers",
    empty: "None. `holdline work '#' --name audit -- cat` runs a command for each event.",
    key: (/** @type {Worker} */ one) => `${one.name} ${one.process}`,
    columns: [
      ["Name", 22, (one) => ({ text: one.name, note: one.process })],
      [
        "State",
        18,
        (one) => ({
          text: one.summary,
          note:
            one.desired === "stopped"
              ? "told to stop"
              : one.last_success_at
                ? `last success ${ago(one.last_success_at)}`
                : "",
          tone: one.troubled ? "bad" : one.state === "running" && !one.gone ? "good" : "",
        }),
      ],
      [
        "Last error",
        31,
        (one) => ({ text: one.last_error ?? "", note: ago(one.last_error_at) }),
        "long",
      ],
      ["Queue", 10, (one) => count(one.queue_length), "number"],
      ["Restarts", 9, (one) => count(one.restarts), "number"],
    ],
    actions: orders,
  });

  section("connections", {
    title: "Connections",
    route: "connections",
    empty: "No client is connected.",
    key: (/** @type {Connection} */ one) => `${one.label} ${one.role} ${one.address}`,
    columns: [
      ["Client", 26, who],
      ["Role", 21, role],
      ["State", 20, state],
      ["Events", 11, (one) => count(one.events), "number"],
      [
        "Reconnects",
        10,
        (one) =>
          one.reconnects === null
            ? "–"
            : { text: count(one.reconnects), tone: one.reconnects ? "warn" : "" },
        "number",
      ],
      ["Lease age", 12, lease, "number"],
    ],
  });

  section("departures", {
    title: "Gone",
    route: "departures",
    empty: "No client has gone without coming back.",
    key: (/** @type {Departure} */ one) => `${one.label} ${one.role} ${one.address}`,
    columns: [
      ["Client", 26, who],
      ["Role", 21, role],
      ["Why", 41, (one) => ({ text: one.reason, tone: one.fault ? "bad" : "" }), "long"],
      ["When", 12, (one) => `${age(one.gone_ms)} ago`, "number"],
    ],
  });

  section("topics", {
    title: "Topics",
    route: "topics",
    search: "Search, or a filter",
    empty: "None that you may read has had an event since the broker started.",
    key: (/** @type {Topic} */ one) => one.topic,
    columns: [
      ["Topic", 42, (one) => ({ text: one.topic, tone: "code" })],
      ["Events/s", 11, (one) => short(one.events_per_second), "number"],
      ["Bytes/s", 12, (one) => bytes(one.bytes_per_second), "number"],
      ["Events", 12, (one) => count(one.events), "number"],
      ["Size", 11, (one) => bytes(one.bytes), "number"],
      ["Last event", 12, (one) => `${age(one.idle_ms)} ago`, "number"],
    ],
  });
}
