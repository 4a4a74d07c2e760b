// Drawing. The origin is a row's top left corner, and one pass over its visible entries does it.

/** @type {[string, string][]} */
const COLOURS = [
  ["kernel", "#1b7f5c"],
  ["to device", "#1f6fc5"],
  ["from device", "#c8590f"],
  ["other copy, fill", "#8a6d00"],
  ["allocate, free", "#b8367f"],
  ["start, load", "#6f7787"],
  ["target", "#33415e"],
  ["data construct", "#7a5cc0"],
];
const FAINT = "#566074";
const LINE = "#e3e7ee";
/** An event with fewer pixels than this is summed into columns. */
const NARROW = 3;

/** @typedef {CanvasRenderingContext2D} Pen */

/** @type {(pen: Pen, text: string, x: number, y: number, room: number) => void} */
const paintText = (pen, text, x, y, room) => {
  pen.save();
  pen.beginPath();
  pen.rect(x, y - 10, room, 20);
  pen.clip();
  pen.fillText(text.slice(0, room / 3), x, y);
  pen.restore();
};

/** @type {(pen: Pen, view: View, height: number) => void} */
const paintAxis = (pen, { from, to, width }, height) => {
  const rough = Math.max(((to - from) * 110) / width, 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * ([1, 2, 5].find((factor) => factor * decade >= rough) ?? 10);
  for (let time = Math.ceil(from / step) * step; time < to; time += step) {
    const x = Math.round(((time - from) * width) / (to - from));
    pen.fillStyle = LINE;
    pen.fillRect(x, 0, 1, height);
    pen.fillStyle = FAINT;
    pen.fillText(formatTime(time, to, step), x + 4, 9);
  }
};

/** @type {(pen: Pen, view: View, row: Row) => void} */
const paintTrack = (pen, { from, to, width }, row) => {
  const { numbers } = row;
  const [scale, height] = [width / (to - from), row.height - 4];
  const shares = new Float64Array((width + 1) * COLOURS.length);
  for (let at = entryAt(row, from); at < numbers.length && numbers[at] <= to; at += 4) {
    const left = Math.max((numbers[at] - from) * scale, 0);
    const right = Math.min((numbers[at] + numbers[at + 1] - from) * scale, width);
    const { text, colour } = page.labels[numbers[at + 2]];
    if (right - left < NARROW) {
      for (let x = Math.floor(left); x < right; x++)
        shares[x * COLOURS.length + colour] += Math.min(right, x + 1) - Math.max(left, x);
      continue;
    }
    pen.fillStyle = COLOURS[colour][1];
    pen.fillRect(left, 2, right - left - 0.5, height);
    pen.fillStyle = "#fff";
    if (right - left > 36) paintText(pen, text, left + 4, row.height / 2, right - left - 8);
  }
  for (let x = 0; x < width; x++) {
    const column = shares.subarray(x * COLOURS.length, (x + 1) * COLOURS.length);
    const total = column.reduce((sum, share) => sum + share);
    // The briefest event still leaves a mark.
    const pixels = Math.max(total * height, 3) / total;
    let bottom = 2 + height;
    column.forEach((share, colour) => {
      if (share === 0) return;
      pen.fillStyle = COLOURS[colour][1];
      pen.fillRect(x, (bottom -= share * pixels), 1, share * pixels);
    });
  }
};

/**
 * Each column shows its highest level in a light shade and its lowest in a dark one.
 * @type {(pen: Pen, view: View, row: Row) => void}
 */
const paintMemory = (pen, { from, to, width }, row) => {
  const { numbers, height, peak } = row;
  let [at, level] = [entryAt(row, from), 0];
  for (; at < numbers.length && numbers[at] <= from; at += 2) level = numbers[at + 1];
  /** @type {(x: number, bytes: number, colour: string) => void} */
  const bar = (x, bytes, colour) => {
    pen.fillStyle = colour;
    pen.fillRect(x, height - 2, 1, (-(height - 6) * bytes) / peak);
  };
  for (let x = 0; x < width; x++) {
    const end = from + ((x + 1) * (to - from)) / width;
    let [lowest, highest] = [level, level];
    for (; at < numbers.length && numbers[at] < end; at += 2) {
      level = numbers[at + 1];
      lowest = Math.min(lowest, level);
      highest = Math.max(highest, level);
    }
    bar(x, highest, "#cfe0ea");
    bar(x, lowest, "#8fb4cb");
  }
};

