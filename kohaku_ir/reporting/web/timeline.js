function setUpTimeline() {
  const COLOURS = { GEMM: "#c26a00", RUN: "#7c3aed", FILL: "#60a5fa", read: "#2563eb", DRAIN: "#22b35c",
    write: "#15803d", move: "#0d9488", stage: "#db2777", kick: "#9d174d" };
  const LEFT = 124, BAND = 20, TOP = 3 * BAND + 4, ROW = 13, SHORTEST = 20, canvas = $("timeline");
  const total = Math.max(run.total, SHORTEST), stretches = [];
  for (const { layer, start, end } of program.calls) {
    if (stretches.at(-1)?.name === layer) stretches.at(-1).end = end;
    else stretches.push({ name: layer, start, end });
  }
  let spans = [], from = 0, to = total, width = 0;
  const xOf = (cycle) => LEFT + ((clamp(cycle, from, to) - from) / (to - from)) * (width - LEFT);
  const cycleAt = (x) => from + ((clamp(x, LEFT, width) - LEFT) / (width - LEFT)) * (to - from);
  const callAt = (cycle) => program.calls.findIndex(({ end }) => cycle < end);
  const xIn = (event) => event.clientX - canvas.getBoundingClientRect().left;

  function drawLane(pen, flat, kind, y) {
    // The busy share of each pixel, so that many short spans do not pass for a solid one.
    const cover = new Float32Array(width + 1);
    for (let at = 0; at < flat.length; at += 3) {
      const left = xOf(flat[at]), right = xOf(flat[at + 1]), density = flat[at + 2] / (flat[at + 1] - flat[at] || 1);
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

  function drawBand(pen, title, items, y, picked) {
    label(pen, title, LEFT - 6, y + BAND / 2, "right");
    items.forEach((item, at) => {
      const left = xOf(item.start), wide = xOf(item.end) - left;
      if (!wide) return;
      rectangle(pen, picked(item, at) ? ["#bfdbfe", "#dbeafe"][at % 2] : ["#f1f3f5", RULE][at % 2], left, y, wide, BAND - 1);
      const text = wide > 20 && [item.name, item.name.split(".").slice(-2).join(".")].find(
        (each) => pen.measureText(each).width < wide - 6,
      );
      if (text) label(pen, text, left + 3, y + BAND / 2, "left", INK);
    });
  }

  function draw(selection) {
    let pen;
    [pen, width] = surface(canvas, TOP + ROW * run.lanes.length + 2);
    const rough = (to - from) / Math.max(2, width / 160), unit = 10 ** Math.floor(Math.log10(Math.max(1, rough)));
    const tick = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    label(pen, "cycle", LEFT - 6, 9, "right");
    for (let cycle = Math.ceil(from / tick) * tick; cycle < to; cycle += tick) {
      const text = number(cycle);
      if (xOf(cycle) + 3 + pen.measureText(text).width < width) label(pen, text, xOf(cycle) + 3, 9);
      rectangle(pen, FAINT, xOf(cycle), 2, 1, 14);
    }
    drawBand(pen, "layer", stretches, BAND, ({ name }) => isWithin(name, address.get("layer")));
    drawBand(pen, "fusions", program.calls, 2 * BAND, isPicked);
    run.lanes.forEach((lane, at) => {
      const y = TOP + at * ROW;
      if (lane.resource !== run.lanes[at - 1]?.resource) {
        label(pen, lane.resource, 0, y + ROW / 2, "left", INK);
        rectangle(pen, RULE, 0, y, width, 1);
      }
      label(pen, lane.kind, LEFT - 6, y + ROW / 2, "right");
      drawLane(pen, spans[at] ?? [], lane.kind, y);
    });
    if (selection) rectangle(pen, `${ACCENT}33`, selection[0], 0, selection[1] - selection[0], canvas.height);
  }

  function within(start, end) {
    const length = clamp(Math.round(end - start), SHORTEST, total), first = clamp(Math.round(start), 0, total - length);
    return [first, first + length];
  }

  function go(start, end, gesture = "time") {
    const [first, last] = within(start, end);
    address.change({ time: last - first === total ? null : `${first}_${last}` }, gesture);
  }

  const pan = (share) => go(from + share * (to - from), to + share * (to - from));
  const zoom = (factor, pivot = (from + to) / 2) => go(pivot - (pivot - from) / factor, pivot + (to - pivot) / factor);
  const whole = () => go(0, total, null);
  const selects = (first) => first.offsetY < TOP || first.shiftKey || to - from === total;

  function openCall(cycle) {
    const at = callAt(cycle);
    if (at >= 0) showInProfile(program.calls[at].layer, at);
  }

  onDrag(
    canvas,
    (first, event, x) => (selects(first) ? draw([xIn(first), xIn(event)]) : pan(-x / (width - LEFT))),
    (first, event, moved) => {
      const ends = [first, event].map((each) => cycleAt(xIn(each))).sort((a, b) => a - b), at = callAt(ends[0]);
      if (moved && selects(first)) (go(...ends, null), draw());
      else if (!moved && at >= 0 && first.offsetX >= LEFT && first.offsetY >= BAND && first.offsetY < TOP) {
        pick(program.calls[at].layer, first.offsetY < 2 * BAND ? null : at, false);
      }
    },
  );
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(1.5 ** clamp(-event.deltaY / 60, -1, 1), cycleAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / (width - LEFT));
    else return;
    event.preventDefault();
  }, { passive: false });
  onKeys(canvas, {
    ArrowLeft: () => pan(-0.25), ArrowRight: () => pan(0.25), "+": () => zoom(2), "=": () => zoom(2),
    "-": () => zoom(0.5), 0: whole, Enter: () => openCall((from + to) / 2),
  });
  explainOnHover(canvas, (x, y) => {
    const cycle = cycleAt(x), lane = run.lanes[Math.floor((y - TOP) / ROW)], call = program.calls[callAt(cycle)];
    const about = call && `${call.name}\n${number(call.end - call.start)} cycles, limited by ${call.fusions[0].limit}`;
    return x < LEFT ? [] : [call?.layer, about, `${lane ? `${lane.resource} ${lane.kind}, ` : ""}cycle ${number(cycle)}`];
  });
  $("time-in").onclick = () => zoom(2);
  $("time-out").onclick = () => zoom(0.5);
  $("earlier").onclick = () => pan(-0.5);
  $("later").onclick = () => pan(0.5);
  $("whole").onclick = whole;
  window.addEventListener("resize", () => draw());
  address.watch(["time", "layer", "call"], () => {
    [from, to] = within(...(address.numbers("time", 2) ?? [0, total]));
    $("window").textContent = `Cycles ${number(from)} to ${number(to)}`;
    draw();
  });
  load(canvas, run.spans, (all) => ((spans = all), draw()));
}
