// What is picked: a layer or a module under "layer", and perhaps one of its calls under "call".
const layerNamed = new Map(program?.layers.map((layer) => [layer.name, Object.assign(layer, { fusions: [] })]));
program?.calls.reduce((start, call, at) => {
  call.fusions.forEach((fusion, place) => Object.assign(fusion, { call: at, isJoined: place > 0 }));
  layerNamed.get(call.layer).fusions.push(...call.fusions);
  const name = call.fusions.map((fusion) => fusion.name).join(" + ");
  return Object.assign(call, { name, start, end: start + sum(call.fusions, (fusion) => fusion.cycles ?? 0) }).end;
}, 0);

const moduleNames = new Set(program?.layers.flatMap(({ modules }) => modules));
const pickedCall = () => address.index("call", program.calls.length);
const isWithin = (layer, module) => layerNamed.get(layer).modules.includes(module);

function isPicked(call, at) {
  return pickedCall() === null ? isWithin(call.layer, address.get("layer")) : at === pickedCall();
}

// The timeline follows, unless it is where the pick was made.
function pick(layer, call = null, movesTimeline = true) {
  const calls = program.calls.filter((each, at) => (call === null ? isWithin(each.layer, layer) : at === call));
  const time = run && calls.length ? `${calls[0].start}_${calls.at(-1).end}` : null;
  const full = address.get("full") === "view" ? "view" : null;
  address.change({ layer, call, view: null, full, ...(movesTimeline && { time }) });
}

// A layer that was fused into another gives way to the nearest module around it that has calls, if any has.
function nearestModule(layer) {
  const [, path, part = ""] = layer.match(/^(.*?)(\.grad| \(update\))?$/s), names = path.split(".");
  return names.map((_, cut) => names.slice(0, names.length - cut).join(".") + part).find((name) => moduleNames.has(name));
}

// From another part of the page. An earlier pass may have numbered the calls otherwise.
function showInProfile(layer, call = null) {
  pick(nearestModule(layer), program.calls[call]?.layer === layer ? call : null);
  $("profile").scrollIntoView();
  $("layers").querySelector("tbody [tabindex='0']").focus({ preventScroll: true });
}

function profileColumns() {
  const name = { title: "layer", kind: "text", value: (row) => row.name };
  if (!run) return [name];
  const longest = program.layers.reduce((most, { cycles }) => Math.max(most, cycles), 1);
  return [
    name,
    { title: "cycles", value: (row) => row.cycles, text: number, share: (row) => row.cycles / longest },
    { title: "of run", value: (row) => row.cycles / Math.max(1, run.total), text: percent },
    { title: "bound", value: (row) => row.bound, text: number },
    { title: "limit", kind: "word", value: (row) => row.limit },
    { title: "words", value: (row) => row.words, text: number },
    { title: "of peak", value: (row) => row.macs / Math.max(1, runningTime(row) * run.peak_macs), text: percent },
  ];
}

// A fusion of a group is charged a share of the time, but runs for all of it.
function runningTime(row) {
  const call = program.calls[row.call];
  return call ? call.end - call.start : row.cycles;
}

function setUpProfile() {
  const pane = $("layer-pane"), pictures = new Map(program.pictures);
  const picture = setUpPicture(pane, "view", (layer, call) => pick(layer, call));
  const table = setUpTable($("layers"), "sort", profileColumns(), null, (row) => {
    if (row.fusions) return pick(address.get("layer") === row.name ? null : row.name);
    const layer = program.calls[row.call].layer;
    // The rows that are open stay open, so that none moves under the pointer.
    pick(isWithin(layer, address.get("layer")) ? address.get("layer") : layer, row.call);
    pane.scrollIntoView({ block: "nearest" });
  });

  function showTable() {
    const call = pickedCall(), name = address.get("layer");
    // A module that does no work of its own opens all the layers within it.
    const isChosen = (layer) => (layerNamed.has(name) ? layer.name === name : layer.modules.includes(name));
    const isOpen = (layer) => isChosen(layer) || layer.name === program.calls[call]?.layer;
    const rows = table.sorted(program.layers).flatMap((layer) => {
      // The fusions of a group stay together.
      const calls = new Set(isOpen(layer) ? table.sorted(layer.fusions).map((fusion) => fusion.call) : []);
      return [layer, ...[...calls].flatMap((at) => program.calls[at].fusions)];
    });
    table.show(rows, (row, item) => {
      row.ariaLevel = item.fusions ? 1 : 2;
      row.ariaSelected = item.fusions ? call === null && isOpen(item) : item.call === call;
      if (item.fusions) row.ariaExpanded = isOpen(item);
      if (item.isJoined) row.cells[0].prepend("+ ");
      if (item.schedule) row.cells[0].append(element("small", item.schedule));
    });
  }

  function showPicture() {
    const call = program.calls[pickedCall()], name = call?.layer ?? address.get("layer");
    const modules = program.layers.find((layer) => layer.modules.includes(name))?.modules ?? [];
    const trail = modules.slice(0, modules.indexOf(name) + 1), section = program.sections[call?.section];
    // Each module is named without what the one before it has said.
    const crumbs = trail.map((module, at) => {
      const outer = trail[at - 1]?.replace(/(\.grad| \(update\))$/, "");
      return [module.startsWith(`${outer}.`) ? module.slice(outer.length + 1) : module, module];
    });
    crumbs.unshift(["All layers", null]);
    if (section) crumbs.push([`${section.name}, ${call.name}`]);
    const hadFocus = $("trail").contains(document.activeElement), [last] = crumbs.pop();
    const links = crumbs.flatMap(([text, module]) => [button(text, () => pick(module)), "›"]);
    $("trail").replaceChildren(...links, element("b", last));

    const asText = Boolean(section) && address.get("section") === "text";
    $("section-text").hidden = !section;
    $("section-code").hidden = !asText;
    press($("section-text"), asText);
    picture.hide(asText);
    if (asText) load($("section-code"), section.text, (text) => showCode($("section-code"), text));
    const item = section?.picture ?? pictures.get(trail.findLast((module) => pictures.has(module))) ?? program.whole;
    picture.show(item, section ? `The choreography of ${call.name}` : `A diagram of ${trail.at(-1) ?? "all layers"}`);
    if (hadFocus) pane.querySelector(".picture").focus({ preventScroll: true });
  }

  $("section-text").onclick = () => address.change({ section: address.get("section") ? null : "text" });
  $("about-limits").hidden = !run;
  address.watch(["layer", "call", "sort"], showTable);
  address.watch(["layer", "call", "section"], showPicture);
}
