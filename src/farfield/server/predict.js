// Sending the bundles, and the grid of their answers.
const AT_ONCE = MODEL.scans ? 2 : 4;  // requests
const REVIEW = "Needs review", STRANGE = "Unfamiliar", NOTED = "Has a note", REFUSED = "Refused", LOST = "Not answered";
const ATTENTION = [LOST, REFUSED, REVIEW, STRANGE, NOTED];
const NO_ANSWER = "The service did not answer: see whether it still runs, and whether the files are still there.";
const queue = [], names = new Set(), chosen = { kind: null, tag: null };
let entries = [], visible = [], styles = [], sending = 0, drops = 0, reading = 0, unsaved = false, drawing = false;
const tagged = tag => entries.filter(entry => entry.tags.includes(tag));
const answered = () => entries.filter(entry => entry.item.for_page);

function post(route, options, request) {
  // An address with a password in it cannot be fetched, so the page's own is not the base.
  const address = new URL(`page/${route}`, location.origin + location.pathname);
  address.search = new URLSearchParams({ model: MODEL.digest, ...options });
  return fetch(address, { method: "POST", ...request, headers: { "X-Requested-With": "Farfield", ...request.headers } });
}

// The service's items for a bundle. It throws where sending the bundle again might help.
async function itemsOf(bundle, route = "answers") {
  const body = new FormData();
  for (const { name, file } of bundle.files) body.append("files", file, name);
  const response = await post(route, { among_others: Boolean(bundle.amongOthers) }, { body }).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (Array.isArray(reply)) return reply;
  if (response?.status === 503 && response.headers.has("Retry-After") && reply) {  // its queue is full
    await new Promise(resume => setTimeout(resume, 1000));
    return itemsOf(bundle, route);
  }
  if (response?.status !== 413) throw new Error(reply?.detail ?? NO_ANSWER);
  return [{ path: bundle.name, error: reply?.detail ?? "The proxy in front of the service takes no upload of this size: raise its limit." }];
}

// `place` is the item's among those of its bundle.
function add(item, { bundle, place, failure = REFUSED } = {}) {
  const shown = item.for_page;
  const marks = [item.review === true && !MODEL.reviewsAll && REVIEW, item.unfamiliar && STRANGE, item.input_notes && NOTED];
  const entry = { item, bundle, place, words: shown?.words ?? failure, kinds: shown?.kinds ?? [], tags: shown ? marks.filter(Boolean) : [failure] };
  if (shown) {
    shown.slices = shown.slices.map(addressOf);
    styles.push(shown.style);
    unsaved = true;
  }
  entry.tile = element("button", { className: `tile${shown ? shown.flagged ? " flagged" : "" : " failed"}`, onclick: () => view(entry) },
    shown && element("span", { className: "thumbnail" },
      element("img", { loading: "lazy", src: shown.slices[shown.first_slice], alt: "", onload: fitting(shown) })),
    element("strong", {}, entry.words),
    element("small", {}, item.path),
    ...(shown ? entry.tags.map(tag => element("span", { className: "tag" }, tag)) : [failure === REFUSED && element("span", { className: "cause" }, item.error)]));
  entries.push(entry);
}

// Each full set of samples is judged, and the latest ones when nothing waits. A warning stays.
async function judgeSite() {
  const latest = styles.slice(-MODEL.recent), total = answered().length;
  if (styles.length >= 2 * MODEL.recent) styles = latest;
  const request = { body: JSON.stringify(latest), headers: { "Content-Type": "application/json" } };
  const found = await post("site", {}, request).then(response => response.json()).catch(() => ({}));
  if (!found.differs) return;
  byId("judged").textContent = `Taken together, ${latest.length < total ? `${latest.length} of these` : `these ${total}`} ${MODEL.samples}`;
  byId("site").hidden = false;
}

async function sendNext() {
  if (!queue.length || sending >= AT_ONCE) return;
  const bundle = queue.shift();
  sending += 1;
  const items = await itemsOf(bundle).catch(error => add({ path: bundle.name, error: error.message }, { bundle, failure: LOST }));
  items?.forEach((item, place) => add(item, { bundle, place }));
  sending -= 1;
  if (!(queue.length + sending) || (items?.some(item => item.for_page) && styles.length % MODEL.recent === 0)) judgeSite();
  sendNext();
  redraw();
}

function send(bundles) {
  for (const bundle of bundles) queue.push(bundle);
  for (let request = 0; request < AT_ONCE; request++) sendNext();
  redraw();
}

