// A broker's process, commands against it, and Chromium, for the dashboard's tests.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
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

export class Broker {
  directory = mkdtempSync(join(tmpdir(), "holdline-"));
  url = "http://127.0.0.1:0";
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
      ["--listen", this.url],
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
