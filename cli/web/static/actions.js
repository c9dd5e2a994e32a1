// What buttons do. Each is one call of the API.

import { refresh } from "./live.js";

const field = (id) => document.getElementById(id);

let unsent = 0;
addEventListener("beforeunload", (event) => unsent && event.preventDefault());

export async function post(address, body, headers = {}) {
  // With `keepalive` it is sent even if the page is left at once. Browsers allow that for 64 KB at a time.
  const keepalive = body.length < 8000;
  const options = { method: "POST", body, keepalive, headers: { "Content-Type": "application/json", ...headers } };
  unsent += !keepalive;
  const response = await fetch(address, options).finally(() => (unsent -= !keepalive)).catch(() => {
    const advice = address.includes("/signals/")
      ? "Look at the run's entries before you send it again: a signal sent twice counts twice."
      : "Try again: doing it twice counts once.";
    throw new Error(`The server didn't answer. ${advice}`);
  });
  const reply = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  if (!response.ok) throw Object.assign(new Error(reply.error), { fields: reply.fields });
  return reply;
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
  const body = button.form ? JSON.stringify({ cleanUp: button.form.cleanUp.checked }) : button.dataset.body ?? "{}";
  return busy(button.form ? field("cancel") ?? button : button, () => post(button.dataset.act, body));
}

export function raiseAndResume(form) {
  const [name, { value }] = [form.dataset.raises, form.elements.value];
  const body = name === "timeout" ? { timeout: value } : { limits: { [name]: Number(value) } };
  return busy(form.querySelector("button"), () => post(form.getAttribute("action"), JSON.stringify(body)));
}

// The text itself is sent, since parsing it here would round long numbers.
function checkedJson(input) {
  try {
    JSON.parse(input.value);
    return input.value;
  } catch {
    input.focus();
    throw new Error('Give the value as JSON, such as "text" in quotes, or leave it empty.');
  }
}

export function signal(button) {
  const input = button.previousElementSibling;
  return busy(button, () => post(`${button.dataset.signal}?resume=true`, input.value.trim() ? checkedJson(input) : "null"));
}

export function signOut() {
  fetch("/api/session", { method: "DELETE" }).then(
    () => location.replace("/"),
    () => complain("The server didn't answer, so you are still signed in."),
  );
}
