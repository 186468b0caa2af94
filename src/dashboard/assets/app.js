// Conveniences only: every page works without this script.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 20000;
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
  if (!response.ok) return response.status === 401 ? "Signed out" : "Out of date";
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  let state = "Live";
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fresh.isEqualNode(region)) continue;
    if (inUse(region)) {
      state = "On hold";
      continue;
    }
    const scrolled = region.querySelector(".scroll")?.scrollLeft ?? 0;
    region.replaceChildren(...fresh.childNodes);
    region.querySelector(".scroll")?.scrollTo(scrolled, 0);
  }
  return state;
}

async function stayLive(pulse) {
  pulse.hidden = false;
  let took = 0;
  for (;;) {
    // An open tab must not keep a slow database busy.
    await new Promise((wake) => setTimeout(wake, REFRESH_MS + Math.min(2 * took, TIMEOUT_MS)));
    if (document.hidden) continue;
    const began = performance.now();
    const state = await refresh().catch(() => "Offline");
    took = performance.now() - began;
    if (pulse.textContent !== state) pulse.textContent = state;
    pulse.dataset.state = state;
  }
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

addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("button:disabled")) button.disabled = false;
});
