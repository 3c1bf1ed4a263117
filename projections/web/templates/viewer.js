// Keeping a page true while it is open, its forms, and keys. All markup comes from the server.
const $ = (selector, within = document) => within.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];
const main = $("main"), notice = $(".notice");
const OLD = "This page is no longer kept up to date. If the viewer was started again, this link is old: open the one that it printed.";
const LOST = "The viewer does not answer, so this page may be out of date. Trying again.";
const MOST_MISSES = 10;

// What the reader has unfolded or typed stays, and a sub-agent's box is patched by itself.
const callbacks = {
  beforeAttributeUpdated: name => name !== "open",
  beforeNodeMorphed: node => !node.matches?.(".inner, textarea, input:not([type=hidden])"),
};

// Whether the reader waits at the end of a conversation, and is not busy with something there.
function isFollowing() {
  const isInView = node => node.getBoundingClientRect().bottom > 0;
  return $(".live") && !$(".request") && getSelection().isCollapsed
    && innerHeight + scrollY >= document.body.scrollHeight - 80
    && !all("details[open], :is(input, textarea):focus").some(isInView);
}

async function patch(box) {
  const live = box.dataset.live, url = new URL(live, location);
  if (box === main && isFollowing()) url.searchParams.set("follow", 1);
  const response = await fetch(url);
  if (response.status === 403 || response.status >= 500) throw response;
  const text = await response.text();
  // The reader may have asked for something else meanwhile.
  if (response.status === 204 || box.dataset.live !== live) return;
  const page = $("main", new DOMParser().parseFromString(text, "text/html"));
  const fresh = box === main ? page : $(".runs, .problem", page), follows = isFollowing();
  // A sub-agent's ids begin with that of the step which holds it, so that none is there twice.
  const holder = box.closest("li[id]");
  if (holder) for (const node of fresh.querySelectorAll("[id]")) node.id = `${holder.id}-${node.id}`;
  else main.className = page.className;
  box.dataset.live = page.dataset.live;
  Idiomorph.morph(box, [...fresh.childNodes], { morphStyle: "innerHTML", callbacks });
  if (follows) scrollTo(0, document.body.scrollHeight);
}

function say(text, isProblem) {
  notice.textContent = text;
  notice.classList.toggle("problem", isProblem);
  if (!isProblem) setTimeout(() => notice.textContent === text && notice.replaceChildren(), 6000);
}

async function keepUp(misses = 0) {
  const began = Date.now();
  try {
    if (!document.hidden) {
      for (const box of all("[data-live]")) await patch(box);
      if (misses) notice.replaceChildren();
      misses = 0;
    }
  } catch (problem) {
    const isOver = problem.status === 403 || ++misses >= MOST_MISSES;
    say(isOver ? OLD : LOST, true);
    document.body.classList.toggle("stale", isOver);
    if (isOver) return;
  }
  // A page that is slow to draw is asked for less often.
  setTimeout(keepUp, Math.max(1000, 3 * (Date.now() - began)) * (1 + misses / 4), misses);
}
setTimeout(keepUp, 1000);

// If it fails, `keepUp` meets the same trouble and says so.
const patchNow = box => patch(box).catch(() => {});

addEventListener("load", () => {
  const target = $(".target mark") ?? $(".target");
  if (target) target.scrollIntoView({ block: target.offsetHeight > innerHeight ? "start" : "center" });
  else if ($(".runs")) scrollTo(0, document.body.scrollHeight);
  // So that the arrow keys scroll it, and Tab need not pass the whole conversation first.
  $(".request")?.focus({ preventScroll: true });
});

addEventListener("toggle", ({ target }) => {
  if (!target.matches(".child")) return;
  const inner = $(":scope > .inner", target);
  inner.replaceChildren();
  delete inner.dataset.live;
  if (!target.open) return;
  inner.dataset.live = $(":scope > a", target).href;
  patchNow(inner);
}, true);

addEventListener("click", event => {
  if (event.target.id !== "more") return;
  event.preventDefault();
  history.replaceState(null, "", main.dataset.live = event.target.href);
  // With the focus on the link, the browser would scroll to keep that in view.
  event.target.blur();
  patchNow(main);
});

addEventListener("submit", async event => {
  const form = event.target, box = form.closest("[data-live]");
  if (form.method !== "post") return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, event.submitter));
  main.inert = true;
  try {
    const response = await fetch(form.action, { method: "POST", body });
    say(await response.text(), !response.ok);
    if (response.ok) form.reset();
    await patchNow(box);
  } catch {
    say("The viewer did not answer, so this may not have been stored.", true);
  }
  // The next call's button may have slid under the pointer, where a double click would press it.
  setTimeout(() => main.inert = false, 500);
});

addEventListener("keydown", event => {
  if (event.target.matches("input, textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { KeyJ: 1, KeyK: -1 }[event.code];
  if (step) {
    const stops = all(".rows a, th a, .group > summary, .run h2 a, .saw").filter(node => node.offsetParent);
    const at = stops.indexOf(stops.includes(document.activeElement) ? document.activeElement : $(".target .saw"));
    (at < 0 ? stops.find(node => node.getBoundingClientRect().top > 50) : stops[at + step])?.focus();
  } else if (event.key === "Escape") {
    $(".close")?.click();
  } else if (event.key === "/" && $("[type=search]")) {
    event.preventDefault();
    $("[type=search]").focus();
  }
});
