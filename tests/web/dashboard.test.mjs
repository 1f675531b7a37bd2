// The dashboard in Chromium, on the real binaries. Run `cargo build --workspace` first.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { Broker, clusterOf, openBrowser } from "./stage.mjs";

const MARKUP = "<img/src=x/onerror=alert(1)><b>x";

let browser;
before(async () => (browser = await openBrowser()));
after(() => browser.close());

/** Opens the dashboard of a new broker. An error in the page, or a request elsewhere, fails the test. */
async function open(context, { broker = new Broker(), prepare = () => {}, ...options } = {}) {
  const faults = [];
  const page = await browser.newPage(options);
  context.after(async () => {
    await page.close();
    broker.close();
    assert.deepEqual(faults, []);
  });
  prepare(broker);
  await broker.start();
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on(
    "console",
    (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()),
  );
  page.on(
    "request",
    (request) => request.url().startsWith(broker.url) || faults.push(request.url()),
  );
  await page.goto(broker.url);
  const see = (where, text) => page.locator(where).filter({ hasText: text }).first().waitFor();
  return { broker, page, see };
}

test("an empty broker shows the first command, and the keyboard alone publishes and tails", async (context) => {
  const { page, see } = await open(context);
  await see("#first-steps", "holdline pub hello/world");
  assert.ok(await page.locator("#nodes").isHidden());
  const tabTo = async (id) => {
    for (
      let presses = 0;
      (await page.evaluate(() => document.activeElement.id)) !== id;
      presses++
    ) {
      assert.ok(presses < 50, `${id} cannot be reached`);
      await page.keyboard.press("Tab");
    }
  };
  await tabTo("tail-filter");
  await page.keyboard.type("a/+\n");
  await see("#tail-state", "Showing new events on a/+");
  for (const [topic, seq] of [
    ["b/c", 1],
    ["a/b", 2],
  ]) {
    await tabTo("publish-topic");
    await page.keyboard.type(topic);
    await tabTo("publish-payload");
    await page.keyboard.type("some text");
    await tabTo("publish-key");
    await page.keyboard.press("Enter");
    await see("#publish-result", `Stored as seq ${seq}`);
    for (let back = 0; back < 3; back++) await page.keyboard.press("Shift+Tab");
  }
  await see("#tail-events li", "some text");
  assert.equal(await page.locator("#tail-events .topic").textContent(), "a/b");
  await see("#topics td", "b/c");
  await see("#latency-note", "p99");
  await page.locator("#first-steps").waitFor({ state: "hidden" });
  await page.fill("#publish-topic", "a/#");
  await page.click("#publish button");
  await see("#publish-result", "Refused: a topic is invalid");
});

test("workers are steered and dead letters retried, and every text of users' stays text", async (context) => {
  const { broker, page, see } = await open(context);
  const mended = join(broker.directory, "mended");
  const script = `test -e '${mended}' || { echo '${MARKUP}' >&2; exit 65; }`;
  await page.click("#tail-toggle");
  await see("#tail-state", "Showing");
  broker.background(["work", "#", "--name", MARKUP, "--from", "start", "--", "sh", "-c", script]);
  broker.run(["pub", MARKUP], `${MARKUP}\nsecond\nthird\n`);
  await see("#problem-list", `${MARKUP} has 3 dead letters`);
  for (const section of [
    "subscriptions",
    "workers",
    "letters",
    "connections",
    "topics",
    "tail-events",
  ]) {
    await see(`#${section}`, MARKUP);
  }

  await page.getByRole("button", { name: `Stop ${MARKUP}` }).click();
  await see("#workers td", /^stopped/);
  await page.keyboard.press("Enter");
  await see("#workers td", /^running/);

  await page.getByRole("button", { name: "View the dead letters" }).click();
  await see("#letter-list td", "third");
  assert.equal(await page.locator("main img, main b, dialog img, dialog b").count(), 0);
  const discard = page.locator("#letter-list").getByRole("button", { name: "Discard" }).first();
  page.once("dialog", (question) => question.dismiss());
  await discard.click();
  page.once("dialog", (question) => question.accept());
  await discard.click();
  await see("#letters td", /^2$/);
  await page.keyboard.press("Escape");
  writeFileSync(mended, "");
  await page.getByRole("button", { name: "Retry all" }).click();
  await see("#news", "Retried 2 dead letters");
  await see("#verdict", "Nothing needs attention");
});

