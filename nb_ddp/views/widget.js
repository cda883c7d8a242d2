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
  }
}

function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}

function render({ model, el }) {
  const root = add(el, "div", "nb-ddp-live");
  const notices = add(root, "div");
  const header = add(root, "div", "nb-ddp-header");
  const strip = add(header, "div", "nb-ddp-strip");
  const bar = add(header, "progress");
  const summary = add(header, "span", "nb-ddp-summary");
  const panel = add(root, "div", "nb-ddp-panel jp-RenderedHTMLCommon");
  const charts = add(root, "div");
  const holdups = add(root, "pre", "nb-ddp-holdups");
  strip.role = "tablist";
  strip.ariaLabel = "Output by rank";
  panel.role = "tabpanel";
  panel.tabIndex = 0;
  panel.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys for itself

  let selected = "all";
  let front = null;
  let follows = true;
  const richNodes = new Map();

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

  panel.onscroll = () => {
    follows = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 8;
  };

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
      tab.lastChild.textContent = state;
      tab.title = tab.ariaLabel = `rank ${rank}: ${detail || state}`;
    });
    for (const tab of strip.children) {
      tab.ariaSelected = String(tab.dataset.key === selected);
      tab.tabIndex = tab.dataset.key === selected ? 0 : -1;
    }
    setHtml(notices, status.notices);
    summary.textContent = `${status.summary} · ${clock(status.seconds)}`;
    bar.hidden = status.progress === null;
    bar.value = status.progress ?? 0;
    if (holdups.textContent !== status.holdups) {
      holdups.textContent = status.holdups;
    }
    holdups.hidden = !status.holdups;
    // A rank comes to the front once for each reason. After that, the choice is the user's.
    if (status.front && String(status.front) !== front) {
      front = String(status.front);
      select(String(status.front[0]));
    }
  }

  function drawPanel() {
    const tabs = model.get("tabs");
    const richOutputs = model.get("rich_outputs");
    const top = panel.scrollTop;
    panel.hidden = !tabs.all;
    setHtml(panel, tabs[selected] ?? `<i>Rank ${selected} has shown nothing.</i>`);
    // A figure keeps its node from draw to draw, or it would flicker.
    const used = new Set();
    for (const slot of panel.querySelectorAll("[data-rich]")) {
      const key = slot.dataset.rich;
      const node = used.has(key) ? slot : (richNodes.get(key) ?? slot);
      if (node !== slot) {
        slot.replaceWith(node);
      }
      setHtml(node, richOutputs[key] ?? "");
      richNodes.set(key, node);
      used.add(key);
    }
    for (const key of richNodes.keys()) {
      if (!used.has(key)) {
        richNodes.delete(key);
      }
    }
    panel.scrollTop = follows ? panel.scrollHeight : top;
  }

  const draws = {
    status: drawStatus,
    tabs: drawPanel,
    rich_outputs: drawPanel,
    charts: () => setHtml(charts, model.get("charts")),
    final: () => {
      if (model.get("final")) {
        root.className = "jp-RenderedHTMLCommon";
        setHtml(root, model.get("final"));
      }
    },
  };
  for (const [name, draw] of Object.entries(draws)) {
    model.on(`change:${name}`, draw);
    draw();
  }
}

export default { render };
