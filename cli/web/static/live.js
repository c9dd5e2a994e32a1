// Keeping a page up to date by fetching it again and changing only what differs, so that focus and typing stay.

import { localise } from "./times.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10000;
const main = document.getElementById("main");
// The address whose content is shown, and the number of the latest fetch: an earlier one that ends later is dropped.
let shown = location.href;
let latest = 0;

export function settle(card, words) {
  card.classList.add("settled");
  card.querySelector("fieldset")?.setAttribute("disabled", "");
  card.querySelector(".outcome").textContent = words;
}

// A card never moves or changes under the pointer, or a click meant for one request could answer another.
function updateQueue(queue, fresh) {
  const open = new Set([...fresh.children].map((card) => card.id));
  for (const card of queue.children) {
    if (!open.has(card.id) && !card.matches(".settled, [aria-busy]")) settle(card, "No longer on this list.");
  }
  for (const card of [...fresh.children]) {
    const known = document.getElementById(card.id);
    if (!known) queue.append(card);
    else if (known.matches(".settled:not(.answered)")) known.replaceWith(card);
  }
}

function morph(node, fresh, isNewPlace) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.id === "queue") return isNewPlace ? node.replaceChildren(...fresh.children) : updateQueue(node, fresh);
  if (node.hasAttribute("data-fixed")) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "aria-busy") continue;
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    else if (node.getAttribute(name) !== fresh.getAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
  }
  if (node.type === "range" && !node.matches(":active") && !wanted) node.value = fresh.getAttribute("value");
  morphChildren(node, fresh, isNewPlace);
}

function morphChildren(parent, fresh, isNewPlace) {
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
      morph(at, child, isNewPlace);
      at = at.nextSibling;
    } else {
      parent.insertBefore(child, at);
    }
  }
  while (at) [at] = [at.nextSibling, at.remove()];
}

function isAnotherQueue(from, to) {
  const [before, after] = [new URL(from), new URL(to)];
  const keys = after.pathname === "/" ? ["page", "run"] : ["at"];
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
  const response = await fetch(address).catch(() => null);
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
  morph(main, page.getElementById("main"), isAnotherQueue(shown, address));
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
