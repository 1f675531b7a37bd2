// The publish box.

import { explain, post, refresh } from "./api.js";
import { byId, show } from "./dom.js";

export function startPublish() {
  const field = (/** @type {string} */ name) => byId(`publish-${name}`, HTMLInputElement);
  const result = byId("publish-result");
  let isSending = false;

  byId("publish-form").addEventListener("submit", async (submitted) => {
    submitted.preventDefault();
    if (isSending) return;
    isSending = true;
    show(result, "Waiting for the broker's disk…", "quiet");
    const event = {
      topic: field("topic").value,
      payload: field("payload").value,
      key: field("key").value || undefined,
      retain: field("retain").checked,
    };
    try {
      const { results } = await post("events", {}, event);
      show(result, `Stored as seq ${results[0].seq}.`, "good");
    } catch (error) {
      show(result, explain(error), "bad");
    }
    isSending = false;
    refresh();
  });
}
