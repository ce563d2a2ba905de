// A table that sorts, and whose rows open. The order is in the address under `key`.
// A column has a `title`, a `value` to sort by and perhaps a `text` for it, a `kind` and a `share` for a bar.
function setUpTable(table, key, columns, firstOrder, open) {
  const headings = columns.map((column) => {
    const heading = element("th", "", column.kind);
    heading.append(button(column.title, () => {
      // Numbers start with the largest. A third click restores the first order.
      const orders = column.kind ? [column.title, `-${column.title}`] : [`-${column.title}`, column.title];
      const next = orders[orders.indexOf(address.get(key) ?? firstOrder) + 1] ?? firstOrder;
      address.change({ [key]: next === firstOrder ? null : next });
      table.parentNode.scrollTop = 0;
    }));
    return heading;
  });
  table.createTHead().insertRow().append(...headings);
  const body = table.createTBody(), byName = new Intl.Collator("en", { numeric: true });

  function focus(row) {
    makeTabStop(body.rows, row);
    row.focus();
  }

  const move = (by) => (event) => focus(body.rows[clamp(event.target.sectionRowIndex + by, 0, body.rows.length - 1)]);
  const click = (event) => event.target.click();
  onKeys(body, {
    ArrowDown: move(1), ArrowUp: move(-1), PageDown: move(10), PageUp: move(-10),
    End: move(Infinity), Home: move(-Infinity), Enter: click, " ": click,
    ArrowRight: (event) => event.target.ariaExpanded === "false" && click(event),
    ArrowLeft: (event) => event.target.ariaExpanded === "true" && click(event),
  });
  body.onclick = (event) => {
    const row = event.target.closest("tr");
    focus(row);
    open(row.item);
    // A row that opens at the foot of the table moves up to show what is in it.
    const opened = body.querySelector(":focus[aria-expanded=true]");
    if (opened?.nextSibling) scrollWithin(table.parentNode, opened.nextSibling.nextSibling ?? opened.nextSibling);
  };

  function order() {
    const text = address.get(key) ?? firstOrder ?? "", sign = text.startsWith("-") ? -1 : 1;
    return [columns.find(({ title }) => title === text.replace(/^-/, "")), sign];
  }

  return {
    sorted(items) {
      const [column, sign] = order();
      const compare = column?.kind ? byName.compare : (a, b) => a - b;
      return column ? items.toSorted((a, b) => sign * compare(column.value(a), column.value(b))) : items;
    },
    // `mark` sets what else an item's row needs.
    show(items, mark = () => {}) {
      const [sortedBy, sign] = order(), focused = body.contains(document.activeElement) && document.activeElement.item;
      headings.forEach((heading, at) => {
        heading.ariaSort = columns[at] !== sortedBy ? null : sign < 0 ? "descending" : "ascending";
      });
      const rows = document.createDocumentFragment();
      for (const item of items) {
        const row = Object.assign(rows.appendChild(element("tr")), { item });
        for (const { value, text = String, kind, share } of columns) {
          const cell = row.appendChild(element("td", "", share ? "share" : kind));
          // A long name breaks after its dots.
          const words = kind === "text" ? value(item).split(/(?<=\.)/) : [text(value(item))];
          cell.append(...words.flatMap((word, at) => (at ? [element("wbr"), word] : [word])));
          if (share) cell.style.setProperty("--share", percent(share(item)));
        }
        mark(row, item);
      }
      body.replaceChildren(rows);
      const kept = [...body.rows].find((row) => row.item === focused);
      const selected = body.querySelector("[aria-selected=true]");
      makeTabStop(body.rows, kept ?? selected ?? body.rows[0]);
      if (kept) kept.focus({ preventScroll: true });
      else if (selected) scrollWithin(table.parentNode, selected, headings[0].offsetHeight);
    },
  };
}
