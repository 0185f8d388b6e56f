const PAGE = 200; // rows in the document at a time: a model may have tens of thousands
const OPEN_AT_FIRST = 24;
const SORTABLE = ["name", "elements", "bytes"];
const AMOUNTS = ["elements", "bytes"];
const REMINDERS_MS = [3000, 10000]; // a request may be lost, and the kernel answers each only once
const SLOW = "No answer yet. The kernel may be busy with a cell, and will answer after it.";
const UNANSWERED = "The kernel has not answered. If it is busy, the answer will still come. If it was restarted, run the cells again.";

function buildTree(snapshot) {
  const layouts = snapshot.layouts.map((layout) => ({ ...layout, text: layout.lines.flat().map((cell) => cell.join("")).join(" ") }));
  const nodes = [];
  for (const [label, above, layout] of snapshot.rows) {
    const parent = nodes[above];
    const node = { ...layouts[layout], label, parent, name: (parent?.name ?? "") + label, children: [], below: 0 };
    node.depth = parent ? parent.depth + 1 : 0;
    parent?.children.push(node);
    for (let each = parent; node.differs && each; each = each.parent) each.below += 1;
    nodes.push(node);
  }
  return nodes;
}

// The way to the first differences, then as much of the top as fits on a screen.
function openAtFirst(nodes) {
  const open = new Set();
  let shown = nodes.filter((node) => !node.parent).length;
  const branches = nodes.filter((node) => node.children.length);
  const toDifferences = branches.filter((node) => node.below && !node.differs);
  for (const node of [...toDifferences, ...branches.filter((node) => !node.tensor).sort((a, b) => a.depth - b.depth)]) {
    const fits = shown + node.children.length <= (node.below ? PAGE / 2 : OPEN_AT_FIRST);
    if (fits && !open.has(node.name) && (!node.parent || open.has(node.parent.name))) {
      open.add(node.name);
      shown += node.children.length;
    }
  }
  return open;
}

const isFlat = (view) => Boolean(view.words.length || view.differences || view.sort);

function visibleNodes(nodes, view) {
  if (!isFlat(view)) {
    const under = (node) => [node, ...(view.open.has(node.name) ? node.children.flatMap(under) : [])];
    return nodes.filter((node) => !node.parent).flatMap(under);
  }
  const matches = (node) => view.words.every((word) => `${node.name} ${node.text}`.toLowerCase().includes(word));
  const found = nodes.filter((node) => (node.differs || !view.differences) && matches(node));
  const byName = new Intl.Collator(undefined, { numeric: true }).compare;
  if (view.sort) found.sort((a, b) => view.direction * (view.sort === "name" ? byName(a.name, b.name) : a[view.sort] - b[view.sort]));
  return found;
}

