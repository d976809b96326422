// Numbers, times and requests in words.

const numbers = [0, 1].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const clock = { hour: "2-digit", minute: "2-digit" };
const [today, anotherDay] = [clock, { ...clock, month: "short", day: "numeric" }].map(
  (options) => new Intl.DateTimeFormat(undefined, options),
);

export const now = () => Date.now() / 1000;
export const number = (value) => numbers[value < 100 ? 1 : 0].format(value);
export const percent = (part) => `${Math.round(part * 100)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const gib = (mib) => `${number(mib / 1024)} GiB`;
export const energy = (wh) => (wh === null ? "–" : wh < 1000 ? `${number(wh)} Wh` : `${number(wh / 1000)} kWh`);
export const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
export const capitalized = (text) => `${text[0].toUpperCase()}${text.slice(1)}`;
export const sentence = (text) => `${capitalized(text)}.`;

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return hours ? `${days} d ${hours} h` : `${days} d`;
  if (hours) return minutes ? `${hours} h ${minutes} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${whole} s`;
}

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return (date.toDateString() === new Date().toDateString() ? today : anotherDay).format(date);
}

export const gpusAsked = (job) => job.gpus_asked.replace(" x ", " × ");

/** Control characters, and those that turn the text round, as their escapes. */
export const visible = (text) =>
  text.replace(
    /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
