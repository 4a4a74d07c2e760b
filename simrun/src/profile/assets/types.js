// The data of `page.rs`, and how its numbers are shown. The scripts are joined into one module.

/** @typedef {{title: string, kind: Row["kind"], id: number}} Series */
/** @typedef {{title: string, tracks: Series[]}} Group */
/** @typedef {{text: string, source: string, colour: number}} Label */
/** @typedef {{title: string, columns: string[], figures: number, rows: string[][], notes: string[]}} Table */
/**
 * @typedef {object} Page
 * @property {string} command
 * @property {{title: string, text: string}[]} findings
 * @property {{constructs: Table, waste: Table}} profile
 * @property {Label[]} labels
 * @property {Group[]} processes
 */

/**
 * A row of the timeline. A track has four numbers for each event: its start, length, label and
 * bytes. Memory has two for each change: its time and the new level.
 * @typedef {object} Row
 * @property {"process" | "track" | "memory"} kind
 * @property {string} title
 * @property {number[]} numbers
 * @property {number} stride
 * @property {number} peak
 * @property {number} top
 * @property {number} height
 */

/**
 * What is on show: nanoseconds from `from` to `to`, over `width` pixels.
 * @typedef {{from: number, to: number, width: number}} View
 */

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {Page} */
const page = JSON.parse(byId("data").textContent ?? "");

/**
 * A time in the unit that suits `size`, with enough digits to tell steps of `step` apart.
 * @type {(nanoseconds: number, size?: number, step?: number) => string}
 */
const formatTime = (nanoseconds, size = nanoseconds, step = nanoseconds / 100) => {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  const digits = Math.max(0, 3 * power - Math.floor(Math.log10(Math.max(step, 1))));
  return `${(nanoseconds / 1000 ** power).toFixed(digits)} ${["ns", "µs", "ms", "s"][power]}`;
};

/** @type {(bytes: number) => string} */
const formatBytes = (bytes) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
};

/**
 * The position in a row's numbers of the last entry that starts by `time`, or else of the first.
 * @type {(row: Row, time: number) => number}
 */
const entryAt = ({ numbers, stride }, time) => {
  let [low, high] = [0, numbers.length / stride];
  while (high - low > 1) {
    const middle = (low + high) >>> 1;
    if (numbers[middle * stride] <= time) low = middle;
    else high = middle;
  }
  return low * stride;
};

