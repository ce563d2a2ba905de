"use strict";
const $ = (id) => document.getElementById(id);
const { steps, run, memory } = JSON.parse($("data").textContent);
const number = (value) => Math.round(value).toLocaleString("en-US");
const bytes = (n) => (n < 1 << 20 ? `${(n / 1024).toFixed(1)} KiB` : `${(n / 2 ** 20).toFixed(1)} MiB`);
const INK = "#1f2933", FAINT = "#5f6b7a", RULE = "#e4e7eb";

// Names come from the user's model, so they only ever go in as text.
function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function press(button, pressed) {
  button.setAttribute("aria-pressed", pressed);
}

function surface(canvas, height) {
  const width = canvas.clientWidth, scale = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * scale, height * scale];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return [pen, width];
}

function label(pen, text, x, y, align = "left", colour = FAINT) {
  pen.fillStyle = colour;
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

function explainOnHover(canvas, describe) {
  const tip = $("tip");
  canvas.addEventListener("pointermove", (event) => {
    tip.textContent = describe(event.offsetX, event.offsetY) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 14}px`;
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
}

function setUpPasses() {
  let current = 0, wantsDiff = true;
  const buttons = steps.map((step, at) => {
    const button = element("button", step.name, step.text ? "" : "idle");
    button.append(element("small", `${number(step.ops)} ops` + ("ms" in step ? `, ${step.ms} ms` : "")));
    button.onclick = () => show(at);
    return button;
  });

  function show(at) {
    current = Math.max(0, Math.min(at, steps.length - 1));
    const step = steps[current], state = steps.slice(0, current + 1).findLast((each) => each.text);
    const asDiff = wantsDiff && current > 0;
    const kinds = asDiff ? { "+": "added", "-": "removed", "@": "hunk" } : {};
    const lines = asDiff ? step.diff || ["This pass changed nothing."] : state.text;
    $("code").replaceChildren(...lines.map((line) => element("div", line, kinds[line[0]])));
    $("code").scrollTo(0, 0);
    const picture = state.svg ? new Image() : element("p", state.no_svg, "hint");
    if (state.svg) {
      picture.alt = `The module after ${step.name}`;
      picture.src = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(state.svg)}`;
    }
    $("diagram").replaceChildren(picture);
    buttons.forEach((button, index) => press(button, index === current));
    press($("show-diff"), asDiff);
    press($("show-text"), !asDiff);
    $("show-diff").disabled = current === 0;
  }

  function fit(on) {
    $("diagram").classList.toggle("fit", on);
    press($("fit"), on);
    press($("actual"), !on);
  }

  $("steps").append(...buttons);
  $("show-diff").onclick = () => ((wantsDiff = true), show(current));
  $("show-text").onclick = () => ((wantsDiff = false), show(current));
  $("fit").onclick = () => fit(true);
  $("actual").onclick = () => fit(false);
  document.addEventListener("keydown", (event) => {
    const inList = $("steps").contains(event.target);
    const by = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -inList, ArrowDown: +inList }[event.key];
    if (!by || event.altKey || event.target.closest?.(".pane [tabindex]")) return;
    event.preventDefault();
    show(current + by);
    buttons[current].focus();
  });
  fit(true);
  show(0);
}

function setUpTimeline() {
  const COLOURS = { GEMM: "#ea8c00", RUN: "#8b5cf6", FILL: "#60a5fa", read: "#2563eb", DRAIN: "#4ade80",
    write: "#15803d", move: "#0d9488", stage: "#db2777", kick: "#9d174d" };
  const LEFT = 170, TOP = 44, ROW = 13, canvas = $("timeline");
  let from = 0, to = run.total, width = 0, dragFrom = null;
  const xOf = (cycle) => LEFT + ((Math.min(Math.max(cycle, from), to) - from) / (to - from)) * (width - LEFT);
  const cycleAt = (x) => from + (Math.max(0, Math.min(x, width) - LEFT) / (width - LEFT)) * (to - from);

  function drawLane(pen, { spans, kind }, y) {
    // The busy share of each pixel, so that many short spans do not pass for a solid one.
    const cover = new Float32Array(width + 1);
    for (let at = 0; at < spans.length; at += 3) {
      const [left, right] = [xOf(spans[at]), xOf(spans[at + 1])];
      const density = spans[at + 2] / (spans[at + 1] - spans[at] || 1);
      for (let x = Math.floor(left); x < right; x++) {
        cover[x] += density * (Math.min(x + 1, right) - Math.max(x, left));
      }
    }
    pen.fillStyle = COLOURS[kind] || FAINT;
    cover.forEach((share, x) => {
      pen.globalAlpha = Math.min(1, share);
      if (share) pen.fillRect(x, y + 1, 1, ROW - 2);
    });
    pen.globalAlpha = 1;
  }

  function draw(dragTo) {
    let pen;
    [pen, width] = surface(canvas, TOP + ROW * run.lanes.length + 2);
    const rough = (to - from) / Math.max(2, width / 160), unit = 10 ** Math.floor(Math.log10(Math.max(1, rough)));
    const tick = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    for (let cycle = Math.ceil(from / tick) * tick; cycle < to; cycle += tick) {
      label(pen, number(cycle), xOf(cycle) + 3, 8);
      pen.fillRect(xOf(cycle), 2, 1, 14);
    }
    run.layers.forEach(({ cells, start, end }, at) => {
      const [left, right] = [xOf(start), xOf(end)];
      pen.fillStyle = at % 2 ? "#e4e7eb" : "#f1f3f5";
      pen.fillRect(left, 20, right - left, 20);
      if (pen.measureText(cells[0]).width < right - left - 6) label(pen, cells[0], left + 3, 30, "left", INK);
    });
    run.lanes.forEach((lane, at) => {
      const y = TOP + at * ROW;
      if (lane.resource !== run.lanes[at - 1]?.resource) {
        label(pen, lane.resource, 0, y + ROW / 2, "left", INK);
        pen.fillStyle = RULE;
        pen.fillRect(0, y, width, 1);
      }
      label(pen, lane.kind, LEFT - 6, y + ROW / 2, "right");
      drawLane(pen, lane, y);
    });
    if (dragTo !== undefined) {
      pen.fillStyle = "#2563eb33";
      pen.fillRect(dragFrom, 0, dragTo - dragFrom, canvas.height);
    }
    $("window").textContent = `Cycles ${number(from)} to ${number(to)}`;
  }

  function zoom(start, end) {
    [from, to] = [start, Math.max(end, start + 10)];
    draw();
  }

  canvas.onpointerdown = (event) => (dragFrom = event.offsetX);
  canvas.onpointermove = (event) => dragFrom !== null && draw(event.offsetX);
  window.addEventListener("pointerup", (event) => {
    if (dragFrom === null) return;
    const ends = [dragFrom, event.clientX - canvas.getBoundingClientRect().left].sort((a, b) => a - b);
    dragFrom = null;
    ends[1] - ends[0] > 4 ? zoom(...ends.map(cycleAt)) : draw();
  });
  explainOnHover(canvas, (x, y) => {
    const cycle = cycleAt(x), lane = run.lanes[Math.floor((y - TOP) / ROW)];
    const layer = run.layers.find(({ end }) => cycle < end);
    const lines = [layer?.cells[0], lane && `${lane.resource} ${lane.kind}`, `cycle ${number(cycle)}`];
    return x >= LEFT && lines.filter(Boolean).join("\n");
  });
  $("whole").onclick = () => zoom(0, run.total);
  window.addEventListener("resize", () => draw());
  zoom(0, run.total);
  return zoom;
}

