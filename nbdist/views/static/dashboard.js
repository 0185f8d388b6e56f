const SIGNS = { running: "▶", waiting: "◷", debugging: "❚❚", done: "✓", raised: "✕", dead: "✕", released: "↩", interrupted: "■" };
const COLUMNS = { time: "for", collectives: "collectives", memory: "memory", device: "GPU memory" };

// Rows are kept and only their text changes, several times a second.
function rankRow() {
  const parts = { rank: h("th", { scope: "row" }), sign: h("span", { "aria-hidden": "true" }), source: h("code") };
  for (const name of ["state", "detail", "place"]) parts[name] = h("span", { class: name });
  for (const name in COLUMNS) parts[name] = h("td", { class: `amount ${name}` });
  const badge = h("span", { class: "badge" }, parts.sign, parts.state);
  const where = h("td", { class: "where" }, parts.place, " ", parts.source);
  const row = h("tr", {}, parts.rank, h("td", {}, badge, " ", parts.detail), where, Object.keys(COLUMNS).map((name) => parts[name]));
  row.show = (values) => {
    for (const name in parts) setText(parts[name], name === "sign" ? (SIGNS[values.state] ?? "○") : values[name]);
    row.dataset.state = values.state;
    where.title = `${values.place} ${values.source}`;
  };
  return row;
}

function dismissPrompt(el) {
  const prompt = el.closest(".jp-OutputArea")?.querySelector(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input");
  if (!prompt) return;
  prompt.value = "";
  prompt.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", keyCode: 13, bubbles: true }));
}

function render({ model, el }) {
  // A second interrupt kills ranks that have not stopped, so a double click counts once.
  const send = (name) => (event) => event.detail < 2 && model.send({ action: name.toLowerCase() });
  const button = (name, title) => h("button", { type: "button", title, onclick: send(name) }, name);
  const phase = h("b", { role: "status" });
  const clock = h("span", { class: "muted" });
  const left = h("span", { class: "left" });
  const timeout = h("input", {
    type: "text",
    size: 6,
    placeholder: "none",
    title: "From the start of the cell: 90, 90s, 5m or 1h. +30s adds to now, and nothing removes it. Enter applies it.",
    onkeydown: (event) => event.key === "Enter" && model.send({ action: "timeout", text: timeout.value }),
  });
  const body = h("tbody");
  const more = h("p", { class: "muted" });
  const problem = h("p", { class: "problem", role: "alert" });
  const stacks = h("div");
  const stacksPart = h("details", { hidden: "" }, h("summary", {}, "Stack snapshot"), stacks);
  const heads = [
    ["rank", "state", "current line"].map((name) => h("th", { scope: "col" }, name)),
    Object.entries(COLUMNS).map(([name, label]) => h("th", { scope: "col", class: `amount ${name}` }, label)),
  ];
  const panel = root("nbdist-dashboard", "Ranks");
  panel.append(
    h("div", { class: "toolbar" }, phase, clock, h("span", { class: "spacer" }), h("label", {}, "Timeout", timeout), left,
      button("Stacks", "Show where every rank is, without disturbing it"),
      button("Interrupt", "Stop the cell. The ranks keep their variables."),
      button("Kill", "Stop the cell, and kill the ranks that do not stop")),
    problem,
    h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, ...heads)), body)),
    more,
    stacksPart,
  );
  el.append(panel);

  let applied;
  return follow(model, {
    snapshot(now) {
      setText(phase, now.phase);
      setText(clock, now.clock);
      setText(left, now.left);
      setText(more, now.more ? `And ${now.more} more ranks.` : "");
      if (now.timeout !== applied) timeout.value = applied = now.timeout;
      while (body.rows.length > now.rows.length) body.lastChild.remove();
      now.rows.forEach((values, index) => (body.rows[index] ?? body.appendChild(rankRow())).show(values));
      panel.classList.toggle("with-device", now.rows.some((row) => row.device));
    },
    detail(answer) {
      if (answer.dismiss_prompt) dismissPrompt(el);
      setText(problem, answer.problem ?? "");
      timeout.setAttribute("aria-invalid", Boolean(answer.problem));
      if (answer.html) {
        stacks.innerHTML = answer.html; // from a template that escapes every value
        stacksPart.hidden = false;
        stacksPart.open = true;
      }
    },
  });
}

export default { render };
