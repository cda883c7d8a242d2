// The kernel cannot hear from a widget while the cell runs, so the tabs switch here.
// Every piece of HTML comes from markup.py, which has escaped what the ranks printed.

const MOST_NAMED_STATES = 8;

function add(parent, tag, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

const shown = new WeakMap();

/** Leaves unchanged content alone, so that a selection in it survives. */
function setHtml(node, html) {
  if (shown.get(node) !== html) {
    shown.set(node, html);
    node.innerHTML = html;
    typeset(node);
  }
}

function setText(node, text) {
  if (node.textContent !== text) {
    node.textContent = text;
  }
}

/** JupyterLab's MathJax is reached through our extension, and other pages' directly. */
function typeset(node) {
  if (node.querySelector(".mathjax_process")) {
    node.dispatchEvent(new CustomEvent("nb_ddp:typeset", { bubbles: true }));
    window.MathJax?.typesetPromise?.([node]);
  }
}

/** Touches only the rows that have changed. Moving a node would drop a selection in it too. */
function drawRows(list, rows, richOutputs) {
  const old = new Map([...list.children].map((node) => [node.dataset.key, node]));
  const wanted = new Set(rows.map(([key]) => key));
  old.forEach((node, key) => wanted.has(key) || node.remove());
  let next = list.firstChild;
  let above = null;
  for (const [key, isRich, content, label, colour, title] of rows) {
    let node = old.get(key);
    if (!node) {
      node = Object.assign(document.createElement("div"), { className: "nb-ddp-row" });
      node.dataset.key = key;
      add(node, "span", "nb-ddp-margin");
      add(node, isRich ? "div" : "pre");
    }
    if (node === next) {
      next = next.nextSibling;
    } else {
      list.insertBefore(node, next);
    }
    const margin = node.firstChild;
    const look = [title === above, title].join();
    if (shown.get(margin) !== look) {
      shown.set(margin, look);
      Object.assign(margin, { hidden: !label, title: title ?? "" });
      margin.dataset.label = title === above ? "" : (label ?? "");
      margin.style.color = colour ?? "";
    }
    above = title;
    setHtml(node.lastChild, isRich ? (richOutputs[content] ?? "") : content);
  }
}

function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}

function render({ model, el }) {
  const root = add(el, "div", "nb-ddp-live tex2jax_ignore mathjax_ignore");
  add(root, "style").textContent = `.${model.get("name")} { display: none; }`;
  const notices = add(root, "div");
  const header = add(root, "div", "nb-ddp-header");
  const strip = add(header, "div", "nb-ddp-strip");
  const bar = add(header, "progress");
  const summary = add(header, "span", "nb-ddp-summary");
  const leave = add(header, "button", "nb-ddp-leave");
  const panel = add(root, "div", "nb-ddp-panel jp-RenderedHTMLCommon");
  const list = add(panel, "div");
  const charts = add(root, "div");
  const shares = add(root, "div");
  const holdups = add(root, "pre", "nb-ddp-holdups");
  leave.textContent = "To background";
  leave.title = "Free the kernel. The run goes on, and its results come in between two cells.";
  // A busy kernel cannot hear a widget. Our extension passes this on, and only it shows the button.
  leave.onclick = () => leave.dispatchEvent(new CustomEvent("nb_ddp:leave", { bubbles: true }));
  strip.role = "tablist";
  strip.ariaLabel = "Output by rank";
  panel.role = "tabpanel";
  panel.tabIndex = 0;
  panel.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys for itself

  let selected = "all";
  let front = null;
  let follows = true;
  let lastTop = 0;

  function select(key) {
    selected = key;
    follows = true;
    drawStatus();
    drawPanel();
  }

  function addTab(key) {
    const tab = add(strip, "button", "nb-ddp-tab");
    tab.role = "tab";
    tab.dataset.key = key;
    tab.dataset.lmSuppressShortcuts = "true";
    tab.onclick = () => {
      select(key);
      tab.focus();
    };
    if (key === "all") {
      tab.textContent = "All";
    } else {
      add(tab, "span", "nb-ddp-dot");
      add(tab, "span").textContent = key;
      add(tab, "span", "nb-ddp-state");
    }
  }

  strip.onkeydown = (event) => {
    const tabs = [...strip.children];
    const at = tabs.indexOf(event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (to !== undefined) {
      const tab = tabs.at(to % tabs.length);
      select(tab.dataset.key);
      tab.focus();
      event.preventDefault();
      event.stopPropagation();
    }
  };

  // Content that grows, as a figure does once it is decoded, is not the user scrolling away.
  panel.onscroll = () => {
    const isAtEnd = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 8;
    follows = isAtEnd || (follows && panel.scrollTop >= lastTop);
    lastTop = panel.scrollTop;
  };

  function follow() {
    const selection = document.getSelection();
    if (follows && (selection.isCollapsed || !panel.contains(selection.anchorNode))) {
      panel.scrollTop = panel.scrollHeight;
      lastTop = panel.scrollTop;
    }
  }
  const growth = new ResizeObserver(follow);
  growth.observe(list);

  function drawStatus() {
    const status = model.get("status");
    while (strip.children.length <= status.ranks.length) {
      addTab(strip.children.length ? String(strip.children.length - 1) : "all");
    }
    strip.classList.toggle("nb-ddp-compact", status.ranks.length > MOST_NAMED_STATES);
    status.ranks.forEach(({ state, detail, colour }, rank) => {
      const tab = strip.children[rank + 1];
      tab.dataset.state = state;
      tab.style.setProperty("--nb-ddp-rank", colour);
      setText(tab.lastChild, state);
      tab.title = tab.ariaLabel = `rank ${rank}: ${detail || state}`;
    });
    for (const tab of strip.children) {
      tab.ariaSelected = String(tab.dataset.key === selected);
      tab.tabIndex = tab.dataset.key === selected ? 0 : -1;
    }
    setHtml(notices, status.notices);
    summary.textContent = `${status.summary} · ${clock(status.seconds)}`;
    leave.hidden = !status.canLeave;
    bar.hidden = status.progress === null;
    bar.value = status.progress ?? 0;
    setHtml(shares, status.shares);
    setText(holdups, status.holdups);
    holdups.hidden = !status.holdups;
    // A rank comes to the front once for each reason. After that, the choice is the user's.
    if (status.front && String(status.front) !== front) {
      front = String(status.front);
      select(String(status.front[0]));
    }
  }

  function drawPanel() {
    const tabs = model.get("tabs");
    const nothing = [["nothing", false, `<i>Rank ${selected} has shown nothing.</i>`]];
    panel.hidden = !tabs.all?.length;
    drawRows(list, tabs[selected] ?? nothing, model.get("rich_outputs"));
    follow();
  }

  const draws = {
    status: drawStatus,
    tabs: drawPanel,
    rich_outputs: drawPanel,
    charts: () => setHtml(charts, model.get("charts")),
    final: () => {
      if (model.get("final")) {
        root.replaceChildren(root.firstChild);
        setHtml(add(root, "div", "jp-RenderedHTMLCommon"), model.get("final"));
      }
    },
  };
  for (const [name, draw] of Object.entries(draws)) {
    model.on(`change:${name}`, draw);
    draw();
  }
  // Without its kernel the widget would say "running" for ever, so the HTML takes over.
  model.on("comm_live_update", () =>
    setTimeout(() =>
      el.closest(".jupyter-widgets-disconnected") ? root.remove() : el.append(root),
    ),
  );
  requestAnimationFrame(() => typeset(root)); // now it is in the page
  return () => growth.disconnect();
}

export default { render };
