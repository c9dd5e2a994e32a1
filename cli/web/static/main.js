// Wires a page's clicks and keys.

import { act, post, raiseAndResume, signal, signOut } from "./actions.js";
import { answer, pick, showPicked, unpickAll } from "./answers.js";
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
  const first = { before: null, after: null, page: null, found: null, step: null };
  seek({ q: form.q.value.trim(), rows: form.rows?.checked && "1", ...first });
}

function revealStep() {
  const step = document.querySelector("[data-wanted]");
  if (!step) return;
  step.open = true;
  step.scrollIntoView({ block: "center" });
  (step.querySelector("summary") ?? step).focus({ preventScroll: true });
}

function follow(link, bar) {
  const address = new URL(link.href);
  if (bar) address.searchParams.set("step", bar.dataset.step);
  const turnsPage = link.closest(".pager") && !link.closest(".inside, .card");
  go(address).then(() => (turnsPage ? scrollTo(0, 0) : revealStep()));
}

function onSubmit(event) {
  const form = event.target;
  if (form.method !== "dialog") event.preventDefault();
  if (form.dataset.raises) raiseAndResume(form);
}

function onClick(event) {
  const target = event.target.closest("button, a[data-soft][href]");
  if (!target) return;
  const { dataset } = target;
  if (dataset.answer) answer(target);
  else if (dataset.act) act(target);
  else if (dataset.signal) signal(target);
  else if ("unpick" in dataset) unpickAll();
  else if (target.id === "sign-out") signOut();
  else if (dataset.opens) field(dataset.opens).showModal();
  else if (target.closest("#toast")) field("toast").hidden = true;
  else if (target.href && !(event.metaKey || event.ctrlKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    follow(target, event.target.closest("[data-step]"));
  }
}

function onInput({ target }) {
  if (target.id === "moment") seek({ at: target.value === target.max ? null : target.value, page: null });
  else if (target.form?.id === "search") search(target.form);
  else if ("pick" in target.dataset) pick(target);
  else if ("remember" in target.dataset) {
    localStorage.setItem(target.id, JSON.stringify(target.type === "checkbox" ? target.checked : target.value));
  }
}

// No key answers a request: that takes its own button.
function onKey(event) {
  const isTyping = event.target.matches("textarea, select, input:not([type=range], [type=checkbox])");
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
  document.addEventListener("refreshed", showPicked);
  document.addEventListener("submit", onSubmit);
  addEventListener("popstate", () => {
    if (field("search")) field("search").q.value = new URLSearchParams(location.search).get("q") ?? "";
    refresh();
  });
  localise(document);
  recall();
  showPicked();
  revealStep();
  setTimeout(poll, 1000);
}
