// Wires a page's clicks and keys.

import { act, answer, post, signal } from "./actions.js";
import { go, poll, refresh, seek } from "./live.js";
import { localise } from "./times.js";

const field = (id) => document.getElementById(id);

function recall() {
  for (const input of document.querySelectorAll("[data-remember]:not(:focus)")) {
    const kept = localStorage.getItem(input.id);
    if (kept !== null) input[input.type === "checkbox" ? "checked" : "value"] = JSON.parse(kept);
  }
}

function search(form) {
  seek({ q: form.q.value.trim(), rows: form.rows?.checked && "1", before: null, after: null });
}

function onClick(event) {
  const target = event.target.closest("button, a[data-soft][href]");
  if (!target) return;
  const { dataset } = target;
  if (dataset.answer) answer(target);
  else if (dataset.act) act(target);
  else if (dataset.signal) signal(target);
  else if (dataset.opens) field(dataset.opens).showModal();
  else if (target.closest("#toast")) field("toast").hidden = true;
  else if (target.href && !(event.metaKey || event.ctrlKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    const turnsPage = target.closest(".pager") && !target.closest(".inside");
    go(target.href).then(() => turnsPage && scrollTo(0, 0));
  }
}

function onInput({ target }) {
  if (target.id === "moment") seek({ at: target.value === target.max ? null : target.value, page: null });
  else if (target.form?.id === "search") search(target.form);
  else if ("remember" in target.dataset) {
    localStorage.setItem(target.id, JSON.stringify(target.type === "checkbox" ? target.checked : target.value));
  }
}

// No key answers a request: that takes its own button.
function onKey(event) {
  const isTyping = event.target.matches("textarea, input:not([type=range], [type=checkbox])");
  if (isTyping || event.metaKey || event.ctrlKey || event.altKey) return;
  if (event.key === "/" && field("search")) {
    event.preventDefault();
    field("search").q.select();
  } else if (event.key === "j" || event.key === "k") {
    const stops = [...document.querySelectorAll("[data-stop]")];
    const at = stops.indexOf(document.activeElement.closest("[data-stop]"));
    stops[at < 0 ? 0 : at + (event.key === "j" ? 1 : -1)]?.focus();
  }
}

function signIn(form) {
  const address = new URL(location.href);
  address.searchParams.delete("token");
  address.hash = "";
  history.replaceState(null, "", address);
  // A link from another site brings no cookie, but a request of our own does.
  fetch("/api/runs?limit=1").then((response) => response.ok && location.replace(address));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    post("/api/session", "{}", { Authorization: `Bearer ${field("token").value.trim().replace(/[^!-~]/g, "?")}` }).then(
      () => location.replace(address),
      () => (form.querySelector(".complaint").textContent = "That is not this server's token."),
    );
  });
}

if (field("sign-in")) {
  signIn(field("sign-in"));
} else {
  document.addEventListener("click", onClick);
  document.addEventListener("input", onInput);
  document.addEventListener("keydown", onKey);
  document.addEventListener("refreshed", recall);
  document.addEventListener("submit", (event) => event.target.id === "search" && event.preventDefault());
  addEventListener("popstate", () => {
    if (field("search")) field("search").q.value = new URLSearchParams(location.search).get("q") ?? "";
    refresh();
  });
  localise(document);
  recall();
  setTimeout(poll, 1000);
}