test("it says when it has lost the broker, recovers, and the tail misses nothing", async (context) => {
  const { broker, page, see } = await open(context);
  await page.click("#tail-toggle");
  await see("#tail-state", "Showing");
  broker.run(["pub", "a", "before"]);
  await see("#tail-events", "before");
  await broker.kill();
  await see("#lost", "does not answer");
  await broker.start();
  broker.run(["pub", "a", "after"]);
  await see("#link", "Live");
  await see("#tail-events", "after");
  assert.equal(await page.locator("#tail-events li").count(), 2);

  // A broker that is frozen closes nothing.
  broker.process.kill("SIGSTOP");
  await see("#link", "Lost");
  broker.process.kill("SIGCONT");
  await page.locator("#lost").waitFor({ state: "hidden" });
});

test("100,000 topics are searched at the broker, and all fits a dark phone", async (context) => {
  const { broker, page, see } = await open(context, {
    viewport: { width: 360, height: 740 },
    colorScheme: "dark",
  });
  await page.click("#tail-toggle");
  await see("#tail-state", "Showing");
  broker.run(["subscriptions", "create", "n".repeat(255), "#"]);
  const event = (_, number) =>
    JSON.stringify({ topic: `${"d".repeat(60)}/${number}/t`, payload: "p".repeat(80) });
  broker.run(["pub", "--json"], Array.from({ length: 100_000 }, event).join("\n"));
  await see("#topics .list-head", "10 of 100,000");
  await see("#tail-events", "Too fast to show");
  await see("#pins", "Backlog of nnn");
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= 360));
  await page.locator("#topics").getByRole("button", { name: "Show more" }).click();
  await see("#topics .list-head", "50 of 100,000");
  await page.getByLabel("Search Topics").fill("+/54321/#");
  await see("#topics .list-head", /^Topics1$/);

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  assert.equal(await background(), "rgb(14, 17, 23)");
  await page.emulateMedia({ colorScheme: "light" });
  assert.equal(await background(), "rgb(244, 245, 247)");
});

test("with users it asks for a token, and shows what that user may see", async (context) => {
  let token;
  const prepare = (broker) => {
    broker.manage("init", "--host", "localhost");
    token = broker.manage("user", "add", "ann", "--subscribe", "ann/#");
  };
  const { broker, page, see } = await open(context, { prepare });
  const logIn = async (text) => {
    await page.fill("#token", text);
    await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
  };
  await logIn("wrong");
  await see("#login-error", "the token is wrong");
  await logIn(token);
  await see("#verdict", "Nothing of yours");
  assert.ok(await page.locator("#disk").isHidden());
  await Promise.all([page.waitForEvent("load"), page.click("#log-out")]);
  await logIn(readFileSync(join(broker.directory, "admin.token"), "utf8"));
  await see("#disk", "of 10 GiB");
});

test("a cluster shows its leader, a node that is unreachable, and when it has no leader", async (context) => {
  const nodes = await clusterOf(3);
  const [own, ...others] = nodes;
  context.after(() => others.forEach((node) => node.close()));
  const [{ page, see }] = await Promise.all([
    open(context, { broker: own }),
    ...others.map((node) => node.start()),
  ]);
  await Promise.all(nodes.map((node) => node.untilReady()));
  const row = (node) => `#nodes tr:has(:text-is("${node.link}"))`;
  for (const node of nodes) await see(`${row(node)} td`, /^ok$/);
  assert.equal(await page.locator("#nodes tbody tr").count(), 3);
  await see("#term", /^term \d+$/);
  const leader = (await page.textContent("#leader")).match(/^Node (\d) leads$/)[1];
  await see(`${row(nodes[leader - 1])} td`, /^leader$/);

  await others[0].kill();
  await see(`${row(others[0])} td`, /^unreachable$/);
  await see('#problem-list a[href="#nodes"]', `Node 2 at ${others[0].link} is unreachable`);

  await others[1].kill();
  await see("#leader", "No leader");
  await see("#problem-list", "This node has no leader");
  await see("#subscriptions", "out of touch with the majority");
  await see("#link", "Live");
  await page.click("#tail-toggle");

  await others[0].start();
  await see("#leader", "leads");
  await see("#subscriptions", "None has a name");
  await see("#tail-state", "Showing");
  own.run(["pub", "a", "after"]);
  await see("#tail-events", "after");
});
