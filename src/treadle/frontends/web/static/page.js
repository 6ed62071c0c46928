// Keeps the page current, sends its forms, and saves what is half written. The server draws everything.
const root = document.body.dataset.root;
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const UNREACHABLE = "Treadle cannot be reached. Check that “treadle web” is running. What you have written is kept.";
const SIGNED_OUT = "This browser is signed out. Open the address that “treadle web” prints.";

function toast(text, failed = false) {
  byId("toast").textContent = text;
  byId("toast").className = failed ? "failed" : "";
  clearTimeout(toast.timer);
  if (!failed) toast.timer = setTimeout(toast, 4000 + 50 * text.length, "");
}

async function request(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response || response.status > 500) throw new Error(UNREACHABLE);
  if (response.status === 401) throw new Error(SIGNED_OUT);
  if ([403, 500].includes(response.status)) throw new Error(await response.text());
  return response;
}

async function load(url, headers) {
  const response = await request(url, { headers });
  const page = parse(await response.text());
  if (response.status >= 400) throw new Error(page.getElementById("problem").textContent);
  return { page: response.ok && page, tag: response.headers.get("ETag") };
}

// Drafts

const FIELDS = ":is(textarea, input, select)[id]";
const draftKey = (id) => `draft ${location.pathname.slice(root.length)} ${id}`;

function restoreDrafts(within) {
  for (const field of all(FIELDS, within)) {
    const saved = localStorage.getItem(draftKey(field.id));
    if (saved) field[field.type === "checkbox" ? "checked" : "value"] = saved;
  }
  for (const button of all("button[data-line]", within)) if (localStorage.getItem(draftKey(placeOf(button)))) openComment(button);
}

addEventListener("input", ({ target }) => {
  if (target.id) localStorage.setItem(draftKey(target.id), target.type === "checkbox" && !target.checked ? "" : target.value);
});

addEventListener("reset", ({ target: form }) => {
  for (const field of all(FIELDS, form)) localStorage.removeItem(draftKey(field.id));
  if (!form.matches(".comment")) return;
  form.previousElementSibling.firstChild.focus();
  form.remove();
});

// Live regions: a child is replaced only when the server draws it differently, so that reading is not disturbed.

const drawn = new WeakMap();
const atEnd = () => innerHeight + scrollY > document.body.scrollHeight - 80;
const toEnd = () => scrollTo(0, document.body.scrollHeight);

function update(region, fresh) {
  const wanted = [...fresh.children];
  const old = new Map([...region.children].map((child) => [child.id, child]));
  // The log is sent only its latest entries. Those before them stay, unless there is a gap.
  const first = region.dataset.live === "log" && wanted.find((child) => child.id !== "earlier");
  let last = null;
  if (first && old.has(first.id)) {
    wanted.splice(0, wanted.indexOf(first));
    last = old.get(first.id).previousElementSibling;
  }
  const ids = new Set(wanted.map((child) => child.id));
  const next = () => (last ? last.nextElementSibling : region.firstElementChild);
  for (let child of wanted) {
    while (next() && !ids.has(next().id)) next().remove();
    const before = old.get(child.id);
    drawn.set(child, child.outerHTML);
    if (before && drawn.get(before) === drawn.get(child)) child = before;
    else if (before) replace(before, child);
    if (next() !== child) region.insertBefore(child, next());
    if (child !== before) prepare(child);
    last = child;
  }
  while (next()) next().remove();
  region.toggleAttribute("data-busy", fresh.hasAttribute("data-busy"));
}

function replace(before, after) {
  const [folds, freshFolds] = [before, after].map((each) => [each, ...all("details", each)]);
  folds.forEach((fold, index) => "chosen" in fold.dataset && freshFolds[index] && choose(freshFolds[index], fold.open));
  const focused = all("a, button, summary", before).indexOf(document.activeElement);
  const id = before.contains(document.activeElement) && document.activeElement.id;
  before.replaceWith(after);
  (id ? byId(id) : all("a, button, summary", after)[focused])?.focus({ preventScroll: true });
}

function choose(fold, open) {
  fold.dataset.chosen = "";
  fold.open = open;
}

async function refresh() {
  if (!byId("board") && !byId("log")) return;
  const turn = (refresh.turn = {});
  const { page, tag } = await load(location.href, { "If-None-Match": refresh.tag ?? "" });
  if (!page || turn !== refresh.turn) return;
  refresh.tag = tag;
  const following = byId("log") && atEnd();
  for (const region of all("[data-live]")) update(region, page.getElementById(region.id));
  if (following) toEnd();
}

// What needs the user, on any screen

async function attend() {
  const threads = new Map(all("p", (await load(`${root}/attention`)).page).map((each) => [each.id, each]));
  const pressing = [...threads.values()].filter((each) => ["waiting", "interrupted", "failed"].includes(each.dataset.state));
  Object.assign(byId("needs"), { textContent: pressing.length, hidden: !pressing.length, title: "Threads that need you" });
  document.title = document.title.replace(/^(\(\d+\) )?/, pressing.length ? `(${pressing.length}) ` : "");
  const known = attend.known ?? threads;
  attend.known = threads;
  for (const { id, title, dataset, textContent } of pressing) {
    const was = known.get(id)?.dataset;
    if (was?.state !== dataset.state || was.prompt !== dataset.prompt) notify(id, `Needs you: ${title}`, textContent);
  }
  for (const { id, title, dataset } of known.values()) {
    if (dataset.state === "working" && ["done", undefined].includes(threads.get(id)?.dataset.state)) notify(id, `Finished: ${title}`, "");
  }
}

const worker = () => navigator.serviceWorker.register("/static/notifications.js");

