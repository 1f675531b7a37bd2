// A table that is refreshed in place, and a section that searches and pages one at the broker.

import { Refusal, explain, get, poll, refresh } from "./api.js";
import { announce, byId, make, show, showEach } from "./dom.js";
import { count, visible } from "./format.js";

const FIRST_ROWS = 10;
const MOST_ROWS = 1250;

/**
 * @typedef {{text: string, note?: string, tone?: string}} Cell
 * @typedef {{text: string, of: string, run: () => Promise<string | void>}} Action `run` gives news
 */
/**
 * @template Row
 * @typedef {object} Layout
 * @property {(row: Row) => string} key
 * @property {[title: string, percent: number, cell: (row: Row) => string | Cell, kind?: string][]} columns
 * @property {(row: Row) => Action[]} [actions]
 */

/**
 * @template Row
 * @param {Layout<Row>} layout
 * @returns {[HTMLTableElement, (rows: Row[]) => void]}
 */
export function table({ key, columns, actions }) {
  const heads = columns.map(([title, percent, , kind]) => {
    const head = make("th", { scope: "col", className: kind === "number" ? kind : "" }, title);
    head.style.width = `${percent}%`;
    return head;
  });
  const last = actions ? [make("th", { scope: "col", ariaLabel: "Actions" })] : [];
  const body = make("tbody");
  const element = make(
    "table",
    { className: "list", hidden: true },
    make("thead", {}, make("tr", {}, ...heads, ...last)),
    body,
  );
  /** @type {Map<string, HTMLTableRowElement>} */
  let lines = new Map();

  function createLine() {
    const cells = columns.map(([title, , , kind]) => {
      const cell = make(
        "td",
        { className: kind ?? "" },
        make("span"),
        make("span", { className: "note" }),
      );
      cell.dataset.title = title;
      return cell;
    });
    return make("tr", {}, ...cells, ...(actions ? [make("td", { className: "actions" })] : []));
  }

  /** @param {HTMLTableRowElement} line @param {Row} row */
  function updateLine(line, row) {
    columns.forEach(([, , cell], index) => {
      const value = cell(row);
      const { text, note = "", tone = "" } = typeof value === "string" ? { text: value } : value;
      show(line.cells[index].children[0], visible(text), tone);
      show(line.cells[index].children[1], visible(note));
    });
    if (actions)
      showEach(line.cells[columns.length], actions(row), () => make("button"), updateButton);
  }

  return [
    element,
    (rows) => {
      const old = lines;
      lines = new Map();
      for (const row of rows) {
        let name = key(row);
        while (lines.has(name)) name += "\n";
        const line = old.get(name) ?? createLine();
        lines.set(name, line);
        updateLine(line, row);
      }
      old.forEach((line, name) => lines.has(name) || line.remove());
      // A button must not move away from under a pointer or the keyboard's focus.
      const isInUse = actions && body.matches(":hover, :focus-within");
      [...lines.values()].forEach((line, index) => {
        if (isInUse ? !line.isConnected : body.rows[index] !== line)
          body.insertBefore(line, isInUse ? null : (body.rows[index] ?? null));
      });
      element.hidden = rows.length === 0;
    },
  ];
}

/** @param {HTMLButtonElement} button @param {Action} action */
function updateButton(button, { text, of, run }) {
  show(button, text);
  button.ariaLabel = `${text} ${of}`;
  button.onclick = async () => {
    try {
      const news = await run();
      if (news) announce(visible(news), true);
    } catch (error) {
      announce(explain(error), false);
    }
    refresh();
  };
}

/**
 * @template Row
 * @param {string} id
 * @param {Layout<Row> & {title: string, route: string, empty: string, search?: string}} list
 */
export function section(id, list) {
  const [element, showRows] = table(list);
  const total = make("span", { className: "quiet" });
  const search = make("input", {
    type: "search",
    placeholder: list.search ?? "Search",
    ariaLabel: `Search ${list.title}`,
    spellcheck: false,
  });
  const message = make("p", { className: "quiet" });
  const more = make("button", { className: "more", hidden: true }, "Show more");
  byId(id).append(
    make("div", { className: "list-head" }, make("h2", {}, list.title), total, search),
    element,
    message,
    more,
  );

  let limit = FIRST_ROWS;
  const lookNow = poll(async () => {
    const wanted = search.value.trim();
    /** @type {import("./reports.js").Page<Row> & {refusal?: string}} */
    const page = await get(list.route, { search: wanted, limit }).catch((error) => {
      if (error instanceof Refusal) return { total: 0, rows: [], refusal: error.message };
      throw error;
    });
    const isCut = page.total > page.rows.length;
    showRows(page.rows);
    show(
      total,
      page.refusal
        ? ""
        : isCut
          ? `${count(page.rows.length)} of ${count(page.total)}`
          : count(page.total),
    );
    // What stands between backticks is a command.
    const parts = (page.refusal ?? (wanted ? "Nothing matches." : list.empty)).split("`");
    showEach(
      message,
      parts,
      () => make("span"),
      (part, text) => show(part, text, parts.indexOf(text) % 2 ? "code" : ""),
    );
    message.hidden = page.total > 0;
    search.hidden = page.total === 0 && !wanted && document.activeElement !== search;
    more.hidden = !isCut || limit >= MOST_ROWS;
  });
  search.addEventListener("input", lookNow);
  more.addEventListener("click", () => {
    limit = Math.min(5 * limit, MOST_ROWS);
    lookNow();
  });
}
