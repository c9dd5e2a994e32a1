// What buttons do. Each is one call of the API.

import { refresh, settle } from "./live.js";

const field = (id) => document.getElementById(id);

export async function post(address, body, headers = {}) {
  const options = { method: "POST", body, headers: { "Content-Type": "application/json", ...headers } };
  const response = await fetch(address, options).catch(() => {
    const advice = address.includes("/signals/")
      ? "Look at the run's entries before you send it again: a signal sent twice counts twice."
      : "Try again: doing it twice counts once.";
    throw new Error(`The server didn't answer. ${advice}`);
  });
  const reply = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

// The text itself is sent, since parsing it here would round long numbers.
function checkedJson(input, advice) {
  try {
    JSON.parse(input.value);
    return input.value;
  } catch {
    input.focus();
    throw new Error(advice);
  }
}

function bodyOf(card, button) {
  const named = (name) => card.querySelector(`[name=${name}]`);
  const { answer, json, text } = button.dataset;
  if (text && !named(text).value.trim()) {
    named(text).focus();
    throw new Error("Write an answer first.");
  }
  const role = named("role");
  if (role && !role.checked && JSON.parse(answer).approve) {
    role.focus();
    throw new Error("Only someone with that role may approve. If you have it, tick the box.");
  }
  const common = JSON.stringify({
    digest: card.dataset.digest,
    by: field("as-name")?.value.trim() || undefined,
    roles: role?.checked ? [decodeURIComponent(role.dataset.role)] : undefined,
    comment: named("comment")?.value.trim() || undefined,
    resume: field("then-resume")?.checked,
    text: text && named(text).value,
  });
  const advice = 'Give its result as JSON: "text" in quotes, a number, an object, or null for none.';
  const own = json ? `"${json}": ${checkedJson(named(json), advice)}` : answer.slice(1, -1);
  return own ? `{${own}, ${common.slice(1)}` : common;
}

export async function answer(button) {
  const card = button.closest(".request");
  const [fields, outcome] = [card.querySelector("fieldset"), card.querySelector(".outcome")];
  try {
    const body = bodyOf(card, button);
    card.focus({ preventScroll: true });
    card.setAttribute("aria-busy", "true");
    fields.disabled = true;
    outcome.textContent = "";
    const run = await post(card.dataset.api, body);
    card.classList.add("answered");
    const isHalted = run.state === "error" && run.reason === "stopped";
    settle(card, `${button.dataset.done}.${isHalted ? " The run stays stopped until it is resumed." : ""}`);
    if (run.resumeError) complain(`Your answer is recorded, but the run can't go on. ${run.resumeError}`);
  } catch (error) {
    fields.disabled = false;
    outcome.textContent = error.message;
    return;
  } finally {
    card.removeAttribute("aria-busy");
  }
  await refresh();
}

function complain(text) {
  field("toast").hidden = false;
  field("toast").firstElementChild.textContent = text;
}

async function busy(button, work) {
  if (button.hasAttribute("aria-busy")) return;
  button.setAttribute("aria-busy", "true");
  field("toast").hidden = true;
  try {
    const { resumeError } = await work();
    if (resumeError) complain(`That is recorded, but the run can't go on. ${resumeError}`);
  } catch (error) {
    complain(error.message);
  }
  await refresh();
  button.removeAttribute("aria-busy");
}

export function act(button) {
  const body = button.form ? { cleanUp: button.form.cleanUp.checked } : {};
  return busy(button.form ? field("cancel") ?? button : button, () => post(button.dataset.act, JSON.stringify(body)));
}

export function signal(button) {
  const input = button.previousElementSibling;
  const advice = 'Give the value as JSON, such as "text" in quotes, or leave it empty.';
  const value = () => (input.value.trim() ? checkedJson(input, advice) : "null");
  return busy(button, () => post(`${button.dataset.signal}?resume=true`, value()));
}