// A drop that repeats an earlier name gets a folder of its own, so that names stay distinct in the download.
async function take(found) {
  const number = ++drops;
  reading += 1;
  try {
    let files = await found;
    if (files.some(({ name }) => names.has(name))) files = files.map(({ name, file }) => ({ name: `drop-${number}/${name}`, file }));
    for (const { name } of files) names.add(name);
    files.sort((a, b) => byName(a.name, b.name));
    const bundles = await bundlesOf(files, (done, all) => { byId("status").textContent = `Sorting the files: ${done} of ${all}.`; });
    if (!bundles.length) throw new Error("it holds no files");
    send(bundles);
  } catch (error) {
    add({ path: `Drop ${number}`, error: `What you dropped cannot be used (${error.message}): choose the files again.` });
  }
  reading -= 1;
  redraw();
}

function attention({ item, tags }) {
  return item.for_page?.flagged ? -1 : Math.min(ATTENTION.length, ...tags.map(tag => ATTENTION.indexOf(tag)));
}

const ORDERS = {
  name: entry => Number(entry.tags.includes(LOST)),
  attention,
  rising: entry => entry.item.for_page?.figure ?? Infinity,
  falling: entry => -(entry.item.for_page?.figure ?? -Infinity),
};

// Only what is out of place moves, so that the focus stays where it is.
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

const filters = new Map();
function filter(field, value, count) {
  const key = JSON.stringify([field, value]);
  const onclick = () => {
    Object.assign(chosen, value === null ? { kind: null, tag: null } : { [field]: chosen[field] === value ? null : value });
    draw();
  };
  const button = filters.get(key) ?? filters.set(key, element("button", { onclick })).get(key);
  button.textContent = `${value ?? "All"} (${count})`;
  button.setAttribute("aria-pressed", value === null ? chosen.kind === null && chosen.tag === null : chosen[field] === value);
  return button;
}

function draw() {
  const waiting = queue.length + sending, done = answered().length, lost = tagged(LOST);
  const counts = [[tagged(REFUSED).length, "refused"], [lost.length, "not answered"], [waiting, "waiting"]];
  byId("status").textContent = [`${done} answered`, ...counts.filter(([count]) => count).map(pair => pair.join(" "))].join(", ") + ".";
  Object.assign(byId("progress"), { hidden: !waiting, max: entries.length + waiting || 1, value: entries.length });
  Object.assign(byId("download"), { hidden: !done, textContent: done > 1 ? `Download the ${done} answers` : "Download the answer" });
  Object.assign(byId("trouble"), { hidden: !lost.length, textContent: lost.at(-1)?.item.error ?? "" });
  byId("retry").hidden = !lost.length;
  byId("choices").hidden = entries.length < 2;

  if (!tagged(chosen.tag).length) chosen.tag = null;
  const kinds = [...grouped(entries.flatMap(entry => entry.kinds), kind => kind)].sort(([a], [b]) => byName(a, b));
  arrange(byId("filters"), [
    filter("kind", null, entries.length),
    ...kinds.map(([kind, all]) => filter("kind", kind, all.length)),
    ...ATTENTION.filter(tag => tagged(tag).length).map(tag => filter("tag", tag, tagged(tag).length)),
  ]);
  const rank = ORDERS[byId("sort").value];
  visible = entries
    .filter(({ kinds, tags }) => (chosen.kind === null || kinds.includes(chosen.kind)) && (chosen.tag === null || tags.includes(chosen.tag)))
    .sort((a, b) => rank(a) - rank(b) || byName(a.item.path, b.item.path));
  byId("none").hidden = visible.length || !entries.length;
  arrange(byId("answers"), visible.map(entry => entry.tile));
  if (viewed) showPlace();
}

function redraw() {
  if (!drawing) setTimeout(() => { drawing = false; draw(); }, Math.min(1000, entries.length));
  drawing = true;
}

for (const input of [byId("files"), byId("folder")]) {
  input.onchange = () => {
    take([...input.files].map(file => ({ name: file.webkitRelativePath || file.name, file })));
    input.value = "";
  };
}
document.ondragstart = () => false;  // or a picture of the page could be dropped on it
document.ondragover = event => { event.preventDefault(); byId("drop").className = "over"; };
document.ondragleave = () => { byId("drop").className = ""; };
document.ondrop = event => {
  event.preventDefault();
  byId("drop").className = "";
  const dropped = [...event.dataTransfer.items].filter(item => item.kind === "file").map(item => {
    const entry = item.webkitGetAsEntry(), file = item.getAsFile();
    return entry ? filesOf(entry) : [{ name: file.name, file }];
  });
  if (dropped.length) take(Promise.all(dropped).then(found => found.flat()));
};
byId("sort").onchange = draw;
byId("retry").onclick = () => {
  const lost = tagged(LOST);
  entries = entries.filter(entry => !entry.tags.includes(LOST));
  send(lost.map(entry => entry.bundle));
};
byId("download").onclick = () => {
  download(answered().map(entry => entry.item));
  unsaved = false;
};
window.onbeforeunload = event => {
  if (unsaved || queue.length + sending + reading + tagged(LOST).length) event.preventDefault();
};
