$("headlines").append(...(run?.headlines ?? []).map((line) => element("p", line)));
for (const [id, isThere, setUp] of [
  ["profile", program, setUpProfile],
  ["time", program && run, setUpTimeline],
  ["memory", memory.tensors.length, setUpMemory],
  ["passes", true, setUpPasses],
]) {
  if (!isThere) continue;
  const heading = $(id).querySelector("h2");
  $(id).hidden = false;
  // Not a link, since the address holds what is picked.
  document.querySelector("header nav").append(button(heading.textContent, () => {
    heading.scrollIntoView();
    heading.focus();
  }));
  setUp();
}
address.start();
