// The timeline: its rows, what is on show, and the mouse and keys.

const GUTTER = 230;
const AXIS = 20;
const HEIGHTS = { process: 22, track: 28, memory: 46 };
/** Browsers draw nothing on a canvas that is much taller. */
const MAX_PIXELS = 32000;

const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
/** @type {Row[]} */
const rows = [];
let [first, last, events, bottom] = [Infinity, 0, 0, AXIS];

/** @type {(kind: Row["kind"]) => number} */
const strideOf = (kind) => (kind === "track" ? 4 : 2);

/** The numbers of each track, by its id. In the page they are mixed, each entry after its track's id. */
const numbersOf = new Map(
  page.processes.flatMap((it) => it.tracks).map(({ id, kind }) => [id, { kind, numbers: /** @type {number[]} */ ([]) }]),
);
/** @type {number[]} */
const entries = JSON.parse(byId("entries").textContent ?? "");
for (let at = 0, track; (track = numbersOf.get(entries[at++])); ) {
  for (let left = strideOf(track.kind); left > 0; left--) track.numbers.push(entries[at++]);
}

/** @type {(series: Series) => void} */
const addRow = ({ title, kind, id }) => {
  const [numbers, stride] = [numbersOf.get(id)?.numbers ?? [], strideOf(kind)];
  let peak = 0;
  for (let at = 0, time = 0; at < numbers.length; at += stride) {
    numbers[at] = time += numbers[at];
    peak = Math.max(peak, numbers[at + 1]);
    if (kind !== "track") continue;
    first = Math.min(first, time);
    last = Math.max(last, time + numbers[at + 1], first + 1);
    events++;
  }
  rows.push({ kind, title, numbers, stride, peak, top: bottom, height: HEIGHTS[kind] });
  bottom += HEIGHTS[kind];
};

for (const { title, tracks } of page.processes) {
  addRow({ title, kind: "process", id: -1 });
  tracks.forEach(addRow);
}

/** @type {View} */
const view = { from: first, to: last, width: 1 };

/** @type {() => void} */
const paint = () => {
  const ratio = Math.min(devicePixelRatio, MAX_PIXELS / bottom);
  canvas.style.height = `${bottom}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, bottom * ratio];
  view.width = Math.max(canvas.clientWidth - GUTTER, 1);
  const pen = /** @type {Pen} */ (canvas.getContext("2d"));
  pen.textBaseline = "middle";
  pen.font = "12px system-ui, sans-serif";
  pen.setTransform(ratio, 0, 0, ratio, GUTTER * ratio, 0);
  paintAxis(pen, view, bottom);
  for (const row of rows) {
    pen.setTransform(ratio, 0, 0, ratio, GUTTER * ratio, row.top * ratio);
    pen.fillStyle = row.kind === "process" ? "#eef1f6" : LINE;
    pen.fillRect(-GUTTER, 0, GUTTER + view.width, row.kind === "process" ? row.height : 1);
    pen.fillStyle = "#1c2330";
    const title = row.kind === "memory" ? `${row.title}, peak ${formatBytes(row.peak)}` : row.title;
    paintText(pen, title, 4 - GUTTER, row.height / 2, GUTTER - 8 + (row.kind === "process" ? view.width : 0));
    if (row.kind === "track") paintTrack(pen, view, row);
    if (row.kind === "memory") paintMemory(pen, view, row);
  }
  const length = formatTime(view.to - view.from);
  const part = view.to - view.from < last - first ? `, showing ${length}` : "";
  byId("extent").textContent = `${events.toLocaleString("en")} events in ${formatTime(last - first)}${part}`;
};

let frame = 0;

/** @type {(from: number, length: number) => void} */
const show = (from, length) => {
  view.from = Math.max(first, Math.min(from, last - length));
  view.to = view.from + length;
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(paint);
};

/** @type {(around: number, factor: number) => void} */
const zoom = (around, factor) => {
  const before = view.to - view.from;
  const length = Math.min(Math.max(before * factor, 100), last - first);
  show(around - ((around - view.from) * length) / before, length);
};

/** @type {(pixels: number) => void} */
const move = (pixels) => show(view.from + (pixels * (view.to - view.from)) / view.width, view.to - view.from);

/** @type {(event: MouseEvent) => number} */
const timeOf = ({ offsetX }) => view.from + ((offsetX - GUTTER) * (view.to - view.from)) / view.width;

/** @type {(event: MouseEvent) => string} */
const describe = (event) => {
  const row = rows.findLast(({ top }) => top <= event.offsetY);
  if (!row || row.kind === "process" || event.offsetX < GUTTER) return row?.title ?? "";
  const [time, pixel] = [timeOf(event), (view.to - view.from) / view.width];
  const at = entryAt(row, time + pixel);
  const [start, second, label, bytes] = row.numbers.slice(at, at + row.stride);
  if (start > time + pixel) return "";
  if (row.kind === "memory") return `${formatBytes(second)} allocated`;
  if (start + second < time - pixel) return "";
  const { text, source } = page.labels[label];
  const size = bytes ? `${formatBytes(bytes)} in ` : "";
  const when = `${size}${formatTime(second)}, at ${formatTime(start, start, pixel)}`;
  return [text, source, when].filter(Boolean).map((line) => line.slice(0, 500)).join("\n");
};

/** @type {() => void} */
const startTimeline = () => {
  const tip = byId("tip");
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointerleave = () => (tip.hidden = true);
  canvas.onpointermove = (event) => {
    if (event.buttons) move(-event.movementX);
    tip.textContent = event.buttons ? "" : describe(event);
    tip.hidden = !tip.textContent;
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
  canvas.ondblclick = (event) => zoom(timeOf(event), event.shiftKey ? 5 : 0.2);
  canvas.onwheel = (event) => {
    if (event.ctrlKey || event.metaKey) zoom(timeOf(event), Math.exp(event.deltaY / 200));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX);
    else return;
    event.preventDefault();
  };
  canvas.onkeydown = ({ key }) => {
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[key];
    if (factor) zoom((view.from + view.to) / 2, factor);
    if (key === "ArrowLeft" || key === "ArrowRight") move(key === "ArrowLeft" ? -100 : 100);
  };
  byId("whole").onclick = () => show(first, last - first);
  onresize = paint;
  paint();
};

