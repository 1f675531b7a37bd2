// There is no recovery code here. `EventSource` connects again by itself, and sends the id of the
// last event that it had, from which the broker goes on.

const MAX_LINES = 5000;

const settings = new URLSearchParams(location.search);
const url = new URL("/v1/events", settings.get("broker") ?? "http://127.0.0.1:7421");
url.searchParams.set("filter", settings.get("filter") ?? "demo/#");

const state = /** @type {HTMLElement} */ (document.getElementById("state"));
const list = /** @type {HTMLElement} */ (document.getElementById("events"));

/** @param {string} text */
function addLine(text) {
  const line = list.appendChild(document.createElement("li"));
  // As text, so that no payload can be markup.
  line.textContent = text;
  if (list.childElementCount > MAX_LINES) list.firstElementChild?.remove();
  return line;
}

const source = new EventSource(url);

source.addEventListener("message", (message) => {
  /** @type {{seq: number, topic: string, payload?: string, payload_base64?: string}} */
  const event = JSON.parse(message.data);
  addLine(`${event.topic}: ${event.payload ?? `(base64) ${event.payload_base64}`}`).value = event.seq;
});

source.addEventListener("gap", (message) => {
  /** @type {{message: string}} */
  const gap = JSON.parse(message.data);
  addLine(gap.message).className = "gap";
});

source.addEventListener("open", () => {
  state.textContent = "Connected.";
});

source.addEventListener("error", () => {
  state.textContent =
    source.readyState === EventSource.CLOSED
      ? `Refused. Start the broker with --allow-origin ${location.origin}, and reload.`
      : "Reconnecting…";
});
