// Following a session, opening sub-agents in place, and keys. All markup comes from the server.
const $ = (selector, within = document) => within.querySelector(selector);
const runs = $(".runs");
const atEnd = () => innerHeight + scrollY >= document.body.scrollHeight - 80;

// A sub-agent's ids begin with that of the step which holds it, so that none is there twice.
async function load(url, box) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return null;
  const fresh = $(".runs", new DOMParser().parseFromString(await response.text(), "text/html"));
  const holder = box.closest("li[id]");
  if (holder) for (const node of fresh.querySelectorAll("[id]")) node.id = `${holder.id}-${node.id}`;
  return fresh;
}

// What the server last sent for each part. One that comes again is left as the reader has it.
const sent = new WeakMap();
const remember = node => sent.set(node, node.outerHTML);

function update(box, fresh) {
  const old = new Map([...box.children].map(node => [sent.get(node), node]));
  const opened = [...box.querySelectorAll("li[id] details[open]")].map(node => {
    const step = node.closest("li[id]");
    return [step.id, [...step.querySelectorAll("details")].indexOf(node)];
  });
  const target = $(".target")?.id, focused = document.activeElement.closest("li[id]")?.id;
  const wanted = [...fresh.children].map(node => old.get(node.outerHTML) ?? (remember(node), node));
  for (const node of [...box.children]) if (!wanted.includes(node)) node.remove();
  wanted.forEach((node, at) => box.children[at] === node || box.insertBefore(node, box.children[at] ?? null));
  for (const [id, at] of opened) $(`#${id}`)?.querySelectorAll("details")[at]?.setAttribute("open", "");
  if (target) $(`#${target}`)?.classList.add("target");
  if (focused && document.activeElement === document.body) $(`#${focused} a`)?.focus({ preventScroll: true });
  box.dataset.live = fresh.dataset.live ?? "";
}

async function follow() {
  const note = $(".live");
  let text = "New events appear here as they come.", lost = false;
  try {
    for (const box of document.querySelectorAll(".runs, .child[open] > .inner")) {
      const fresh = box.dataset.live && !document.hidden && await load(box.dataset.live, box);
      if (!fresh) continue;
      const stick = atEnd() && !$(".request");
      update(box, fresh);
      if (stick) scrollTo(0, document.body.scrollHeight);
    }
  } catch {
    [text, lost] = ["The viewer does not answer. Trying again.", true];
  }
  if (note.textContent !== text) note.textContent = text;
  note.classList.toggle("lost", lost);
  setTimeout(follow, 1000);
}

if (runs) {
  [...runs.children].forEach(remember);
  const target = $(".target");
  addEventListener("load", () => {
    target ? target.scrollIntoView({ block: "center" }) : scrollTo(0, document.body.scrollHeight);
    // So that the arrow keys scroll it, and Tab need not pass the whole conversation first.
    $(".request")?.focus({ preventScroll: true });
  });
  if (runs.dataset.live) setTimeout(follow, 1000);
}

addEventListener("toggle", async ({ target }) => {
  if (!target.matches(".child[open]")) return;
  const inner = $(":scope > .inner", target);
  try {
    const theirs = await load($(":scope > a", target).href, inner);
    inner.replaceChildren();
    update(inner, theirs);
  } catch {
    inner.textContent = "This sub-agent's session could not be loaded.";
  }
}, true);

addEventListener("keydown", event => {
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { KeyJ: 1, KeyK: -1 }[event.code];
  if (step) {
    const stops = [...document.querySelectorAll(".rows a, th a, .group > summary, .run h2 a, .saw")]
      .filter(node => node.offsetParent);
    const at = stops.indexOf(stops.includes(document.activeElement) ? document.activeElement : $(".target .saw"));
    (at < 0 ? stops.find(node => node.getBoundingClientRect().top > 50) : stops[at + step])?.focus();
  } else if (event.key === "Escape") {
    $(".close")?.click();
  } else if (event.key === "/" && $("[type=search]")) {
    event.preventDefault();
    $("[type=search]").focus();
  }
});
