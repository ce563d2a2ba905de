// All that the user picks is kept after the URL's "#", and every view is drawn from there.
// So reloading, Back and a copied link all show the same as a click did.
const address = (() => {
  const SETTLING_MS = 150;
  const watchers = [];
  let values = new URLSearchParams(location.hash.slice(1)), lastGesture = null, timer = null;

  function notify() {
    for (const watcher of watchers) {
      const seen = JSON.stringify(watcher.keys.map((key) => values.get(key)));
      if (seen === watcher.seen) continue;
      watcher.seen = seen;
      watcher.show();
    }
  }

  function write(method) {
    clearTimeout(timer);
    timer = null;
    history[method](null, "", `#${values}`);
  }

  function apply(changes) {
    const next = new URLSearchParams(values);
    for (const [key, value] of Object.entries(changes)) value === null ? next.delete(key) : next.set(key, value);
    next.sort();
    return `${next}` === `${values}` ? null : next;
  }

  // Browsers limit how often the URL may change, and a drag would exceed that.
  function rewrite(next) {
    values = next;
    clearTimeout(timer);
    timer = setTimeout(() => write("replaceState"), SETTLING_MS);
  }

  window.addEventListener("popstate", () => {
    clearTimeout(timer);
    [values, lastGesture, timer] = [new URLSearchParams(location.hash.slice(1)), null, null];
    notify();
  });

  return {
    get: (key) => values.get(key),
    // A URL may have been edited, or be that of another report.
    index(key, length) {
      const text = values.get(key);
      return /^\d+$/.test(text) && +text < length ? +text : null;
    },
    numbers(key, count) {
      const found = (values.get(key) ?? "").split("_").map(parseFloat);
      return found.length === count && found.every(Number.isFinite) ? found : null;
    },
    // A null removes its key. Changes in a row that name one `gesture` are one step for Back.
    change(changes, gesture = null) {
      const next = apply(changes);
      if (!next) return;
      if (gesture && gesture === lastGesture) rewrite(next);
      else {
        if (timer) write("replaceState");
        values = next;
        write("pushState");
      }
      lastGesture = gesture;
      notify();
    },
    // For a change that is no step of its own.
    amend(changes) {
      const next = apply(changes);
      if (next) (rewrite(next), notify());
    },
    watch: (keys, show) => watchers.push({ keys, show }),
    start: notify,
  };
})();
