"use strict";
// The next pictures are loaded ahead, so a key shows one at once. Answers are sent in order behind it, until they arrive.
const KEYS = "1234567890abcdefghijklmnpqrtvwxyz"; // o, s and u are taken
const SHOWN_OF_A_GROUP = 17, FROM_A_PROXY = [502, 504], SURE_NUMBER = /^-?\d{1,9}([.,]\d{1,2})?$/;
const $ = id => document.getElementById(id), kind = document.querySelector("main").dataset.kind, typed = $("typed");

// The name is stored only while the page is away, so that a reload keeps it and a duplicated tab gets its own.
const tab = sessionStorage.tab || crypto.getRandomValues(new Uint32Array(2)).join("");
const unsent = [], cards = new Map(), thumbnails = new Map(), opened = new Set();
let state = null, hand = [], correcting = null, shown = null, sending = false, said = {}, problemUntil = 0;

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function tell(id, text) {
  $(id).hidden = !text;
  if ($(id).textContent !== (text || "")) $(id).textContent = text || "";
}

function arrange(parent, children) {
  const same = parent.children.length === children.length && children.every((each, at) => parent.children[at] === each);
  if (!same) parent.replaceChildren(...children);
}

async function call(route, body, options = {}) {
  const post = {method: "POST", headers: {"Content-Type": "application/json", "X-Requested-With": "Farfield"}, body: JSON.stringify(body), ...options};
  const reply = await fetch(route, body && post).catch(() => null);
  if (!reply || FROM_A_PROXY.includes(reply.status)) throw new Error("The service does not answer.");
  const content = await reply.json().catch(() => null);
  if (!reply.ok) throw new Error(typeof content?.detail === "string" ? content.detail : `The service failed (${reply.status}).`);
  return content;
}

const about = (route, sample) => `labels/${route}?sample=${encodeURIComponent(sample)}`;
const isWaiting = () => unsent.some(action => action.waits);

// Talking to the service

async function send() {
  if (sending) return;
  sending = true;
  await takeTurns().finally(() => { sending = false; });
}

async function takeTurns() {
  do {
    const action = unsent[0], holding = [...unsent.map(each => each.sample).filter(Boolean), ...hand];
    if (action?.kind === "undo") action.sample ??= state.last?.sample ?? "";
    try {
      state = await call("labels/turn", {tab, labeller: $("labeller").value.replace(/\s+/g, " "), holding, correcting, action});
    } catch (error) {
      const count = unsent.length === 1 ? "Your last answer is" : `Your last ${unsent.length} answers are`;
      tell("unsaved", `${error.message} ${unsent.length ? `${count} not saved yet. ` : ""}Keep this page open: it tries again by itself.`);
      break;
    }
    tell("unsaved", "");
    if (action) settle(unsent.shift());
    hand = state.hand.filter(sample => !unsent.some(each => each.sample === sample && !each.waits));
    draw();
    refreshOverview();
    refreshScore();
  } while (unsent.length);
}

function settle(action) {
  if (state.problem) {
    tell("problem", state.problem);
    problemUntil = action.waits ? 0 : Date.now() + 5000; // someone who types quickly must still see it
    Object.assign(cards.get(action.sample) ?? {}, {overtaken: null, toldOf: state.versions[action.sample]});
  } else if (action.waits) {
    correcting = null;
    cards.delete(action.sample);
  }
}

function act(what, given = []) {
  if (!state || (what !== "undo" && (!shown || isWaiting() || (what !== "skip" && shown.problem)))) return;
  if (Date.now() > problemUntil) tell("problem", "");
  if (what === "undo") {
    unsent.push({kind: what, waits: true});
  } else {
    // What the service may well refuse stays on show until it has answered.
    const waits = Boolean(correcting) || what === "other" || (what === "label" && kind === "number" && !SURE_NUMBER.test(given[0]));
    unsent.push({kind: what, sample: shown.sample, version: cards.get(shown.sample)?.overtaken ?? shown.version, given, waits});
    if (!waits) hand = hand.filter(sample => sample !== shown.sample);
  }
  draw();
  send();
}

function figure(caption, src) {
  return element("figure", {}, element("img", {src, alt: `The sample to label. ${caption}`}), element("figcaption", {}, caption));
}

async function loadCard(sample) {
  const slot = cards.get(sample) || {}, version = state.versions[sample];
  if (slot.loading || (slot.card && [undefined, slot.askedAt, slot.card.version].includes(version))) return;
  cards.set(sample, Object.assign(slot, {loading: true}));
  try {
    const card = await call(about("card", sample));
    const figures = card.pictures.map(each => figure(...each));
    await Promise.all(figures.map(each => each.firstChild.decode()));
    // Someone else has answered while it was on show. The next key was meant for the earlier version, and is refused.
    const isOvertaken = slot.card && ["label", "labeller", "time"].some(each => card[each] !== slot.card[each]);
    if (isOvertaken && card.version !== slot.toldOf) slot.overtaken ??= slot.card.version;
    Object.assign(slot, {card: {...card, sample, figures}, askedAt: version, loading: false});
    draw();
  } catch {
    slot.loading = false; // the next turn tries again
  }
}

