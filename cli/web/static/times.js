// Times, in the reader's own zone.

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const full = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = new Intl.DateTimeFormat(undefined, {
  hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3, hourCycle: "h23",
});

// To the lesser unit as well, or 69 hours would read as 2 days.
function ago(moment) {
  const seconds = (moment - Date.now()) / 1000;
  const at = UNITS.findIndex(([, size]) => Math.abs(seconds) >= size);
  if (at < 0) return seconds > 2 ? `in ${Math.round(seconds)} seconds` : "just now";
  const [size, lesser] = [UNITS[at][1], UNITS[at + 1]?.[1]];
  const counts = [Math.abs(seconds) / size, lesser ? (Math.abs(seconds) % size) / lesser : 0].map(Math.trunc);
  const parts = counts.map((count, more) => count && `${count} ${UNITS[at + more][0]}${count === 1 ? "" : "s"}`);
  const words = parts.slice(0, seconds > 0 || counts[0] < 3 ? 2 : 1).filter(Boolean).join(" ");
  return seconds > 0 ? `in ${words}` : `${words} ago`;
}

export function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const text = { ago, clock: clock.format, full: full.format }[time.dataset.style](moment);
    if (time.textContent !== text) time.textContent = text;
    time.title = full.format(moment);
  }
}
