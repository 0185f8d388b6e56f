// Shared by both widgets. Strings among the children become text nodes, never markup.
function h(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

// Leaves equal text alone, so that a selection survives an update.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// The notebook's own shortcuts, such as Enter to edit the cell, must not take our keys.
function root(className, label) {
  const classes = `nbdist nbdist-widget ${className} tex2jax_ignore mathjax_ignore`;
  return h("div", { class: classes, role: "region", "aria-label": label, "data-lm-suppress-shortcuts": "true" });
}

// Calls each handler now and on every change of its trait. Returns the view's clean-up.
function follow(model, handlers) {
  const entries = Object.entries(handlers).map(([trait, handler]) => [`change:${trait}`, () => handler(model.get(trait))]);
  for (const [event, update] of entries) {
    model.on(event, update);
    update();
  }
  return () => entries.forEach(([event, update]) => model.off(event, update));
}

// Sending throws once the kernel has been restarted. Both widgets go by the lack of an answer instead.
function request(model, content) {
  try {
    model.send(content);
  } catch (error) {
    console.warn("nbdist: the kernel cannot be reached", error);
  }
}
