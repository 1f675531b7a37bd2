// The nodes of a cluster, and which of them leads.

import { byId, show } from "./dom.js";
import { count } from "./format.js";
import { table } from "./table.js";

/** @import {Cluster, Node} from "./reports.js" */

/** @type {Record<string, string>} */
const TONES = { ok: "good", behind: "warn", full: "bad", damaged: "bad", unreachable: "bad" };

/** @param {number | null} number */
const figure = (number) => (number === null ? "–" : count(number));

const [element, showRows] = table({
  // One that is being replaced is listed twice, which the table allows for.
  key: (/** @type {Node} */ one) => `${one.number}`,
  columns: [
    ["Node", 10, (one) => `Node ${one.number}`],
    ["Role", 12, (one) => ({ text: one.role, note: one.role === "learner" ? "no vote yet" : "" })],
    ["State", 18, (one) => ({ text: one.state, tone: TONES[one.state] ?? "quiet" })],
    ["Address", 37, (one) => ({ text: one.address, tone: "code" })],
    ["Events behind", 12, (one) => figure(one.behind_events), "number"],
    ["Clients", 11, (one) => figure(one.connections), "number"],
  ],
});
byId("nodes").append(element);

/** @param {Cluster | null} cluster */
export function showNodes(cluster) {
  byId("nodes").hidden = byId("nodes-link").hidden = !cluster;
  if (!cluster) return;
  const { node, leader, term, nodes } = cluster;
  if (leader === null) show(byId("leader"), "No leader", "badge bad");
  else show(byId("leader"), `Node ${leader} leads`, "badge good");
  // A follower passes the request on, so only with no leader is the report that of the node asked.
  const notes = [term > 0 && `term ${count(term)}`, leader === null && `as node ${node} sees it`];
  show(byId("term"), notes.filter(Boolean).join(" · "));
  byId("no-nodes").hidden = nodes.length > 0;
  showRows(nodes);
}
