// The broker's admin routes, the login, and polling.

const TOKEN_KEY = "holdline-token";
const PATIENCE_MS = 6000;
const LEAST_PAUSE_MS = 1000;

/** An answer from the broker that says no. Any other error means that it was not reached. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const login = {
  /** While it is refused, polling pauses, since each try would count as a failed login. */
  isRefused: false,
  /** @type {(message: string) => void} */
  onRefused: () => {},

  get token() {
    return sessionStorage.getItem(TOKEN_KEY) ?? "";
  },

  set token(token) {
    sessionStorage.setItem(TOKEN_KEY, token);
  },
};

/**
 * @param {string} path
 * @param {Record<string, string | number>} query
 * @param {RequestInit} options
 */
export async function send(path, query, options) {
  const parameters = new URLSearchParams(
    Object.entries(query).map(([name, value]) => [name, `${value}`]),
  );
  const headers = new Headers(options.headers);
  if (login.token) headers.set("Authorization", `Bearer ${login.token}`);
  const response = await fetch(`v1/${path}?${parameters}`, {
    ...options,
    headers,
    cache: "no-store",
  });
  if (response.ok) return response;
  // What is not the broker's own JSON is from a proxy, and parsing it fails as an outage does.
  const answer = await response.json();
  const refusal = new Refusal(response.status, (answer.results?.[0] ?? answer).error);
  if (response.status === 401 || response.status === 429) {
    login.isRefused = true;
    login.onRefused(refusal.message);
  }
  throw refusal;
}

/**
 * @param {string} path
 * @param {Record<string, string | number>} query
 * @returns {Promise<any>}
 */
export async function get(path, query = {}) {
  return (await send(path, query, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/**
 * @param {string} path
 * @param {Record<string, string | number>} query
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function post(path, query, body) {
  const signal = AbortSignal.timeout(5 * PATIENCE_MS);
  return (await send(path, query, { method: "POST", body: JSON.stringify(body), signal })).json();
}

/** What to tell someone whose `post` has failed. @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal
    ? `Refused: ${error.message}`
    : "The broker did not answer, so this may or may not have been done.";
}

/** @type {(() => void)[]} */
const pollers = [];

/**
 * Calls `look` again and again while the page can be seen. A slow answer lengthens the pause, so
 * that a broker with very long lists is kept busy for a tenth of the time at most.
 * @param {() => Promise<void>} look
 * @param {number} [mostPause]
 * @returns {() => void} a way to look again at once
 */
export function poll(look, mostPause = 15_000) {
  let isDue = false;
  let wake = () => {};
  (async () => {
    for (;;) {
      let pause = LEAST_PAUSE_MS;
      isDue = false;
      if (!document.hidden && !login.isRefused) {
        const began = performance.now();
        // The status tells of an outage, for all of them.
        await look().then(
          () => (pause = Math.max(pause, 10 * (performance.now() - began))),
          () => {},
        );
      }
      if (isDue) continue;
      await new Promise((resolve) => {
        wake = () => resolve(null);
        setTimeout(wake, Math.min(pause, mostPause));
      });
    }
  })();
  const lookNow = () => {
    isDue = true;
    wake();
  };
  pollers.push(lookNow);
  return lookNow;
}

export function refresh() {
  pollers.forEach((lookNow) => lookNow());
}
