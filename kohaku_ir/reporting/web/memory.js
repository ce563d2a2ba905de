function setUpMemory() {
  const COLOURS = { activation: "#93c5fd", input: "#86efac", output: "#fdba74", state: "#d8b4fe", constant: "#d1d5db" };
  const PEAK = "#b42318", LEFT = 76, TOP = 40, CURVE = 90, GAP = 22, HEIGHT = 290, canvas = $("map");
  const { calls, tensors } = memory, total = (some) => sum(some, (tensor) => tensor.bytes);
  let shown = [], alive = [], peak = 0, moment = 0, boxes = [], column = 1;
  const aliveAt = (at) => shown.filter(({ first, last }) => first <= at && at <= last);
  const callAt = (x) => clamp(Math.floor((x - LEFT) / column), 0, calls.length - 1);
  const describe = (at) => `call ${number(at + 1)} of ${number(calls.length)}, in ${calls[at]}`;
  const table = setUpTable($("alive"), "tensors", [
    { title: "size", value: (tensor) => tensor.bytes, text: bytes, share: (tensor) => tensor.bytes / alive[moment] },
    { title: "layer", kind: "text", value: (tensor) => tensor.layer },
    { title: "role", kind: "word", value: (tensor) => tensor.role },
    { title: "tensor", kind: "text", value: (tensor) => tensor.name },
  ], "-size", (tensor) => showInProfile(tensor.layer));

  // Each tensor's distance from the foot of the map, which leaves out addresses that nothing shown has.
  function packed() {
    let skipped = 0, end = 0;
    const offsets = new Map(shown.toSorted((a, b) => a.address - b.address).map((tensor) => {
      skipped += Math.max(0, tensor.address - end);
      end = Math.max(end, tensor.address + tensor.bytes);
      return [tensor, tensor.address - skipped];
    }));
    return [offsets, Math.max(1, end - skipped)];
  }

  function draw() {
    const foot = TOP + CURVE + GAP + HEIGHT, [pen, width] = surface(canvas, foot + 22), [offsets, extent] = packed();
    const xOf = (at) => LEFT + at * column, yOf = (offset) => foot - (HEIGHT * offset) / extent;
    column = (width - LEFT - 1) / calls.length;
    alive.forEach((size, at) => {
      const tall = (CURVE * size) / (alive[peak] || 1);
      rectangle(pen, "#9fb3c8", xOf(at), TOP + CURVE - tall, column + 0.5, tall);
    });
    label(pen, bytes(alive[peak]), LEFT - 6, TOP, "right");
    label(pen, "alive", LEFT - 6, TOP + CURVE / 2, "right", INK);
    boxes = shown.map((tensor) => {
      const top = yOf(offsets.get(tensor) + tensor.bytes), tall = Math.max(1.5, yOf(offsets.get(tensor)) - top);
      return [tensor, xOf(tensor.first), top, xOf(tensor.last + 1) - xOf(tensor.first), tall];
    });
    pen.strokeStyle = FAINT;
    pen.lineWidth = 0.5;
    for (const [tensor, ...box] of boxes) {
      rectangle(pen, COLOURS[tensor.role], ...box);
      if (box[3] > 2) pen.strokeRect(...box);
    }
    for (let part = 0; part <= 4; part++) label(pen, bytes((extent * part) / 4), LEFT - 6, yOf((extent * part) / 4), "right");
    Object.keys(COLOURS).filter((role) => shown.some((tensor) => tensor.role === role)).forEach((role, at) => {
      rectangle(pen, COLOURS[role], LEFT + 90 * at, 2, 12, 12);
      label(pen, role, LEFT + 16 + 90 * at, 8);
    });
    for (let at = 0; at < calls.length - 12 / column; at += Math.ceil(44 / column)) {
      label(pen, at + 1, xOf(at + 0.5), foot + 12, "center");
    }
    for (const [at, colour] of [[moment, ACCENT], [peak, PEAK]]) {
      rectangle(pen, colour, xOf(at + 0.5) - 1, TOP - 6, 2, foot - TOP + 6);
    }
    label(pen, "peak", clamp(xOf(peak + 0.5), LEFT + 14, width - 16), TOP - 14, "center", PEAK);
  }

  function show() {
    $("constants").checked = address.get("constants") !== null;
    shown = tensors.filter(({ role }) => $("constants").checked || role !== "constant");
    const changes = new Array(calls.length + 1).fill(0);
    for (const tensor of shown) {
      changes[tensor.first] += tensor.bytes;
      changes[tensor.last + 1] -= tensor.bytes;
    }
    let size = 0;
    alive = calls.map((_, at) => (size += changes[at]));
    peak = alive.reduce((best, each, at) => (each > alive[best] ? at : best), 0);
    moment = address.index("at", calls.length) ?? peak;
    const hidden = total(tensors) - total(shown), now = aliveAt(moment);
    $("peak").textContent = `The peak is ${bytes(alive[peak])}, at ${describe(peak)}.`
      + (hidden ? ` Constants take ${bytes(hidden)} more.` : "");
    const roles = Object.keys(COLOURS).map((role) => [role, total(now.filter((tensor) => tensor.role === role))]);
    $("moment").textContent = `Alive at ${moment === peak ? "the peak" : describe(moment)}: `
      + roles.filter(([, each]) => each).map(([role, each]) => `${bytes(each)} of ${role}s`).join(", ");
    table.show(table.sorted(now), (row, tensor) => row.lastChild.append(element("small", tensor.type)));
    draw();
  }

  const goTo = (at) => address.change({ at: clamp(at, 0, calls.length - 1) }, "at");
  canvas.onclick = (event) => goTo(callAt(event.offsetX));
  onKeys(canvas, {
    ArrowLeft: () => goTo(moment - 1), ArrowRight: () => goTo(moment + 1), Home: () => goTo(0), End: () => goTo(Infinity),
  });
  explainOnHover(canvas, (x, y) => {
    const [tensor] = boxes.find(([, left, top, w, h]) => x >= left && x < left + w && y >= top && y < top + h) || [];
    const place = tensor && `${tensor.name} ${tensor.type}\n${bytes(tensor.bytes)} at 0x${tensor.address.toString(16)}`;
    return x < LEFT ? [] : [`${bytes(alive[callAt(x)])} at ${describe(callAt(x))}`, place];
  });
  $("to-peak").onclick = () => address.change({ at: null });
  $("constants").onchange = () => address.change({ constants: $("constants").checked ? "counted" : null });
  // A browser may put a box back as it was ticked, after the scripts have run.
  $("constants").autocomplete = "off";
  window.addEventListener("resize", draw);
  address.watch(["constants", "at", "tensors"], show);
}
