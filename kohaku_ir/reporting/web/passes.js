function setUpPasses() {
  const current = () => address.index("pass", steps.length) ?? 0;
  const picture = setUpPicture($("pass-pane"), "graph", showInProfile);
  const buttons = steps.map((step, at) => {
    const made = button(step.name, () => choose(at));
    made.classList.toggle("idle", !("text" in step));
    made.append(element("small", `${number(step.ops)} ops` + ("ms" in step ? `, ${number(step.ms)} ms` : "")));
    return made;
  });

  function choose(at, gesture) {
    address.change({ pass: clamp(at, 0, steps.length - 1), graph: null }, gesture);
    buttons[current()].focus({ preventScroll: true });
    $("code-pane").scrollIntoView({ block: "nearest" });
  }

  function show() {
    const at = current(), step = steps[at], state = steps.slice(0, at + 1).findLast((each) => "text" in each);
    const asDiff = address.get("code") !== "text" && at > 0;
    load($("code"), asDiff ? (step.diff ?? null) : state.text, (text) => {
      const lines = showCode($("code"), text ?? "This pass changed nothing.", asDiff);
      $("lines").textContent = text === null ? "" : `${number(lines)} lines`;
    });
    buttons.forEach((each, index) => press(each, index === at));
    makeTabStop(buttons, buttons[at]);
    scrollWithin($("steps"), buttons[at]);
    press($("show-diff"), asDiff);
    press($("show-text"), !asDiff);
    $("show-diff").hidden = at === 0;
  }

  function showPicture() {
    const at = current(), state = steps.slice(0, at + 1).findLast((each) => "text" in each);
    const hasOps = "near" in state, asOps = hasOps && address.get("draw") === "ops";
    // A pass that changed nothing shows the picture of the last that did, without its marks.
    $("pass-pane").classList.toggle("unchanged", state !== steps[at]);
    picture.show(asOps ? state.near : state.whole, `The module after ${steps[at].name}`);
    $("show-whole").hidden = $("show-ops").hidden = !hasOps;
    press($("show-whole"), !asOps);
    press($("show-ops"), asOps);
  }

  const step = (by) => () => choose(current() + by, "pass");
  $("steps").append(...buttons);
  onKeys($("steps"), {
    ArrowUp: step(-1), ArrowLeft: step(-1), ArrowDown: step(1), ArrowRight: step(1),
    Home: step(-Infinity), End: step(Infinity),
  });
  $("show-diff").onclick = () => address.change({ code: null });
  $("show-text").onclick = () => address.change({ code: "text" });
  $("show-whole").onclick = () => address.change({ draw: null, graph: null });
  $("show-ops").onclick = () => address.change({ draw: "ops", graph: null });
  address.watch(["pass", "code"], show);
  address.watch(["pass", "draw"], showPicture);
}