function render({ model, el }) {
  const view = { words: [], differences: Boolean(model.get("snapshot").differences), sort: "", direction: 1, most: PAGE };
  let nodes = [];
  let columns = [];
  let values = {};

  const status = h("span", { class: "muted", role: "status" });
  const headline = h("b");
  const table = h("table");
  const foot = h("div");
  const problem = h("p", { class: "problem", role: "alert" });
  const timers = [];
  const stopWaiting = () => timers.splice(0).forEach(clearTimeout);
  const ask = (content) => {
    const numbered = { ...content, number: Math.random() };
    const remind = (last) => {
      setText(status, last ? "" : SLOW);
      setText(problem, last ? UNANSWERED : "");
      request(model, numbered);
    };
    stopWaiting();
    for (const delay of REMINDERS_MS) timers.push(setTimeout(remind, delay, delay === REMINDERS_MS.at(-1)));
    setText(problem, "");
    setText(status, "Asking the ranks…");
    request(model, numbered);
  };
  const change = (changes) => {
    Object.assign(view, { most: PAGE }, changes);
    draw();
  };
  // `key` lets the focus return to a button that a redraw has replaced.
  const button = (key, properties, ...children) => h("button", { type: "button", "data-key": key, ...properties }, ...children);

  function head(name) {
    const sorted = view.sort === name;
    const first = name === "name" ? 1 : -1;
    const next = !sorted ? { sort: name, direction: first } : view.direction === first ? { direction: -first } : { sort: "" };
    const label = SORTABLE.includes(name)
      ? button(`sort ${name}`, { class: "plain", title: `Sort by ${name}`, onclick: () => change(next) }, name, sorted ? (view.direction > 0 ? " ↑" : " ↓") : " ↕")
      : name;
    const order = sorted && (view.direction > 0 ? "ascending" : "descending");
    return h("th", { scope: "col", class: AMOUNTS.includes(name) && "amount", "aria-sort": order }, label);
  }

  function nameCell(node) {
    const flat = isFlat(view);
    const open = view.open.has(node.name);
    const toggle = () => {
      view.open[open ? "delete" : "add"](node.name);
      draw();
    };
    const label = flat ? node.name : node.label.replace(/^\./, "");
    const name = !flat && node.children.length
      ? button(`open ${node.name}`, { class: "plain branch", "aria-expanded": String(open), onclick: toggle }, label)
      : h("span", { class: !flat && "leaf" }, label);
    const hidden = !flat && !open && node.below > 0 && ` ${node.below} below`;
    const sign = (node.differs || hidden) && h("b", { class: "unequal", title: "differs between ranks" }, " ≠", hidden);
    const indent = `padding-left: ${flat ? 0 : node.depth * 14}px`;
    return h("th", { scope: "row", rowspan: node.lines.length, title: node.name, style: indent }, name, sign);
  }

  function rowGroup(node, used) {
    const cell = (pieces, name) => h("td", { class: AMOUNTS.includes(name) ? "amount" : name }, pieces.map((piece, index) => (index % 2 ? h("mark", {}, piece) : piece)));
    const rows = node.lines.map((line) => h("tr", {}, used.map((index) => cell(line[index], columns[index]))));
    const showing = values.name === node.name;
    const toggle = () => {
      if (!showing) return ask({ action: "values", name: node.name });
      values = {};
      draw();
    };
    const properties = { class: "plain link", "aria-label": `Values of ${node.name}`, "aria-expanded": String(showing), onclick: toggle };
    rows[0].prepend(nameCell(node));
    rows[0].append(h("td", { rowspan: rows.length }, node.tensor && button(`values ${node.name}`, properties, "values")));
    if (showing) {
      const place = h("td", { colspan: used.length + 2 });
      place.innerHTML = values.html; // from a template that escapes every value
      rows.push(h("tr", {}, place));
    }
    return h("tbody", { class: node.differs && "differs" }, rows);
  }

  function draw() {
    const focused = panel.contains(document.activeElement) && document.activeElement.dataset.key;
    const snapshot = model.get("snapshot");
    const found = visibleNodes(nodes, view);
    const used = [...columns.keys()].filter((index) => snapshot.layouts.some((layout) => layout.lines.some((line) => line[index].join(""))));
    const heads = h("tr", {}, head("name"), used.map((index) => head(columns[index])), h("td"));
    table.replaceChildren(h("thead", {}, heads), ...found.slice(0, view.most).map((node) => rowGroup(node, used)));
    table.hidden = !found.length;
    const notes = [...(nodes.length && !found.length ? ["Nothing matches."] : []), ...snapshot.notes];
    foot.replaceChildren(...notes.map((note) => h("p", { class: "muted" }, note.replaceAll("`", ""))));
    if (found.length > view.most) {
      const rest = (found.length - view.most).toLocaleString("en");
      foot.prepend(button("more", { onclick: () => change({ most: view.most + PAGE }) }, `Show more (${rest} left)`));
    }
    if (focused) [...panel.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused)?.focus({ preventScroll: true });
  }

  const search = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search",
    oninput: () => change({ words: search.value.toLowerCase().split(/\s+/).filter(Boolean) }),
  });
  const only = h("input", { type: "checkbox", checked: view.differences, onchange: () => change({ differences: only.checked }) });
  const refresh = button("refresh", { onclick: () => ask({ action: "refresh" }) });
  const filters = [headline, h("span", { class: "spacer" }), search, h("label", {}, only, "Differences only")];
  const toolbar = h("div", { class: "toolbar" }, refresh, status);
  const panel = root("nbdist-shapes nbdist-inspector", "Shape inspector");
  // The output below holds a static copy for pages without widgets.
  const hideCopy = h("style", {}, `.nbdist-copy.id-${model.get("snapshot").id} { display: none; }`);
  panel.append(hideCopy, toolbar, problem, h("div", { class: "scroll" }, table), foot);
  el.append(panel);

  return follow(model, {
    snapshot(now) {
      panel.classList.toggle("unopened", !now.rows);
      setText(refresh, now.rows ? "Refresh" : "Inspect shapes");
      if (!now.rows) return;
      if (!headline.parentNode) {
        toolbar.prepend(...filters);
        headline.after(status);
      }
      [nodes, columns, values] = [buildTree(now), now.columns, {}];
      view.open ??= openAtFirst(nodes);
      setText(headline, now.headline);
      draw();
    },
    detail(answer) {
      stopWaiting();
      setText(status, "");
      setText(problem, answer.problem ?? "");
      values = answer;
      if (view.open) draw();
    },
  });
}

export default { render };
