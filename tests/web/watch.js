// Added to the example page by its test. It reports what the page shows, whenever that changes.

let reported = "";
for (;;) {
  const lines = [...document.querySelectorAll("#state, #events li")].map((line) => line.textContent);
  const shown = JSON.stringify(lines);
  if (shown !== reported) await fetch("/shown", { method: "POST", body: shown });
  reported = shown;
  await new Promise((resolve) => setTimeout(resolve, 20));
}
