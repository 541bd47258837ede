// @ts-check
// Polls /api/status, and shows the last answer.

import { el, patch } from "./dom.js";
import { clock } from "./format.js";
import {
  clusters,
  events,
  hooks,
  listeners,
  pools,
  services,
  triggers,
  View,
  watched,
} from "./sections.js";
import { Traffic } from "./traffic.js";
import { lost, verdict } from "./verdict.js";

const MIN_PAUSE_MS = 1000;
const MAX_PAUSE_MS = 10_000;
/** The pause is this many times what an answer took, so that a large cluster is asked less often. */
const PAUSE_FACTOR = 10;
const TIMEOUT_MS = 5000;
const SECTIONS = { pools, listeners, clusters, services, triggers, hooks, watched, events };

const view = new View();
const traffic = new Traffic();
const filter = /** @type {HTMLInputElement} */ (byId("filter"));
/** @type {{status: Status, heard: Date} | undefined} */
let last;
/** Why the last request failed, if it did. */
let trouble = "";
/** @type {ReturnType<typeof setTimeout> | undefined} */
let timer;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

function render() {
  document.body.classList.toggle("stale", trouble !== "");
  const failing = [...traffic.failing.keys()];
  const answer = trouble ? lost(trouble, last?.heard) : last && verdict(last.status, failing, view);
  if (!answer) return;
  document.title = `${answer.headline} · ${location.host}`;
  patch(byId("verdict"), [answer.card]);
  if (!last) return;
  const { status, heard } = last;
  byId("about").textContent = `${status.version} · pid ${status.pid} · updated ${clock(heard)}`;
  patch(byId("traffic"), traffic.draw());
  for (const [id, section] of Object.entries(SECTIONS))
    patch(byId(id), section(status, view, traffic));
  const isBlank =
    view.words.length > 0 && !Object.keys(SECTIONS).some((id) => byId(id).hasChildNodes());
  patch(byId("unmatched"), [isBlank && el("p.soft", `Nothing matches “${filter.value}”.`)]);
}

async function poll() {
  timer = undefined;
  const started = performance.now();
  try {
    const response = await fetch("api/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    trouble = response.ok ? "" : `It answers ${response.status}.`;
    if (response.ok) {
      last = { status: await response.json(), heard: new Date() };
      traffic.record(last.status, last.heard.getTime());
    }
  } catch {
    trouble = `${location.host} does not answer.`;
  }
  if (trouble) traffic.interrupt();
  const wanted = trouble ? 0 : (performance.now() - started) * PAUSE_FACTOR;
  timer = setTimeout(
    poll,
    document.hidden ? MAX_PAUSE_MS : Math.min(Math.max(wanted, MIN_PAUSE_MS), MAX_PAUSE_MS),
  );
  render();
}

function applyFilter() {
  view.words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  view.presses.clear();
  document.body.classList.toggle("filtered", view.words.length > 0);
  render();
}

filter.addEventListener("input", applyFilter);
filter.addEventListener("change", () => {
  history.replaceState(
    null,
    "",
    filter.value ? `?${new URLSearchParams({ q: filter.value })}` : location.pathname,
  );
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === filter) return;
  event.preventDefault();
  filter.focus();
});
document.addEventListener("click", ({ target }) => {
  const key = target instanceof HTMLElement && target.dataset.more;
  if (!key) return;
  view.presses.set(key, (view.presses.get(key) ?? 0) + 1);
  render();
});
document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === undefined) return;
  clearTimeout(timer);
  poll();
});

filter.value = new URLSearchParams(location.search).get("q") ?? "";
applyFilter();
poll();