function setUpLayers(zoom) {
  const longest = run.layers.reduce((most, { start, end }) => Math.max(most, end - start), 1);
  $("layers").createTHead().insertRow().append(...run.headings.map((text) => element("th", text)));
  const body = $("layers").createTBody();
  for (const { cells, start, end } of run.layers) {
    const row = body.insertRow();
    row.append(...cells.map((text) => element("td", text)));
    row.style.setProperty("--share", `${(100 * (end - start)) / longest}%`);
    row.tabIndex = 0;
    row.onclick = () => (zoom(start, end), $("time").scrollIntoView({ block: "nearest" }));
    row.onkeydown = (event) => event.key === "Enter" && row.click();
  }
}

function setUpMemory() {
  const COLOURS = { activation: "#93c5fd", input: "#86efac", output: "#fdba74", constant: "#d1d5db" };
  const GIVEN = ["input", "constant"];
  const LEFT = 80, TOP = 24, HEIGHT = 340, canvas = $("map");
  const total = (tensors) => tensors.reduce((sum, tensor) => sum + tensor.bytes, 0);
  let boxes = [], column = 1;

  function draw() {
    const [pen, width] = surface(canvas, TOP + HEIGHT + 24);
    const shown = memory.tensors.filter(({ role }) => $("constants").checked || !GIVEN.includes(role));
    const low = shown.reduce((least, tensor) => Math.min(least, tensor.address), Infinity);
    const high = shown.reduce((most, tensor) => Math.max(most, tensor.address + tensor.bytes), low + 1);
    const yOf = (address) => TOP + HEIGHT * (1 - (address - low) / (high - low));
    column = (width - LEFT - 1) / memory.calls.length;
    boxes = shown.map((tensor) => {
      const top = yOf(tensor.address + tensor.bytes), tall = Math.max(2, yOf(tensor.address) - top);
      return [tensor, LEFT + tensor.first * column, top, (tensor.last + 1 - tensor.first) * column, tall];
    });
    pen.strokeStyle = FAINT;
    pen.lineWidth = 0.5;
    for (const [tensor, ...box] of boxes) {
      pen.fillStyle = COLOURS[tensor.role];
      pen.fillRect(...box);
      pen.strokeRect(...box);
    }
    for (let part = 0; part <= 4; part++) {
      const address = low + ((high - low) * part) / 4;
      label(pen, bytes(address), LEFT - 6, yOf(address), "right");
    }
    Object.entries(COLOURS).forEach(([role, colour], at) => {
      label(pen, role, LEFT + 16 + 100 * at, 8);
      pen.fillStyle = colour;
      pen.fillRect(LEFT + 100 * at, 2, 12, 12);
    });
    for (let at = 0; at < memory.calls.length; at += Math.ceil(40 / column)) {
      label(pen, at + 1, LEFT + (at + 0.5) * column, TOP + HEIGHT + 12, "center");
    }
    $("footprint").textContent = `(${bytes(total(shown))} of tensors within ${bytes(high - low)} of DRAM)`;
  }

  explainOnHover(canvas, (x, y) => {
    const [tensor] = boxes.find(([, left, top, w, h]) => x >= left && x < left + w && y >= top && y < top + h) || [];
    const place = tensor && `${tensor.name}\n${bytes(tensor.bytes)} at 0x${tensor.address.toString(16)}`;
    return [memory.calls[Math.floor((x - LEFT) / column)], place].filter(Boolean).join("\n");
  });
  $("constants").checked = memory.tensors.every(({ role }) => GIVEN.includes(role));
  $("constants").onchange = draw;
  window.addEventListener("resize", draw);
  draw();
}

setUpPasses();
if (run) {
  $("headline").textContent = run.headline;
  $("cycles").hidden = $("time").hidden = false;
  setUpLayers(setUpTimeline());
}
if (memory.tensors.length) {
  $("memory").hidden = false;
  setUpMemory();
}
