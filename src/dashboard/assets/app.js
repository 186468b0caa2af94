// Conveniences only: every page works without this script.
"use strict";

const REFRESH_MS = 3000;
// What a change leads to happens at once, so the page after it looks again sooner.
const FIRST_REFRESH_MS = 250;
const LATE_MS = 2000;
const TIMEOUT_MS = 20000;
const TROUBLE = {
  Waiting: "The database or the server is slow to answer",
  "Out of date": "The page cannot be made",
  Offline: "The server does not answer",
  "Signed out": "You are signed out",
};
const THEME = "reliable-mq-theme";
const root = document.documentElement;

// Storage throws where the browser forbids it, and then the theme simply follows the system.
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

root.dataset.theme = stored((storage) => storage.getItem(THEME)) ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  stored((storage) => storage.setItem(THEME, root.dataset.theme));
}

// Replacing a region would lose a selection or the keyboard's place, or move a button under the pointer.
function inUse(region) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(region, true);
  return selected || region.querySelector(":focus-visible, :active, .button:hover");
}

// Fetches this page again, and takes over the regions that are marked as live.
async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) return ["Signed out"];
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) return ["Out of date", page.getElementById("problem")?.textContent];
  let state = "Live";
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fresh.isEqualNode(region)) continue;
    if (inUse(region)) {
      state = "On hold";
      continue;
    }
    region.replaceChildren(...fresh.childNodes);
  }
  return [state];
}

async function stayLive(pulse) {
  const stale = document.getElementById("stale");
  let freshAt = new Date();
  const show = (state, trouble = TROUBLE[state]) => {
    if (pulse.textContent !== state) pulse.textContent = state;
    pulse.dataset.state = state;
    if (!trouble) freshAt = new Date();
    stale.hidden = !trouble;
    const text = `${trouble}. What you see is from ${freshAt.toISOString().slice(11, 19)} UTC.`;
    if (trouble && stale.textContent !== text) stale.textContent = text;
  };
  pulse.hidden = false;
  const [load] = performance.getEntriesByType("navigation");
  let took = load.responseStart - load.requestStart;
  let pause = document.getElementById("notice") ? FIRST_REFRESH_MS : REFRESH_MS;
  for (; ; pause = Math.min(2 * pause, REFRESH_MS)) {
    // An open tab must not keep a slow database busy.
    await new Promise((wake) => setTimeout(wake, pause + Math.min(2 * took, TIMEOUT_MS)));
    if (document.hidden) continue;
    const began = performance.now();
    const late = setTimeout(() => stale.hidden && show("Waiting"), LATE_MS + took);
    show(...(await refresh().catch(() => ["Offline"])));
    clearTimeout(late);
    if (stale.hidden) took = performance.now() - began;
  }
}

// A list must not pass for the result of fields that have been edited since.
function markEdited(form) {
  // A time's input leaves out seconds that are zero.
  const whole = (input, text) => (input.type === "datetime-local" ? text.replace(/(T..:..)$/, "$1:00") : text);
  const differs = (input) => whole(input, input.value) !== input.defaultValue;
  document.getElementById("edited").hidden = ![...form.querySelectorAll("input")].some(differs);
}

// Names are fetched only when someone is about to type one.
async function suggest(list) {
  const response = await fetch(list.dataset.source);
  const names = new Set((await response.json()).map((row) => row[list.dataset.field]));
  list.replaceChildren(...[...names].filter(Boolean).map((name) => new Option(name)));
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  const pulse = document.getElementById("pulse");
  if (pulse) stayLive(pulse);
});

addEventListener("focusin", ({ target }) => {
  if (target.list?.options.length === 0) suggest(target.list).catch(() => {});
});

addEventListener("pointerover", ({ target }) => {
  if (target.dataset?.tip) target.closest(".canvas").querySelector("output").value = target.dataset.tip;
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
  event.preventDefault();
  document.getElementById("search").focus();
});

// A second click would replay the same messages twice.
addEventListener("submit", ({ target }) => {
  if (target.method === "post") target.querySelector("button").disabled = true;
});

addEventListener("input", ({ target }) => {
  if (target.form?.id === "filters") markEdited(target.form);
});

// Going back restores a page as it was left: with old counts, and with fields edited for the next one.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) location.reload();
});