// The sample on show

function draw() {
  const wanted = [correcting, ...hand].filter(Boolean), before = shown;
  for (const sample of cards.keys()) if (!wanted.includes(sample)) cards.delete(sample);
  shown = cards.get(wanted[0])?.card ?? null;
  (shown ? wanted : wanted.slice(0, 1)).forEach(loadCard);
  const isOver = !wanted.length && !unsent.length;
  $("pictures").classList.toggle("loading", !shown);
  if (shown || isOver) arrange($("pictures"), shown?.figures ?? []);
  $("scrolling").hidden = !(shown?.slices > 1);
  if (shown?.slices > 1 && shown !== before) {
    $("scrolling").firstChild.textContent = `Go through all ${shown.slices} slices`;
    Object.assign($("slice"), {max: shown.slices - 1, value: shown.slices >> 1});
  }
  $("sample").textContent = shown?.sample ?? "";
  tell("none-left", isOver && (state.elsewhere ? "The remaining samples are on show in other tabs." : "No sample is left to label."));
  tell("unusable", shown?.problem);
  const was = shown?.label ? (kind === "file" ? "accepted" : `labelled ${shown.label}`) : "skipped";
  tell("correcting", correcting && shown && `This one was ${was}${shown.labeller && ` by ${shown.labeller}`}${/^\d/.test(shown.time) ? ` on ${shown.time}` : ""}. A new answer replaces that.`);
  if (kind === "file") {
    $("images").textContent = shown?.images.join("\n") ?? "";
    $("outline").textContent = shown?.outline ?? "";
    tell("outline-state", shown && !shown.problem && (shown.draft ? "It is still as the model drew it." : "It has been corrected."));
  }
  drawChoices();
  if (shown && (shown.sample !== before?.sample || shown.label !== before.label)) resetForm();
  for (const button of document.querySelectorAll("#choices > button, #other, #save")) button.disabled = isOver || Boolean(shown?.problem);
  $("skip").disabled = isOver;
  $("undo").disabled = !state.last && !unsent.length;
  $("back").hidden = !correcting;
  drawStatus();
}

// A scan first shows a few of its slices, and a finding may lie between them.
$("slice").oninput = async () => {
  const card = shown;
  const sources = await (card.all ??= call(about("slices", card.sample))).catch(error => {
    card.all = null;
    tell("problem", error.message);
  });
  if (!sources || card !== shown) return;
  const at = $("slice").valueAsNumber, caption = `Slice ${at + 1} of ${card.slices}`;
  card.figures = [figure(caption, sources[at])];
  draw();
};

function drawChoices() {
  if ($("choices").dataset.names === JSON.stringify(state.choices)) return;
  $("choices").dataset.names = JSON.stringify(state.choices);
  $("choices").replaceChildren(...state.choices.map((name, at) => {
    const control = kind === "one"
      ? element("button", {type: "button", value: name, onclick: () => act("label", [name])})
      : element("input", {type: "checkbox", value: name});
    const words = KEYS[at] ? [element("kbd", {ariaHidden: "true"}, KEYS[at]), " ", name] : [name];
    if (KEYS[at]) control.dataset.key = control.ariaKeyShortcuts = KEYS[at];
    if (kind !== "one") return element("label", {className: "button"}, control, " ", ...words);
    control.append(...words);
    return control;
  }));
}

function resetForm() {
  for (const control of $("choices").querySelectorAll("button, input")) {
    control[kind === "one" ? "ariaPressed" : "checked"] = shown.names.includes(control.value);
  }
  if (typed) typed.value = kind === "number" ? shown.label : "";
  if (kind === "one") $("naming").hidden = true;
  if (document.activeElement === $("labeller")) return;
  (kind === "number" ? typed : $("answer")).focus({preventScroll: true});
  if (kind === "number") typed.select();
}

function drawStatus() {
  const {last, labelled, model, notices} = state;
  const words = said.sample === last?.sample && said.words ? ` The model said “${said.words}”.` : "";
  const name = last?.sample.split("/").pop();
  tell("previous", last && (!last.label ? `You skipped ${name}.` : kind === "file" ? `You accepted the outline of ${name}.` : `You labelled ${name} as ${last.label}.${words}`));
  tell("count", `${labelled} labelled`);
  tell("model", model);
  if ($("notices").textContent !== notices.join("")) $("notices").replaceChildren(...notices.map(each => element("p", {className: "notice"}, each)));
}

// The gallery, the rounds and the score

