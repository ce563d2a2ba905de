"use strict";
const $ = (id) => document.getElementById(id);
const { steps, program, run, memory, contents } = JSON.parse($("data").textContent);
const INK = "#1f2933", FAINT = "#4a5565", RULE = "#e4e7eb", ACCENT = "#1d4ed8";
const LINES_IN_A_PAGE = 200, LINE_HEIGHT = 18;

const numbers = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const number = (value) => numbers.format(value);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

function bytes(n) {
  if (n < 1024) return `${Math.round(n)} B`;
  return n < 2 ** 20 ? `${(n / 1024).toFixed(1)} KiB` : `${(n / 2 ** 20).toFixed(1)} MiB`;
}

// Names come from the user's model, so they only ever go in as text.
function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function button(text, action) {
  return Object.assign(element("button", text), { onclick: action });
}

function press(control, pressed) {
  control.setAttribute("aria-pressed", pressed);
}

// `actions` is by key. Every other key, and any with a modifier, is left to the browser.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

// A list is one stop for Tab, and the arrow keys move within it.
function makeTabStop(items, chosen) {
  for (const item of items) item.tabIndex = item === chosen ? 0 : -1;
}

// Scrolls a list to one of its items, and leaves the page where it is.
function scrollWithin(list, item, margin = 0) {
  const outer = list.getBoundingClientRect(), inner = item.getBoundingClientRect();
  if (inner.top < outer.top + margin || inner.bottom > outer.bottom) {
    list.scrollTop += inner.top - outer.top - outer.height / 2;
  }
  if (inner.right < outer.left + 40 || inner.left > outer.right - 40) list.scrollLeft += inner.left - outer.left - 40;
}

async function unpack(item) {
  const text = atob(contents[item]), raw = new Uint8Array(text.length);
  for (let at = 0; at < raw.length; at++) raw[at] = text.charCodeAt(at);
  return new Response(new Blob([raw]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

// Fills `target` from an item of the contents, unless another has been asked for meanwhile.
async function load(target, item, fill) {
  const request = (target.request = {});
  target.setAttribute("aria-busy", true);
  const value = item === null ? null : await unpack(item);
  if (target.request !== request) return;
  fill(value);
  target.removeAttribute("aria-busy");
}

function showCode(target, text, isDiff = false) {
  const kinds = isDiff ? { "+": "added", "-": "removed", "@": "hunk" } : {};
  const lines = text.trimEnd().split("\n"), pages = [];
  for (let at = 0; at < lines.length; at += LINES_IN_A_PAGE) {
    const page = element("div"), some = lines.slice(at, at + LINES_IN_A_PAGE);
    page.style.containIntrinsicHeight = `auto ${some.length * LINE_HEIGHT}px`;
    page.append(...some.map((line) => element("div", line, kinds[line[0]])));
    pages.push(page);
  }
  target.replaceChildren(...pages);
  target.scrollTo(0, 0);
  return lines.length;
}

// A smooth scroll would fall short, since the pages that it passes grow as their lines wrap.
for (const code of document.querySelectorAll(".code")) {
  onKeys(code, { End: () => code.scrollTo(0, code.scrollHeight), Home: () => code.scrollTo(0, 0) });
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

function rectangle(pen, colour, ...box) {
  pen.fillStyle = colour;
  pen.fillRect(...box);
}

function explainOnHover(canvas, describe) {
  const tip = $("tip"), GAP = 14;
  canvas.addEventListener("pointermove", ({ offsetX, offsetY, clientX, clientY }) => {
    tip.textContent = describe(offsetX, offsetY).filter(Boolean).join("\n");
    tip.hidden = !tip.textContent;
    const { clientWidth, clientHeight } = document.documentElement;
    const place = (at, size, room) => `${Math.max(0, at + GAP + size < room ? at + GAP : at - GAP - size)}px`;
    tip.style.left = place(clientX, tip.offsetWidth, clientWidth);
    tip.style.top = place(clientY, tip.offsetHeight, clientHeight);
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  window.addEventListener("scroll", () => (tip.hidden = true));
}

// Calls `move` as the pointer drags from `target`, and then `end`, which is told whether it moved at all.
function onDrag(target, move, end) {
  target.addEventListener("pointerdown", (first) => {
    if (first.button) return;
    const stop = new AbortController(), options = { signal: stop.signal };
    let last = first, moved = false;
    window.addEventListener("pointermove", (event) => {
      moved ||= Math.hypot(event.clientX - first.clientX, event.clientY - first.clientY) > 4;
      if (!moved) return;
      move(first, event, event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    }, options);
    window.addEventListener("pointerup", (event) => (stop.abort(), end(first, event, moved)), options);
    window.addEventListener("pointercancel", () => stop.abort(), options);
  });
}
