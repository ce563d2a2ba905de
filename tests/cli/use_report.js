// Uses the report as a reader would, and leaves what it saw in the title.
const text = (id) => document.getElementById(id).textContent, all = (query) => [...document.querySelectorAll(query)];
const painted = (id) => { const canvas = document.getElementById(id);
  return new Set(new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size; };
const seen = { errors, steps: all("#steps button").map((button) => button.firstChild.textContent), input: text("code") };
all("#steps button")[seen.steps.indexOf("fold-constants") - 1].click();
document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight", bubbles: true }));
seen.removed = all("#code .removed").map((line) => line.textContent);
document.getElementById("show-text").click();
seen.folded = text("code");
seen.hidden = all("section[hidden]").map((section) => section.id);
if (!seen.hidden.length) {
  seen.rows = all("#layers tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent));
  seen.windows = [text("window")];
  const canvas = document.getElementById("timeline"), box = canvas.getBoundingClientRect();
  for (const [type, x] of [["pointerdown", 400], ["pointermove", 500], ["pointerup", 500]])
    canvas.dispatchEvent(new PointerEvent(type, { clientX: box.left + x, clientY: box.top + 50, bubbles: true }));
  seen.windows.push(text("window"));
  seen.tip = text("tip");
  document.getElementById("whole").click();
  seen.windows.push(text("window"));
  seen.colours = [painted("timeline"), painted("map")];
}
addEventListener("load", () => {
  seen.picture = document.querySelector("#diagram img")?.naturalWidth;
  document.title = JSON.stringify(seen);
});