/** Makes a function that runs `work` whenever `key` has changed, one call at a time and with a rest between them. */
function follower(key, work) {
  let done = null, running = false;
  return async function follow() {
    if (running || done === key()) return;
    running = true;
    const started = key(), succeeded = await work().then(() => true, () => false);
    if (succeeded) done = started;
    await new Promise(resolve => setTimeout(resolve, 250));
    running = false;
    if (succeeded) follow();
  };
}

let gallery = [], rounds = null;
const refreshOverview = follower(() => state.revision, async () => {
  const overview = await call("labels/overview");
  if (rounds !== overview.rounds) $("rounds").innerHTML = rounds = overview.rounds;
  document.querySelector('[data-post="labels/rounds"]').disabled = Boolean($("adapting"));
  gallery = overview.gallery;
  drawGallery();
});

const refreshScore = follower(() => state.revision + state.last?.sample, async () => {
  const sample = state.last?.sample ?? "";
  const reply = await call(`labels/score?last=${encodeURIComponent(sample)}`).catch(error => {
    $("score").replaceChildren(element("p", {className: "alert"}, error.message));
    throw error;
  });
  $("score").innerHTML = reply.score;
  said = {sample, words: reply.said};
  drawStatus();
});

function thumbnail(heading, [sample, version, label]) {
  const key = JSON.stringify([heading, sample, version, label]);
  if (!thumbnails.has(key)) {
    const image = element("img", {loading: "lazy", alt: "", src: `${about("thumbnail", sample)}&version=${version}`});
    const caption = element("span", {}, element("bdi", {}, kind === "number" && label ? label : sample.split("/").pop()));
    thumbnails.set(key, element("button", {type: "button", title: sample, onclick: () => correct(sample)}, image, caption));
  }
  return thumbnails.get(key);
}

const groups = new Map();
function drawGallery() {
  $("gallery").hidden = !gallery.some(([, members]) => members.length);
  arrange($("groups"), gallery.map(([heading, members]) => {
    if (!groups.has(heading)) {
      const more = element("button", {type: "button", onclick: () => { opened.add(heading); drawGallery(); }});
      const title = element("h3", {}, heading || "Skipped", " ", element("small"));
      groups.set(heading, {more, section: element("section", {}, title, element("div", {className: "members"}))});
    }
    const {more, section} = groups.get(heading), all = opened.has(heading) || members.length <= SHOWN_OF_A_GROUP + 1;
    section.querySelector("small").textContent = `(${members.length})`;
    more.textContent = `Show all ${members.length}`;
    const listed = members.slice(0, all ? undefined : SHOWN_OF_A_GROUP).map(each => thumbnail(heading, each));
    arrange(section.lastChild, all ? listed : [...listed, more]);
    return section;
  }));
}

function correct(sample) {
  correcting = sample;
  tell("problem", "");
  draw();
  scrollTo(0, 0);
}

// Keys and buttons

$("answer").onsubmit = event => {
  event.preventDefault();
  if (typed && !typed.value.trim()) return typed.focus();
  const given = typed ? [typed.value.trim()] : [...$("choices").querySelectorAll(":checked")].map(each => each.value);
  act(kind === "one" ? "other" : "label", given);
};
$("skip").onclick = () => act("skip");
$("undo").onclick = () => act("undo");
$("back").onclick = () => correct(null);
if (kind === "one") $("other").onclick = () => { $("naming").hidden = false; typed.focus(); };

document.onclick = async ({target}) => {
  if (!target.dataset.post) return;
  target.disabled = true;
  await call(target.dataset.post, {}).catch(error => {
    tell("problem", error.message);
    $("problem").scrollIntoView({block: "nearest"});
    target.disabled = false;
  });
  await send();
  if (target.dataset.post === "labels/rounds") setTimeout(() => $("adapting")?.scrollIntoView({block: "nearest"}), 400);
};

document.onkeydown = event => {
  if (event.target.matches("input[type=text]")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target === $("labeller"))) $("answer").focus({preventScroll: true});
    if (event.key === "Escape" && kind === "one") $("naming").hidden = true;
    return;
  }
  const ownEnter = event.key === "Enter" && event.target.matches("a, button, summary");
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || ownEnter) return;
  const target = [...document.querySelectorAll("[data-key]")].find(each => each.dataset.key.toLowerCase() === event.key.toLowerCase());
  if (target && !target.hidden) {
    event.preventDefault();
    target.click();
  } else if (kind === "number" && /^[\d.,-]$/.test(event.key)) {
    typed.focus();
  }
};

$("labeller").value = localStorage.labeller || "";
$("labeller").oninput = () => { localStorage.labeller = $("labeller").value; };
onbeforeunload = event => { if (unsent.length) event.preventDefault(); };
onpageshow = () => { sessionStorage.removeItem("tab"); send(); };
onpagehide = () => { sessionStorage.tab = tab; call("labels/leave", {tab}, {keepalive: true}).catch(() => {}); };
addEventListener("focus", send); // as when someone comes back from correcting an outline
setInterval(send, 1000);
