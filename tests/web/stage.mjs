// A broker's process, commands against it, and Chromium, for the dashboard's tests.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

const { chromium } = createRequire(new URL("../../.ci/web/", import.meta.url))("playwright-core");
const binaries =
  process.env.HOLDLINE_BINARIES ?? fileURLToPath(new URL("../../target/debug", import.meta.url));

export function openBrowser() {
  return chromium.launch({
    executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
    args: ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
}

const READY_WITHIN_MS = 60_000;

/** The nodes of one cluster, not yet started. */
export async function clusterOf(size) {
  // Each must know the others' ports before it starts. They are held together, so that they differ.
  const holders = Array.from({ length: size }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(holders.map((holder) => once(holder, "listening")));
  const links = holders.map((holder) => `127.0.0.1:${holder.address().port}`);
  await Promise.all(holders.map((holder) => once(holder.close(), "close")));
  const all = links.map((link, index) => `${index + 1}=${link}`).join(",");
  return links.map((link, index) => {
    const flags = ["--node", `${index + 1}`, "--cluster", all, "--data", "data"];
    return Object.assign(new Broker(), { link, flags });
  });
}

export class Broker {
  directory = mkdtempSync(join(tmpdir(), "holdline-"));
  url = "http://127.0.0.1:0";
  flags = [];
  children = [];

  /** Runs `holdline-broker` in its directory, to its end. */
  manage(...words) {
    return execFileSync(join(binaries, "holdline-broker"), words, {
      cwd: this.directory,
      encoding: "utf8",
      stdio: "pipe",
    });
  }

  /** Starts it, on the same port after the first time. */
  async start() {
    this.process = this.#spawn(
      "holdline-broker",
      ["--listen", this.url, ...this.flags],
      ["ignore", "ignore", "pipe"],
    );
    let log = "";
    this.url = await new Promise((resolve, reject) => {
      this.process.on("exit", () => reject(new Error(log)));
      this.process.stderr.on("data", (text) => {
        const found = (log += text).match(/listening on (http:\/\/[\d.:]+),/);
        if (found) resolve(found[1]);
      });
    });
  }

  /** Waits until it serves clients, which a node does only once it has a leader. */
  async untilReady() {
    const signal = AbortSignal.timeout(READY_WITHIN_MS);
    while (!(await fetch(`${this.url}/readyz`, { signal })).ok) await sleep(100);
  }

  async kill() {
    this.process.kill("SIGKILL");
    await once(this.process, "exit");
  }

  /** Runs `holdline` to its end. */
  run(words, input = "") {
    return execFileSync(join(binaries, "holdline"), ["--url", this.url, ...words], {
      input,
      encoding: "utf8",
      stdio: "pipe",
    });
  }

  /** Starts `holdline`, which runs until `close`. */
  background(words) {
    return this.#spawn("holdline", ["--url", this.url, ...words], "ignore");
  }

  close() {
    this.children.forEach((child) => child.kill("SIGKILL"));
    rmSync(this.directory, { recursive: true, maxRetries: 5 });
  }

  #spawn(program, words, stdio) {
    const child = spawn(join(binaries, program), words, { cwd: this.directory, stdio });
    this.children.push(child);
    return child;
  }
}
