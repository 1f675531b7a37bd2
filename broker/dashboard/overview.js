// What needs attention, the main figures, and the disk.

import { byId, make, show, showEach } from "./dom.js";
import { bytes, count, latency, plural, short, visible } from "./format.js";

/** For each kind of problem, its label and its section. @type {Record<string, string[]>} */
const KINDS = {
  storage: ["Storage", "disk"],
  cluster: ["Cluster", "nodes"],
  subscription: ["Subscription", "subscriptions"],
  worker: ["Worker", "workers"],
  dead_letters: ["Dead letters", "letters"],
  connection: ["Connection", "connections"],
  departure: ["Gone", "departures"],
};

/** @param {import("./reports.js").Status} status */
export function showOverview(status) {
  showProblems(status);
  // Such a node takes no event, and may not have opened its log.
  const hasNoLeader = status.cluster?.leader === null;
  byId("first-steps").hidden = hasNoLeader || status.broker?.next_seq !== 1;
  const isUsual = location.protocol === "http:" && location.host === "127.0.0.1:7421";
  const flags =
    (isUsual ? "" : ` --url ${location.origin}`) +
    (status.user ? " --ca ca.pem --token-file admin.token" : "");
  show(byId("first-command"), `holdline pub hello/world 'my first event'${flags}`);
  const login = status.user ? ' -H "Authorization: Bearer $(cat admin.token)"' : "";
  show(
    byId("first-curl"),
    `curl${login} -d 'my first event' ${new URL("v1/topics/hello/world", location.href)}`,
  );
  for (const card of document.querySelectorAll(".whole-broker"))
    card.toggleAttribute("hidden", !status.broker);
  if (!status.broker) return;
  showTraffic(status.broker.recent);
  const obstacle = hasNoLeader ? "there is no leader" : "the disk is in trouble";
  showDisk(status.broker.disk, status.names ? null : `Not known while ${obstacle}.`);
}

/** @param {import("./reports.js").Status} status */
function showProblems({ problems: { total, rows }, connections, names, broker, cluster }) {
  const scope = [
    plural(connections, "connection"),
    plural(names?.subscriptions ?? 0, "subscription"),
    plural(names?.workers ?? 0, "worker"),
  ];
  const calm = `Nothing${broker ? "" : " of yours"} needs attention: ${scope.join(", ")}`;
  show(
    byId("verdict"),
    total ? `${plural(total, "thing")} ${total === 1 ? "needs" : "need"} attention` : calm,
  );
  document.title = total ? `(${count(total)}) Holdline` : "Holdline";
  const create = () => make("li", {}, make("a", {}, make("span"), make("bdi")));
  showEach(byId("problem-list"), rows, create, (item, { critical, kind, text }) => {
    const [link, [label, section]] = [item.children[0], KINDS[kind] ?? [kind, "problems"]];
    // Every user is told of a node with no leader, but not every user sees the nodes.
    link.setAttribute("href", kind === "cluster" && !cluster ? "#problems" : `#${section}`);
    show(link.children[0], label, critical ? "badge bad" : "badge warn");
    show(link.children[1], visible(text));
  });
  byId("more-problems").hidden = total === rows.length;
  show(byId("more-problems"), `The lists below have the other ${count(total - rows.length)}.`);
}

/** @param {import("./reports.js").Sample} recent */
function showTraffic(recent) {
  show(byId("stored-rate"), short(recent.stored_per_second));
  show(byId("stored-note"), `events/s stored · ${bytes(recent.stored_bytes_per_second)}/s`);
  const [median, tail] = [recent.confirm_p50_us, recent.confirm_p99_us];
  show(byId("latency-median"), median === null ? "–" : latency(median));
  show(
    byId("latency-note"),
    tail === null ? "nothing published in the last minute" : `median · p99 ${latency(tail)}`,
  );
}

/** @param {Element} bar @param {number} share */
function fill(bar, share) {
  /** @type {HTMLElement} */ (bar).style.width = `${Math.min(100, 100 * share)}%`;
}

/**
 * @param {import("./reports.js").Figures["disk"]} disk
 * @param {string | null} excuse why the pins are not known, if they are not
 */
function showDisk({ used_bytes, max_bytes, free_bytes, pins }, excuse) {
  // A node with no leader may report zeros.
  const isKnown = max_bytes > 0;
  const free = free_bytes === null ? "" : ` · ${bytes(free_bytes)} free`;
  show(byId("disk-used"), isKnown ? bytes(used_bytes) : "–");
  show(byId("disk-note"), isKnown ? `of ${bytes(max_bytes)}${free}` : "");
  fill(byId("disk-bar"), isKnown ? used_bytes / max_bytes : 0);
  const create = () =>
    make(
      "li",
      {},
      make("bdi"),
      make("span", { className: "quiet" }),
      make("div", { className: "bar" }, make("span", { className: "pinned" })),
    );
  const others = /** @type {Record<string, string>} */ ({
    dead_letters: "Dead letters",
    retained: "Retained events",
  });
  showEach(
    byId("pins"),
    pins.length && !excuse ? pins : [null],
    create,
    ({ children: [name, size, bar] }, pin) => {
      show(
        name,
        pin
          ? (others[pin.kind] ?? `Backlog of ${visible(pin.name ?? "")}`)
          : (excuse ?? "Nothing: all may go by age or size."),
      );
      show(size, pin ? bytes(pin.bytes) : "");
      bar.toggleAttribute("hidden", !pin);
      fill(bar.children[0], (pin?.bytes ?? 0) / used_bytes);
    },
  );
}