async function notify(id, title, body) {
  if (window.Notification?.permission !== "granted" || (document.hasFocus() && location.pathname.endsWith(id))) return;
  (await worker()).showNotification(title, { body, tag: id, renotify: true, data: `${root}/threads/${id}` });
}

function repeat(task, seconds) {
  let timer;
  async function run() {
    const began = performance.now();
    const problem = await task().then(() => "", (error) => error.message);
    if (problem || run.failed) Object.assign(byId("offline"), { textContent: problem, hidden: !problem });
    run.failed = problem;
    clearTimeout(timer);
    timer = setTimeout(run, Math.max(1000 * seconds(), Math.min(5000, 4 * (performance.now() - began)))); // a slow server gets rest
  }
  document.addEventListener("visibilitychange", run);
  timer = setTimeout(run, 300);
}

// Long lists load as they come into view.

const watcher = new IntersectionObserver((seen) => seen.forEach((each) => each.isIntersecting && more(each.target)), { rootMargin: "400px" });

async function more(button) {
  if (button.ariaBusy === "true") return;
  button.ariaBusy = "true";
  try {
    const added = [...(await load(button.dataset.more)).page.body.children];
    const below = button.nextElementSibling;
    const top = below?.getBoundingClientRect().top;
    button.replaceWith(...added);
    if (below) scrollBy(0, below.getBoundingClientRect().top - top);
    added.forEach(prepare);
  } catch (error) {
    toast(error.message, true);
  }
  button.ariaBusy = "false";
}

function prepare(part) {
  for (const each of [part, ...all("[data-more], [data-wide]", part)]) {
    if (each.dataset.more) watcher.observe(each);
    if (each.matches("[data-wide]:not([data-chosen])")) each.open = innerWidth > 800;
  }
  for (const diff of all(".diff", part)) diff.querySelector("button")?.setAttribute("tabindex", 0); // arrow keys reach the rest
  restoreDrafts(part);
}

// Comments

function placeOf(button) {
  return `${button.closest(".file").dataset.path}:${button.dataset.line}${button.closest(".removed") ? " (a removed line)" : ""}`;
}

function openComment(button) {
  const row = button.parentElement;
  if (!row.nextElementSibling?.matches(".comment")) {
    const form = byId("comment").content.firstElementChild.cloneNode(true);
    form.elements.place.value = form.elements.text.id = placeOf(button);
    form.elements.line.value = row.lastChild.textContent.slice(1, -1);
    row.after(form);
    restoreDrafts(form);
  }
  return row.nextElementSibling.elements.text;
}

// Input

addEventListener("submit", async (event) => {
  event.preventDefault();
  const { target: form, submitter } = event;
  if (form.ariaBusy === "true" || (submitter?.dataset.confirm && !confirm(submitter.dataset.confirm))) return;
  const body = new URLSearchParams(new FormData(form, submitter));
  form.ariaBusy = "true";
  try {
    const response = await request(submitter?.getAttribute("formaction") ?? form.action, { method: "POST", body });
    const { notice, screen } = await response.json();
    if (!response.ok) throw new Error(notice);
    const typedMeanwhile = form.elements.text && form.elements.text.value !== body.get("text");
    if (!typedMeanwhile) form.reset();
    if (screen) {
      sessionStorage.notice = notice;
      return location.assign(root + screen);
    }
    toast(notice);
    form.closest("#asks")?.focus({ preventScroll: true }); // since the form is about to go
    await refresh();
    if (byId("log")) toEnd();
  } catch (error) {
    toast(error.message, true);
  } finally {
    form.ariaBusy = "false";
  }
});

addEventListener("click", async (event) => {
  const { target } = event;
  if (event.detail > 1 && target.matches(".prompt button")) event.preventDefault(); // a double click must not answer the next prompt
  if (target.closest("summary")) target.closest("details").dataset.chosen = "";
  if (target.matches("button[data-line]")) openComment(target).focus();
  if (target.matches("[data-more]")) more(target);
  if (target.matches("[data-back]")) history.back();
  if (target.id === "toast") toast("");
  if (target.id === "notify") {
    const granted = (await Notification.requestPermission()) === "granted";
    toast(granted ? "While this page is open, it tells you when a thread needs you or finishes." : "Allow notifications in the browser's site settings.");
    target.hidden = true;
    if (granted) worker();
  }
});

addEventListener("keydown", (event) => {
  const { target, key } = event;
  const plainEnter = target.id === "message" && !event.shiftKey && matchMedia("(pointer: fine)").matches;
  if (key === "Enter" && target.matches("textarea") && !event.isComposing && (event.ctrlKey || event.metaKey || plainEnter)) {
    event.preventDefault();
    target.form.requestSubmit();
  }
  if (key === "Escape") toast("");
  if (target.matches("button[data-line]") && ["ArrowUp", "ArrowDown"].includes(key)) {
    event.preventDefault();
    const lines = all("button[data-line]");
    lines[lines.indexOf(target) + (key === "ArrowUp" ? -1 : 1)]?.focus();
  }
});

if (root) {
  localStorage.root = root;
  for (const child of all("[data-live] > *")) drawn.set(child, child.outerHTML);
  if (byId("log")) {
    history.scrollRestoration = "manual";
    toEnd();
  }
  prepare(document.body);
  toast(sessionStorage.notice ?? "");
  sessionStorage.removeItem("notice");
  byId("notify").hidden = window.Notification?.permission !== "default";
  if (window.Notification?.permission === "granted") worker();
  repeat(refresh, () => (document.hidden ? 30 : document.querySelector("#head[data-busy]") ? 0.3 : 1.5));
  repeat(attend, () => 3);
} else if (location.pathname === "/" && !location.search && localStorage.root) {
  location.replace(`${localStorage.root}/`); // the cookie is sent only there
}
