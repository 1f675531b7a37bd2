// The live tail. It reads the stream itself, since an EventSource cannot send a token in a header.

import { Refusal, send } from "./api.js";
import { byId, make, show } from "./dom.js";
import { payload, visible } from "./format.js";

const SHOWN_EVENTS = 100;
const PAUSE_MS = 1000;

/** Three of the broker's heartbeats. */
const SILENCE_MS = 15_000;

/** With more than this in a second, the tail skips ahead, so as not to fall behind for ever. */
const MOST_EVENTS = 500;
const MOST_CHARACTERS = 4_000_000;

const [list, toggle] = [byId("tail-events"), byId("tail-toggle")];

/** @param {string} text @param {string} tone */
const tell = (text, tone) => show(byId("tail-state"), text, tone);

/** @param {HTMLElement[]} parts */
function add(...parts) {
  list.prepend(make("li", {}, ...parts));
  list.children[SHOWN_EVENTS]?.remove();
}

/** @param {string} text */
const addNote = (text) => add(make("span", { className: "warn" }, text));

/**
 * The fields of each Server-Sent Event.
 * @param {Response} response
 * @param {() => void} onBytes
 */
async function* messages(response, onBytes) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  /** @type {Record<string, string>} */
  let fields = {};
  let unfinished = "";
  for (let read; (read = await reader?.read())?.value !== undefined;) {
    onBytes();
    const lines = (read?.value ?? "").split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      const colon = line.indexOf(": ");
      if (line) {
        fields[line.slice(0, colon)] = line.slice(colon + 2);
      } else {
        yield fields;
        fields = {};
      }
    }
  }
}

/**
 * Follows one stream until it ends.
 * @param {{filter: string, from: string}} place kept up to date, for the next stream
 * @param {AbortSignal} stopped
 */
async function follow(place, stopped) {
  const ended = new AbortController();
  let watchdog = 0;
  const noteLife = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => ended.abort(), SILENCE_MS);
  };
  noteLife();
  try {
    const response = await send("events", place, {
      signal: AbortSignal.any([stopped, ended.signal]),
    });
    tell(`Showing new events on ${visible(place.filter)}, newest first.`, "quiet");
    let second = { began: 0, events: 0, characters: 0 };
    for await (const { event: kind, data, id } of messages(response, noteLife)) {
      place.from = id ?? place.from;
      if (kind === "gap") addNote(JSON.parse(data).message);
      if (kind || !data) continue;
      const event = JSON.parse(data);
      const time = make(
        "span",
        { className: "quiet" },
        new Date(event.stored_at).toLocaleTimeString("en-GB"),
      );
      add(
        time,
        make("bdi", { className: "topic" }, visible(event.topic)),
        make("bdi", {}, visible(payload(event))),
      );
      if (performance.now() - second.began > 1000)
        second = { began: performance.now(), events: 0, characters: 0 };
      if (second.events++ >= MOST_EVENTS || second.characters > MOST_CHARACTERS) {
        addNote(
          "Too fast to show, so events are skipped here. Narrow the filter, or use `holdline sub`.",
        );
        place.from = "now";
        return;
      }
      second.characters += data.length;
    }
    throw new Error("the stream ended");
  } finally {
    clearTimeout(watchdog);
    ended.abort();
  }
}

export function startTail() {
  const filter = byId("tail-filter", HTMLInputElement);
  /** @type {AbortController | undefined} */
  let running;

  /** @param {string} why @param {string} tone */
  function stop(why, tone) {
    running?.abort();
    running = undefined;
    show(toggle, "Start");
    tell(why, tone);
  }

  async function start() {
    const [{ signal }, place] = [
      (running = new AbortController()),
      { filter: filter.value, from: "now" },
    ];
    show(toggle, "Stop");
    list.replaceChildren();
    while (!signal.aborted) {
      await follow(place, signal).catch((error) => {
        // A 503 passes, as when a cluster elects a leader.
        if (error instanceof Refusal && error.status !== 503) stop(error.message, "bad");
        else if (!signal.aborted)
          tell("Lost the stream. It will go on from where it stopped.", "warn");
      });
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }

  byId("tail-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) stop("Stopped.", "quiet");
    else start();
  });
  // So that Enter starts again with the new filter.
  filter.addEventListener("input", () => running && stop("Stopped.", "quiet"));
}
