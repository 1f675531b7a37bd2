// Dead letters: how many each name has, and one name's in a dialog.

import { get, post } from "./api.js";
import { byId, show } from "./dom.js";
import { ago, count, payload, plural, visible } from "./format.js";
import { section, table } from "./table.js";

const PAGE_ROWS = 20;

/** @param {{name: string, seq?: number}} which */
async function retry(which) {
  const { count } = await post("dead-letters/retry", which);
  return `Retried ${plural(count, "dead letter")} of ${which.name}.`;
}

/** @param {{name: string, seq?: number}} which */
async function discard(which) {
  const what = which.seq === undefined ? "all the dead letters" : `dead letter ${which.seq}`;
  if (!confirm(`Discard ${what} of ${visible(which.name)}? This cannot be undone.`)) return;
  const { count } = await post("dead-letters/discard", which);
  return `Discarded ${plural(count, "dead letter")} of ${which.name}.`;
}

export function startLetters() {
  const [dialog, next] = [byId("letter-dialog", HTMLDialogElement), byId("letter-next")];
  const first = byId("letter-first");
  let shown = { name: "", from: 0 };

  /** @param {typeof shown} page */
  async function open(page) {
    const found = await get("dead-letters/list", { ...page, limit: PAGE_ROWS });
    const isAnother = page !== shown;
    shown = page;
    show(
      byId("letter-title"),
      `${found.rows.length ? "Dead" : "No more dead"} letters of ${visible(page.name)}`,
    );
    showLetters(found.rows);
    next.hidden = found.next === null;
    next.onclick = () => open({ ...page, from: found.next });
    first.hidden = page.from === 0;
    first.onclick = () => open({ ...page, from: 0 });
    if (!dialog.open) dialog.showModal();
    if (isAnother) dialog.scrollTop = 0;
    // The button that had the focus may have gone.
    if (!dialog.querySelector(":focus:not([hidden])")) byId("letter-close").focus();
  }

  const [element, showLetters] = table({
    key: (/** @type {import("./reports.js").Letter} */ letter) => `${letter.seq}`,
    columns: [
      [
        "Topic",
        22,
        (letter) => ({
          text: letter.topic,
          note: `seq ${letter.seq}, ${ago(letter.rejected_at)}`,
          tone: "code",
        }),
      ],
      ["Payload", 31, (letter) => ({ text: payload(letter), tone: "code" }), "long"],
      [
        "Error",
        29,
        (letter) => ({ text: letter.error, note: `after ${plural(letter.attempts, "attempt")}` }),
        "long",
      ],
    ],
    actions: ({ seq }) =>
      Object.entries({ Retry: retry, Discard: discard }).map(([text, act]) => ({
        text,
        of: `dead letter ${seq}`,
        run: () => act({ name: shown.name, seq }).finally(() => open(shown)),
      })),
  });
  byId("letter-list").append(element);

  section("letters", {
    title: "Dead letters",
    route: "dead-letters",
    empty: "None. An event that a worker gives up on waits here for a retry.",
    key: (/** @type {{name: string, count: number}} */ one) => one.name,
    columns: [
      ["Name", 22, (one) => one.name],
      ["Waiting", 18, (one) => ({ text: count(one.count), tone: "warn" })],
    ],
    actions: ({ name }) => [
      { text: "View", of: `the dead letters of ${name}`, run: () => open({ name, from: 0 }) },
      { text: "Retry all", of: `dead letters of ${name}`, run: () => retry({ name }) },
      { text: "Discard all", of: `dead letters of ${name}`, run: () => discard({ name }) },
    ],
  });
}
