// Keeping a page up to date by fetching it again and changing only what differs, so that focus and typing stay.

import { localise } from "./times.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10000;
const MOST_FOLLOWED = 500;
const MOVED_PIXELS = 30;
const GUARD_MS = 500;
const main = document.getElementById("main");
// The address whose content is shown, and the number of the latest fetch: an earlier one that ends later is dropped.
let shown = location.href;
let latest = 0;

// The latest cards on the page. The server says what has become of each, whether or not it is still on the list.
const followed = () => [...main.querySelectorAll("[data-place]")].slice(-MOST_FOLLOWED);

// A card is never removed or reordered, or a click meant for one request could answer another.
function updateQueue(queue, fresh, asked) {
  const sent = new Set([...fresh.children].map((card) => card.id));
  for (const card of asked.filter((card) => !sent.has(card.id))) {
    card.classList.add("settled");
    card.querySelector("fieldset")?.setAttribute("disabled", "");
    card.querySelector(".outcome").textContent = "Its run is no longer in the journal.";
    delete card.dataset.place;
  }
  for (const card of [...fresh.children]) {
    const known = document.getElementById(card.id);
    if (known) morph(known, card);
    else if (!("partial" in card.dataset)) queue.append(card);
  }
}

// News above a card can still push it down. For a moment it then takes no click, which was aimed at something else.
function guardMoved(change) {
  const answers = [...main.querySelectorAll(".answer:enabled")];
  const tops = answers.map((each) => each.getBoundingClientRect().top);
  change();
  const moved = answers.filter((each, at) => Math.abs(each.getBoundingClientRect().top - tops[at]) > MOVED_PIXELS);
  for (const each of moved) each.animate({ pointerEvents: ["none", "none"], opacity: [0.4, 1] }, GUARD_MS);
}

// `asked` has the cards whose news was asked for. It is null for another list, which replaces the one shown.
function morph(node, fresh, asked) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.id === "queue") return asked ? updateQueue(node, fresh, asked) : node.replaceChildren(...fresh.children);
  if (node.hasAttribute("data-fixed")) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "aria-busy") continue;
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    else if (node.getAttribute(name) !== fresh.getAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
  }
  if (node.type === "range" && !node.matches(":active") && !wanted) node.value = fresh.getAttribute("value");
  morphChildren(node, fresh, asked);
}

function morphChildren(parent, fresh, asked) {
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...parent.children]) if (child.id && !ids.has(child.id)) child.remove();
  let at = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const known = child.id && document.getElementById(child.id);
    if (known && known.parentNode === parent) {
      // What is before it goes, since moving an element would take its focus away.
      while (at && at !== known && !at.id) [at] = [at.nextSibling, at.remove()];
      if (at !== known) at = parent.insertBefore(known, at);
    }
    if (at && at.nodeName === child.nodeName && (at.id || "") === (child.id || "")) {
      morph(at, child, asked);
      at = at.nextSibling;
    } else {
      parent.insertBefore(child, at);
    }
  }
  while (at) [at] = [at.nextSibling, at.remove()];
}

function isAnotherQueue(from, to) {
  const [before, after] = [new URL(from), new URL(to)];
  const keys = after.pathname === "/" ? ["page", "run", "q", "after", "before"] : ["at"];
  return keys.some((key) => before.searchParams.get(key) !== after.searchParams.get(key));
}

function warn(why) {
  const warning = document.getElementById("offline");
  warning.hidden = !why;
  warning.textContent = why ? `This page may be out of date. ${why}` : "";
}

// Gives whether the page is now up to date. If not, it stays as it is, with what has been typed in it.
export async function refresh() {
  const [number, address] = [++latest, location.href];
  const patience = setTimeout(() => number === latest && warn("The server is slow to answer."), PATIENCE_MS);
  const asked = isAnotherQueue(shown, address) ? null : followed();
  const headers = { "Jalon-Shown": (asked ?? []).map((card) => card.dataset.place).join() };
  const response = await fetch(address, { headers }).catch(() => null);
  const text = await response?.text().catch(() => null);
  clearTimeout(patience);
  if (number !== latest) return;
  if (response?.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(text ?? "", "text/html");
  if (!page.getElementById("main")) return warn("The server doesn't answer.");
  if (response.status >= 500) return warn(page.querySelector("main p").textContent);
  warn(null);
  localise(page);
  document.title = page.title;
  morph(document.getElementById("top"), page.getElementById("top"));
  guardMoved(() => morph(main, page.getElementById("main"), asked));
  shown = address;
  localise(main);
  document.dispatchEvent(new Event("refreshed"));
  return true;
}

export function go(address) {
  history.pushState(null, "", address);
  return refresh();
}

// For a slider or a search field, which ask faster than a server can answer: only the last wish is kept.
let wanted = null;
let isSeeking = false;

export async function seek(changes) {
  wanted = changes;
  if (isSeeking) return;
  isSeeking = true;
  while (wanted) {
    const address = new URL(location.href);
    for (const [name, value] of Object.entries(wanted)) {
      if (value) address.searchParams.set(name, value);
      else address.searchParams.delete(name);
    }
    wanted = null;
    history.replaceState(null, "", address);
    // Browsers refuse more than a few changes of address a second.
    await Promise.all([refresh(), new Promise((done) => setTimeout(done, 120))]);
  }
  isSeeking = false;
}

export async function poll() {
  const began = performance.now();
  let isFresh = false;
  try {
    if (main.hasAttribute("data-live") && !document.hidden && !isSeeking) isFresh = await refresh();
  } finally {
    // A page that is slow to make is asked for less often.
    setTimeout(poll, Math.max(POLL_MS, isFresh ? 4 * (performance.now() - began) : 0));
  }
}
