// The zoomable timeline. timeline.py says how its data is packed. Times are in microseconds.

const GUTTER = 92;
const ROW = 19;
const RULER = 20;
const TALLEST = 34 * ROW;
const SHORTEST_VIEW = 0.1;
const MOST_RANKS_UNFOLDED = 2;

async function unpack(packed) {
  const text = atob(packed);
  const deflated = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) deflated[at] = text.charCodeAt(at);
  const inflated = new Response(deflated).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(inflated).arrayBuffer());
  const headerEnd = 4 + new DataView(bytes.buffer).getUint32(0, true);
  const data = JSON.parse(new TextDecoder().decode(bytes.subarray(4, headerEnd)));
  const total = (bytes.length - headerEnd) / 24;
  const columns = Array.from({ length: 6 }, (_, column) => {
    const numbers = new Uint32Array(total);
    for (let plane = 0; plane < 4; plane++) {
      const first = headerEnd + (4 * column + plane) * total;
      for (let at = 0; at < total; at++) numbers[at] |= bytes[first + at] << (8 * plane);
    }
    return numbers;
  });
  let first = 0;
  for (const track of data.groups.flatMap((group) => group.tracks)) {
    const [gap, length, name, about, colour, count] = columns.map((all) => all.subarray(first, first + track.size));
    // `reach` is the latest end so far. Unlike the ends, it never goes back, so it can be searched.
    const [start, end, reach] = Array.from({ length: 3 }, () => new Float64Array(track.size));
    for (let at = 0, ticks = 0, latest = 0; at < track.size; at++) {
      ticks += gap[at];
      start[at] = ticks * data.tickUs;
      end[at] = (ticks + length[at]) * data.tickUs;
      reach[at] = latest = Math.max(latest, end[at]);
    }
    Object.assign(track, { start, end, reach, name, about, colour, count });
    first += track.size;
  }
  return data;
}

