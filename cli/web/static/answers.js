// Answering requests: one on its card, or those that are ticked in a list.

import { post } from "./actions.js";
import { refresh } from "./live.js";

const field = (id) => document.getElementById(id);
const OPEN = ".request:not(.settled)";
// The places of the requests that are ticked in the Inbox. They are kept from one page or search to the next.
const picked = new Set();
const MOST_PICKED = 500;
const QUOTED = "The quotes would be part of your answer. Take them off, or send it again to keep them.";

const cardsOf = (scope) => (scope.matches(".request") ? [scope] : [...scope.querySelectorAll(`${OPEN}:has([data-pick]:checked)`)]);

function say(place, text, isProblem) {
  place.textContent = text;
  place.classList.toggle("complaint", isProblem);
}

function withZone(local) {
  const ahead = -new Date(local).getTimezoneOffset();
  const two = (number) => String(Math.trunc(number)).padStart(2, "0");
  return `${local}${ahead < 0 ? "-" : "+"}${two(Math.abs(ahead) / 60)}:${two(Math.abs(ahead) % 60)}`;
}

// People who are used to JSON put text in quotes. They are asked once, since the quotes may be meant.
function isNewlyQuoted(input) {
  const isQuoted = input.closest("[data-field]").matches(".of-text") && /^\s*"[^"]*"\s*$/.test(input.value);
  const isNew = input.dataset.asked !== input.value;
  if (isQuoted) input.dataset.asked = input.value;
  return isQuoted && isNew;
}

// The texts themselves are sent, since parsing them here would round long numbers.
function formOf(controls) {
  const form = {};
  for (const input of controls.querySelectorAll("[data-field] [name]")) {
    if (input.validity.badInput) throw Object.assign(new Error(), { fields: { [input.name]: "Complete this, or clear it." } });
    if (isNewlyQuoted(input)) throw Object.assign(new Error(), { fields: { [input.name]: QUOTED } });
    if (input.type === "checkbox") form[input.name] = (form[input.name] ?? "") + (input.checked ? `${input.value}\n` : "");
    else form[input.name] = input.value && "zoned" in input.dataset ? withZone(input.value) : input.value;
  }
  return form;
}

function markFields(controls, problems) {
  for (const each of controls.querySelectorAll("[data-field]")) {
    const problem = problems[each.dataset.field] ?? "";
    each.querySelector(":scope > .complaint").textContent = problem;
    each.querySelector(`[name="${each.dataset.field}"]`)?.setAttribute("aria-invalid", Boolean(problem));
  }
  controls.querySelector("[aria-invalid=true]")?.focus();
}

function bodyOf(controls, button, cards) {
  const [answer, role] = [JSON.parse(button.dataset.answer), controls.querySelector("[name=role]")];
  if (role && !role.checked && answer.approve) {
    role.focus();
    throw new Error("Only someone with that role may approve. If you have it, tick the box.");
  }
  if (!cards.length) throw new Error("Tick the requests to answer.");
  return {
    ...("form" in button.dataset ? { form: formOf(controls) } : answer),
    requests: cards.map(({ dataset }) => ({ run: decodeURIComponent(dataset.run), id: dataset.id, digest: dataset.digest })),
    by: field("as-name")?.value.trim() || undefined,
    roles: role?.checked ? [decodeURIComponent(role.dataset.role)] : undefined,
    comment: controls.querySelector("[name=comment]")?.value.trim() || undefined,
    resume: field("then-resume")?.checked,
  };
}

// Who answered, and what follows, comes from the journal with the page. This only says what became of this click.
function report(card, { outcome, error }) {
  const words = { answered: "Your answer is recorded.", unchanged: "Your answer was not recorded, since it had that one already." };
  say(card.querySelector(".own"), words[outcome] ?? `Your answer was not recorded. ${error}`, outcome !== "answered");
}

export async function answer(button) {
  const [scope, controls] = [button.closest("[data-answers]"), button.closest(".controls")];
  const [own, cards] = [[...scope.querySelectorAll(".own")].at(-1), cardsOf(scope)];
  if (scope.hasAttribute("aria-busy")) return;
  try {
    markFields(controls, {});
    const body = JSON.stringify(bodyOf(controls, button, cards));
    scope.setAttribute("aria-busy", "true");
    scope.focus({ preventScroll: true });
    say(own, "Sending…", false);
    const replies = await post("/api/answers", body);
    const recorded = replies.filter(({ outcome }) => outcome === "answered").length;
    const rest = recorded < cards.length ? " Each of the others says why not." : "";
    say(own, `${recorded} of ${cards.length} recorded.${rest}`, recorded < cards.length);
    cards.forEach((card, at) => report(card, replies[at]));
    await refresh();
  } catch (error) {
    markFields(controls, error.fields ?? {});
    say(own, controls.querySelector(".complaint:not(:empty)") ? "Nothing was recorded. Correct what is marked." : error.message, true);
  } finally {
    scope.removeAttribute("aria-busy");
  }
}

export function pick(box) {
  const { place } = box.closest(".request").dataset;
  if (box.checked && picked.size < MOST_PICKED) picked.add(place);
  else picked.delete(place);
  showPicked();
}

export function unpickAll() {
  picked.clear();
  showPicked();
}

export function showPicked() {
  for (const group of document.querySelectorAll(".group")) {
    for (const count of group.querySelectorAll("[data-count]")) count.textContent = `(${cardsOf(group).length})`;
  }
  const bar = field("picked");
  if (!bar) return;
  for (const box of document.querySelectorAll("[data-pick]")) {
    const card = box.closest(".request");
    if (!card.matches(OPEN)) picked.delete(card.dataset.place);
    box.checked = picked.has(card.dataset.place);
  }
  bar.hidden = !picked.size;
  bar.querySelector("[data-count]").textContent = picked.size;
  bar.querySelector("a").href = `/review?requests=${[...picked]}`;
}
