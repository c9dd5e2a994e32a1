// Times, in the reader's own zone.

const UNITS = [["day", 86400, 2], ["hour", 3600, 2], ["minute", 60, 1]];
const relative = new Intl.RelativeTimeFormat("en");
const full = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = new Intl.DateTimeFormat(undefined, {
  hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3, hourCycle: "h23",
});

function ago(moment) {
  const seconds = (moment - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size, fewest]) => Math.abs(seconds) >= size * fewest) ?? [];
  if (unit) return relative.format(Math.trunc(seconds / size), unit);
  return seconds > 2 ? `in ${Math.round(seconds)} seconds` : "just now";
}

export function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const text = { ago, clock: clock.format, full: full.format }[time.dataset.style](moment);
    if (time.textContent !== text) time.textContent = text;
    time.title = full.format(moment);
  }
}
