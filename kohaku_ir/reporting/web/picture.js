// Adds to a pane a diagram that pans and zooms. Its scale and centre are in the address under `key`.
function setUpPicture(pane, key, open) {
  const LEGIBLE = 0.7, LARGEST = 4, STEP = 1.4;
  const [tools, frame, keys] = $("picture-parts").content.cloneNode(true).children;
  const tool = (name) => tools.querySelector(`[data-does=${name}]`);
  pane.querySelector(".bar").append(tools);
  pane.append(frame, keys);
  let svg = null, natural = [1, 1], scale = 1, nodes = [], marks = [], current = null, placed = "";

  const fitting = () => Math.min((frame.offsetWidth - 4) / natural[0], (frame.offsetHeight - 4) / natural[1]);
  const position = () => `${frame.scrollLeft} ${frame.scrollTop}`;
  const middle = (box) => [box.left + box.width / 2, box.top + box.height / 2];
  const frameMiddle = () => {
    const { left, top } = frame.getBoundingClientRect();
    return [left + frame.clientWidth / 2, top + frame.clientHeight / 2];
  };

  // From a point of the window to one of the diagram at its natural size.
  function inDiagram([x, y]) {
    const box = svg.getBoundingClientRect();
    return [(x - box.left) / scale, (y - box.top) / scale];
  }

  const view = (size, centre) => ({ [key]: [+size.toPrecision(4), ...centre.map(Math.round)].join("_") });

  // Where reading begins: at the first change, at a section's first engine, or else at the top.
  function start() {
    const boxes = [...svg.querySelectorAll(".node")].map((node) => node.getBoundingClientRect());
    const highest = boxes.reduce((best, box) => (box.top < best.top ? box : best), boxes[0]);
    const box = (marks[0] ?? svg.querySelector(".start"))?.getBoundingClientRect() ?? highest;
    const [x, y] = box ? inDiagram([middle(box)[0], box.top]) : [0, 0];
    return [x, y + frame.clientHeight / scale / 4];
  }

  function place() {
    if (!svg || frame.hidden) return;
    const chosen = address.numbers(key, 3);
    // A picture is never shrunk until it cannot be read, unless the user asks.
    scale = chosen ? clamp(chosen[0], 0.01, LARGEST) : clamp(fitting(), LEGIBLE, 1);
    svg.style.width = `${natural[0] * scale}px`;
    svg.style.height = `${natural[1] * scale}px`;
    const [x, y] = chosen?.slice(1) ?? start();
    frame.scrollTo(x * scale - frame.clientWidth / 2, y * scale - frame.clientHeight / 2);
    placed = position();
  }

  function zoom(factor, pivot = frameMiddle()) {
    if (!svg) return;
    const next = clamp(scale * factor, Math.min(fitting(), LEGIBLE), LARGEST), fixed = inDiagram(pivot);
    const centre = frameMiddle().map((at, axis) => fixed[axis] + (at - pivot[axis]) / next);
    address.change(view(next, centre), key);
  }

  function fit() {
    if (svg) address.change(view(Math.min(fitting(), LARGEST), natural.map((size) => size / 2)), key);
  }

  function step(among, by) {
    if (!among.length) return;
    current?.classList.remove("current");
    const at = among.indexOf(current);
    current = among.at(at < 0 ? Math.min(by, 0) : (at + by) % among.length);
    current.classList.add("current");
    address.change(view(Math.max(scale, LEGIBLE), inDiagram(middle(current.getBoundingClientRect()))), key);
  }

  function fill(drawn) {
    [svg, nodes, marks, current] = [null, [], [], null];
    if (drawn.svg) {
      svg = new DOMParser().parseFromString(drawn.svg, "image/svg+xml").documentElement;
      natural = [svg.width.baseVal.value, svg.height.baseVal.value];
      // Graphviz gives a node its id as a title, and the ids count up in the order of the text.
      const rank = (title) => +title.textContent.replace(/\D/g, "");
      for (const title of [...svg.querySelectorAll("title")].sort((a, b) => rank(a) - rank(b))) {
        const node = title.parentNode;
        if (node.classList.contains("marked")) marks.push(node);
        if (Object.hasOwn(drawn.links, title.textContent) && nearestModule(drawn.links[title.textContent][0])) {
          node.link = drawn.links[title.textContent];
          node.classList.add("opens");
          nodes.push(node);
        }
        node.classList.toggle("start", node.id === "start");
        node.removeAttribute("id");
        title.remove();
      }
    }
    frame.replaceChildren(svg ?? element("p", drawn.error, "hint"));
    tool("next").hidden = !marks.length;
    place();
  }

  function fillWindow() {
    const isFull = address.get("full") === key;
    if (isFull === pane.classList.contains("full")) return;
    pane.classList.toggle("full", isFull);
    press(tool("fill"), isFull);
    // What is covered must not take the focus.
    for (let inner = pane; inner !== document.body; inner = inner.parentNode) {
      for (const other of inner.parentNode.children) other.inert = isFull && other !== inner;
    }
  }

  const toggleFull = () => address.change({ full: address.get("full") === key ? null : key });
  tool("in").onclick = () => zoom(STEP);
  tool("out").onclick = () => zoom(1 / STEP);
  tool("fit").onclick = fit;
  tool("fill").onclick = toggleFull;
  tool("next").onclick = () => step(marks, 1);
  press(tool("fill"), false);
  onKeys(frame, {
    "+": () => zoom(STEP), "=": () => zoom(STEP), "-": () => zoom(1 / STEP), 0: fit, f: toggleFull,
    n: () => step(nodes, 1), p: () => step(nodes, -1), N: () => step(nodes, 1), P: () => step(nodes, -1),
    Enter: () => current?.link && open(...current.link),
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && address.get("full") === key) toggleFull();
  });
  frame.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(STEP ** clamp(-event.deltaY / 60, -1, 1), [event.clientX, event.clientY]);
  }, { passive: false });
  frame.addEventListener("scroll", () => {
    if (svg && !frame.hidden && !frame.ariaBusy && position() !== placed) {
      placed = position();
      address.amend((frame.scrolledTo = view(scale, inDiagram(frameMiddle()))));
    }
  });
  onDrag(
    frame,
    // The browser itself drags scroll bars, and pans under a finger.
    (first, _, x, y) => first.pointerType !== "touch" && svg?.contains(first.target) && frame.scrollBy(-x, -y),
    (first, _, moved) => {
      const link = first.target.closest(".opens")?.link;
      if (link && !moved) open(...link);
    },
  );
  new ResizeObserver(() => frame.ariaBusy || place()).observe(frame, { box: "border-box" });
  address.watch(["full"], fillWindow);
  address.watch([key], () => {
    // To place it where it has just scrolled would cut short a smooth scroll.
    if (frame.scrolledTo?.[key] !== address.get(key)) place();
    frame.scrolledTo = null;
  });

  let shown = null;
  return {
    show(item, name) {
      frame.setAttribute("aria-label", name);
      if (item !== shown) load(frame, (shown = item), fill);
    },
    hide(hidden) {
      frame.hidden = keys.hidden = hidden;
      for (const name of ["in", "out", "fit"]) tool(name).hidden = hidden;
    },
  };
}