function firstReaching(track, time) {
  let [low, high] = [0, track.size];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (track.reach[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

// With digits enough to tell apart two times that differ by `step`, and in the unit that suits `size`.
function spellTime(time, step = time / 100, size = time) {
  const [scale, unit] = size >= 1e6 ? [1e6, "s"] : size >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  const digits = step > 0 ? Math.min(Math.max(Math.ceil(-Math.log10(step / scale) - 1e-9), 0), 9) : 0;
  return `${(time / scale).toFixed(digits)} ${unit}`;
}

class Timeline {
  constructor(holder, data) {
    Object.assign(this, { holder, data, from: 0, to: data.spanUs, matches: null, hits: [], hit: -1, isDue: false });
    for (const name of ["ruler", "slices", "viewport", "range", "found"]) this[name] = holder.querySelector(`.${name}`);
    for (const group of data.groups) group.isOpen = data.groups.length <= MOST_RANKS_UNFOLDED;
    this.readTheme();
    this.layOut();
    this.listen();
  }

  readTheme() {
    const probe = this.range.appendChild(document.createElement("i"));
    const resolve = (name) => {
      probe.style.color = `var(--${name})`;
      return getComputedStyle(probe).color;
    };
    this.palette = this.data.colours.map(resolve);
    this.theme = Object.fromEntries(["ink", "faint", "rule", "page", "on-colour"].map((name) => [name, resolve(name)]));
    this.font = `11.5px ${getComputedStyle(probe).fontFamily}`;
    probe.remove();
  }

  layOut() {
    this.rows = this.data.groups.flatMap((group) => [
      { group },
      ...group.tracks.filter((track) => group.isOpen || !track.isDetail).map((track) => ({ track })),
    ]);
    this.slices.parentElement.style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  get width() {
    return Math.max(this.slices.clientWidth - GUTTER, 1);
  }

  timeAt(x) {
    return this.from + ((x - GUTTER) / this.width) * (this.to - this.from);
  }

  view(from, length) {
    length = Math.min(Math.max(length, SHORTEST_VIEW), this.data.spanUs);
    this.from = Math.min(Math.max(from, 0), this.data.spanUs - length);
    this.to = this.from + length;
    this.redraw();
  }

  zoom(factor, about = (this.from + this.to) / 2) {
    const length = Math.min(Math.max((this.to - this.from) * factor, SHORTEST_VIEW), this.data.spanUs);
    this.view(about - ((about - this.from) / (this.to - this.from)) * length, length);
  }

  pan(pixels) {
    this.view(this.timeAt(GUTTER + pixels), this.to - this.from);
  }

  find(wanted) {
    wanted = wanted.trim().toLowerCase();
    this.matches = wanted ? Uint8Array.from(this.data.texts, (text) => text.toLowerCase().includes(wanted)) : null;
    [this.hits, this.hit] = [[], -1];
    for (const group of wanted ? this.data.groups : []) {
      for (const track of group.tracks.filter((each) => each.noun)) {
        for (let at = 0; at < track.size; at++) if (this.isWanted(track, at)) this.hits.push({ group, track, slice: at });
      }
    }
    this.hits.sort((a, b) => a.track.start[a.slice] - b.track.start[b.slice]);
    for (const button of this.holder.querySelectorAll("[data-step]")) button.hidden = !this.hits.length;
    this.tally = wanted ? this.counted() : "";
    this.found.textContent = this.tally;
    this.redraw();
  }

  // Where slices were merged, the page comes with a count of those that there were.
  counted() {
    const { unmerged, isMerged, groups } = this.data;
    const counts = new Map();
    const add = (noun, count) => counts.set(noun, (counts.get(noun) ?? 0) + count);
    if (!unmerged) this.hits.forEach(({ track }) => add(track.noun, 1));
    else unmerged.forEach(([noun, name, about, count]) => (this.matches[name] || this.matches[about]) && add(noun, count));
    const spelled = (count) => count.toLocaleString("en");
    const parts = Array.from(counts, ([noun, count]) => `${spelled(count)} ${noun}${count === 1 ? "" : "s"}`);
    const total = [...counts.values()].reduce((sum, count) => sum + count, 0);
    const where = groups.length > 1 ? " on the ranks drawn" : "";
    const kinds = parts.length > 1 ? `: ${parts.join(", ")}` : "";
    return `${isMerged && !unmerged ? "at least " : ""}${spelled(total)} found${where}${kinds}`;
  }

  stepThroughHits(step) {
    if (!this.hits.length) return;
    this.hit = (this.hit < 0 && step < 0 ? -1 : this.hit + step) % this.hits.length;
    if (this.hit < 0) this.hit += this.hits.length;
    const { group, track, slice } = this.hits[this.hit];
    group.isOpen ||= track.isDetail;
    const [start, length] = [track.start[slice], track.end[slice] - track.start[slice]];
    const span = Math.min(Math.max(this.to - this.from, length * 1.2), length * 20);
    this.view(start + length / 2 - span / 2, span);
    this.layOut();
    const top = this.rows.findIndex((row) => row.track === track) * ROW;
    this.viewport.scrollTop = Math.min(Math.max(this.viewport.scrollTop, top + ROW - TALLEST), top);
    this.found.textContent = `${(this.hit + 1).toLocaleString("en")} of ${this.tally}`;
    const box = this.slices.getBoundingClientRect();
    const place = { clientX: box.left + this.xOf(start + length / 2), clientY: box.top + top - this.viewport.scrollTop + ROW / 2 };
    // After the scroll, which hides any tip.
    requestAnimationFrame(() => showTip(this.describe({ track, slice }), place));
  }

  xOf(time) {
    return GUTTER + ((time - this.from) / (this.to - this.from)) * this.width;
  }

  isWanted(track, at) {
    return !this.matches || this.matches[track.name[at]] || this.matches[track.about[at]];
  }

  // The row under the pointer, and its slice there or within two pixels. A hit comes before all others, as it is drawn.
  under(event) {
    const row = this.rows[Math.floor((event.offsetY + this.viewport.scrollTop) / ROW)] ?? {};
    const [time, track] = [this.timeAt(event.offsetX), row.track];
    if (!track || event.offsetX < GUTTER) return row;
    const reach = (2 * (this.to - this.from)) / this.width;
    let [slice, nearest] = [undefined, Infinity];
    for (let at = firstReaching(track, time - reach); track.start[at] <= time + reach; at++) {
      const distance = Math.max(track.start[at] - time, time - track.end[at], 0);
      const ranked = this.isWanted(track, at) ? distance : distance + 2 * reach;
      if (distance <= reach && ranked <= nearest) [slice, nearest] = [at, ranked];
    }
    return { track, slice };
  }

  describe({ track, slice }) {
    if (slice === undefined) return "";
    const [name, about] = [this.data.texts[track.name[slice]], this.data.texts[track.about[slice]]];
    const [start, length] = [track.start[slice], track.end[slice] - track.start[slice]];
    const others = track.count[slice] > 1 ? ` and ${(track.count[slice] - 1).toLocaleString("en")} shorter` : "";
    const when = `${spellTime(length)}, from ${spellTime(start, start / 1e4)}`;
    return [name + others, when, about === name ? "" : about].filter(Boolean).join("\n");
  }

  listen() {
    const on = (name, handle) => this.slices.addEventListener(name, handle, { passive: false });
    let draggedFrom = null;
    on("pointerdown", (event) => {
      draggedFrom = event.clientX;
      this.slices.setPointerCapture(event.pointerId);
    });
    on("lostpointercapture", () => (draggedFrom = null));
    on("pointerleave", () => showTip(""));
    on("pointermove", (event) => {
      const under = draggedFrom === null ? this.under(event) : {};
      showTip(this.describe(under), event);
      this.slices.style.cursor = under.group ? "pointer" : "";
      if (draggedFrom === null) return;
      this.pan(draggedFrom - event.clientX);
      draggedFrom = event.clientX;
    });
    on("click", (event) => {
      const { group } = this.under(event);
      if (!group) return;
      group.isOpen = !group.isOpen;
      this.layOut();
    });
    on("dblclick", (event) => {
      const { track, slice } = this.under(event);
      if (slice === undefined) return;
      const length = track.end[slice] - track.start[slice];
      this.view(track.start[slice] - length / 20, length * 1.1);
    });
    on("wheel", (event) => {
      const turn = Math.min(Math.max(event.deltaY, -50), 50);
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(turn / 100), this.timeAt(Math.max(event.offsetX, GUTTER)));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX);
      else return;
      event.preventDefault();
    });
    on("keydown", (event) => {
      const factor = { "+": 0.5, "=": 0.5, w: 0.5, "-": 2, s: 2, 0: Infinity }[event.key];
      const direction = { ArrowLeft: -1, a: -1, ArrowRight: 1, d: 1 }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey || !(factor || direction)) return;
      if (factor) this.zoom(factor);
      else this.pan((direction * this.width) / 5);
      event.preventDefault();
    });
    for (const button of this.holder.querySelectorAll("[data-zoom]")) {
      button.addEventListener("click", () => this.zoom(Number(button.dataset.zoom)));
    }
    for (const button of this.holder.querySelectorAll("[data-step]")) {
      button.addEventListener("click", () => this.stepThroughHits(Number(button.dataset.step)));
    }
    const search = this.holder.querySelector("input");
    search.addEventListener("input", () => this.find(search.value));
    search.addEventListener("keydown", (event) => event.key === "Enter" && this.stepThroughHits(event.shiftKey ? -1 : 1));
    this.viewport.addEventListener("scroll", () => this.redraw());
    new ResizeObserver(() => this.redraw()).observe(this.viewport);
    document.addEventListener("themechange", () => {
      this.readTheme();
      this.redraw();
    });
  }

  redraw() {
    if (this.isDue) return;
    this.isDue = true;
    requestAnimationFrame(() => this.draw());
  }

  pen(canvas, height) {
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    return Object.assign(pen, { font: this.font, textBaseline: "middle" });
  }

  draw() {
    this.isDue = false;
    const height = Math.min(this.rows.length * ROW, TALLEST);
    const pen = this.pen(this.slices, height);
    this.drawRuler(pen, height);
    this.rows.forEach(({ group, track }, at) => {
      const y = at * ROW - this.viewport.scrollTop;
      if (y <= -ROW || y >= height) return;
      if (track) this.drawTrack(pen, track, y);
      if (track && track === this.hits[this.hit]?.track) this.outline(pen, this.hits[this.hit], y);
      pen.fillStyle = this.theme.page;
      if (group) pen.fillRect(0, y, GUTTER + this.width, ROW - 1);
      pen.fillStyle = group ? this.theme.ink : this.theme.faint;
      const arrow = group?.tracks.some((each) => each.isDetail) ? (group.isOpen ? "▾ " : "▸ ") : "";
      pen.fillText(arrow + (group ?? track).title, group ? 4 : 16, y + ROW / 2);
    });
    const step = (this.to - this.from) / 100;
    this.range.textContent = `${spellTime(this.from, step, this.to)} to ${spellTime(this.to, step)}`;
  }

  outline(pen, { track, slice }, y) {
    const [left, right] = [Math.max(this.xOf(track.start[slice]), GUTTER), this.xOf(track.end[slice])];
    Object.assign(pen, { strokeStyle: this.theme.ink, lineWidth: 2 });
    if (right >= GUTTER) pen.strokeRect(left, y + 1, right - left, ROW - 2);
  }

  drawRuler(under, height) {
    const pen = this.pen(this.ruler, RULER);
    const least = ((this.to - this.from) * 100) / this.width;
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
    [pen.fillStyle, under.fillStyle] = [this.theme.faint, this.theme.rule];
    for (let tick = Math.ceil(this.from / step); tick * step <= this.to; tick++) {
      const x = Math.round(this.xOf(tick * step));
      const label = tick ? spellTime(tick * step, step, this.to) : "0";
      if (x + 4 + pen.measureText(label).width < GUTTER + this.width) pen.fillText(label, x + 4, RULER / 2);
      pen.fillRect(x, RULER / 2, 1, RULER / 2);
      under.fillRect(x, 0, 1, height);
    }
  }

  // Slices thinner than two pixels are pooled: a pixel has the colour of its longest, and is as strong as it is full.
  drawTrack(pen, track, y) {
    const { width, from, to } = this;
    const scale = width / (to - from);
    const [filled, longest] = [new Float32Array(width + 2), new Float32Array(width + 2)];
    const [shown, wide] = [new Int32Array(width + 2).fill(-1), []];
    for (let at = firstReaching(track, from); track.start[at] <= to; at++) {
      const left = Math.max((track.start[at] - from) * scale, 0);
      const right = Math.min((track.end[at] - from) * scale, width);
      if (right - left >= 2) wide.push([at, Math.round(left), Math.round(right)]);
      else if (right >= 0) {
        const weight = right - left + 2 * this.isWanted(track, at);
        for (let pixel = Math.floor(left); pixel <= right; pixel++) {
          filled[pixel] += Math.min(right, pixel + 1) - Math.max(left, pixel);
          if (weight >= longest[pixel]) [longest[pixel], shown[pixel]] = [weight, at];
        }
      }
    }
    shown.forEach((at, pixel) => {
      if (at < 0) return;
      const strength = this.matches ? 1 : Math.min(0.3 + 0.7 * filled[pixel], 1);
      pen.globalAlpha = this.isWanted(track, at) ? strength : 0.12;
      pen.fillStyle = this.palette[track.colour[at]];
      pen.fillRect(GUTTER + pixel, y + 1, 1, ROW - 2);
    });
    for (const [at, left, right] of wide) this.drawSlice(pen, track, at, GUTTER + left, right - left, y);
    pen.globalAlpha = 1;
  }

  drawSlice(pen, track, at, x, width, y) {
    pen.globalAlpha = this.isWanted(track, at) ? 1 : 0.12;
    pen.fillStyle = this.palette[track.colour[at]];
    pen.fillRect(x, y + 1, width > 4 ? width - 1 : width, ROW - 2);
    // A slice that begins before this one ends is drawn over it.
    const next = this.xOf(track.start[at + 1]);
    if (next > x && next < x + width) width = next - x;
    if (width < 24) return;
    const isScope = this.data.colours[track.colour[at]] === "scope";
    let name = this.data.texts[track.name[at]].replace(/^aten::|^void /, "");
    const isTooLong = (text) => pen.measureText(text).width > width - 6;
    // The end of a module's path says most.
    while (isScope && name.includes(".") && isTooLong(name)) name = name.slice(name.indexOf(".") + 1);
    if (isTooLong(name)) {
      let kept = Math.floor((name.length * width) / pen.measureText(name).width);
      while (kept > 3 && isTooLong(`${name.slice(0, kept)}…`)) kept--;
      if (kept <= 3) return;
      name = `${name.slice(0, kept)}…`;
    }
    pen.fillStyle = isScope ? this.theme.ink : this.theme["on-colour"];
    pen.fillText(name, x + 3, y + ROW / 2);
  }
}

for (const holder of document.querySelectorAll(".timeline")) {
  unpack(holder.dataset.packed).then((data) => {
    new Timeline(holder, data);
    holder.dataset.ready = "";
  });
}
