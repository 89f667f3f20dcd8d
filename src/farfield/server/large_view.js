// One answer at a time: its picture or all of its slices, and what the answer means.
const byId = id => document.getElementById(id);
const SIDES = { L: "left", R: "right", P: "back", A: "front", I: "feet", S: "head" };
const UNFAMILIAR = "Unfamiliar: it looks unlike what the model learned from, so check the answer.";
const addressOf = jpeg => URL.createObjectURL(new Blob([bytesOf(jpeg)], { type: "image/jpeg" }));  // may be kept on disk
let viewed = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// What gives a loaded picture's frame its true proportions.
function fitting({ stretch }) {
  return ({ target }) => target.parentElement.style.setProperty("--aspect", stretch * target.naturalWidth / target.naturalHeight);
}

// As in the words: whole percent, and never 0% or 100% for a share that is not.
function percent(share) {
  const edge = Math.min(share, 1 - share);
  return edge > 0 && edge < 0.02 ? `${(100 * Math.min(Math.max(share, 0.001), 0.999)).toFixed(1)}%` : `${Math.round(100 * share)}%`;
}

function bar([name, chance, threshold]) {
  const hasThreshold = threshold !== null;
  const value = element("span", { className: "value" }, element("strong", {}, percent(chance)),
    hasThreshold && element("small", {}, `threshold ${percent(threshold)}`));
  const track = element("span", { className: "bar" },
    element("span", { className: !hasThreshold || chance >= threshold ? "chance" : "", style: `width: ${100 * chance}%` }),
    hasThreshold && element("span", { className: "threshold", style: `left: ${100 * threshold}%` }));
  return element("tr", {}, element("td", {}, name), element("td", {}, element("div", { className: "estimate" }, value, track)));
}

function table(rows) {
  const text = value => String(typeof value === "number" && value % 1 ? Number(value.toPrecision(3)) : value);
  const line = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, {}, text(cell))));
  const head = element("thead", {}, line("th", Object.keys(rows[0])));
  const body = element("tbody", {}, ...rows.map(row => line("td", Object.values(row))));
  return element("div", { className: "scroll", tabIndex: 0 }, element("table", {}, head, body));
}

function details(item) {
  const alert = text => element("p", { className: "alert" }, text), shown = item.for_page;
  const name = element("p", { className: "note" }, item.path);
  if (!shown) return [name, alert(item.error)];
  return [
    name,
    item.unfamiliar && alert(UNFAMILIAR),
    ...(item.input_notes ?? []).map(note => alert(`This file ${note}.`)),
    ...shown.sentences.map(sentence => element("p", {}, sentence)),
    shown.bars.length && element("table", { className: "estimates" }, ...shown.bars.map(bar)),
    shown.rows.length && table(shown.rows),
  ].filter(Boolean);
}

// It is asked for only when it is wanted, and one at a time, so that leafing through answers queues nothing up.
let explaining = false;
async function fetchHeatMaps() {
  const entry = viewed;
  if (!byId("heat").checked || !entry.item.for_page || entry.heatMaps || entry.heatTrouble || explaining) return;
  explaining = true;
  try {
    const item = (await itemsOf(entry.bundle, "heat-maps"))[entry.place];
    if (!item.for_page) throw new Error(item.error);
    entry.heatMaps = item.for_page.heat_maps.map(([name, jpegs]) => ({ name, slices: jpegs.map(addressOf) }));
  } catch (error) {
    entry.heatTrouble = `The heat map could not be made. ${error.message}`;
  }
  explaining = false;
  showHeatChoices();
}

function showHeatChoices() {
  const maps = byId("heat").checked && viewed.heatMaps || [];
  byId("heat-of").replaceChildren(...maps.map(({ name }) => element("option", {}, name)));
  byId("heat-of").hidden = maps.length < 2;
  if (viewed.item.for_page) showSlice();
  fetchHeatMaps();
}

function showSlice() {
  const { slices, sides, marked, mask } = viewed.item.for_page, at = byId("slice").valueAsNumber, isScan = slices.length > 1;
  const heat = viewed.heatMaps?.[byId("heat-of").selectedIndex];
  Object.assign(byId("picture"), { src: (heat?.slices ?? slices)[at], alt: viewed.item.path });
  byId("caption").textContent = [
    heat && `Colour shows what raised '${heat.name}', and yellow what raised it most. It is not an outline.`,
    !heat && byId("heat").checked && (viewed.heatTrouble ?? "The heat map is being made."),
    isScan && `Slice ${at + 1} of ${slices.length}. Scroll over it, or use the up and down keys.`,
    isScan && marked.length && `The red marks show the slices ${mask ? "with an outline" : "that mattered most"}.`,
    sides && `The patient's ${SIDES[sides[0]]} (${sides[0]}) is on the left of the screen.`,
    sides === null && "The file does not say which side is left.",
  ].filter(Boolean).join(" ");
}

function showPlace() {
  const at = visible.indexOf(viewed);
  byId("place").textContent = at < 0 ? "" : `${at + 1} of ${visible.length}`;
  byId("previous").disabled = at <= 0;
  byId("next").disabled = at === visible.length - 1;
}

function view(entry) {
  if (!entry) return;
  viewed = entry;
  const shown = entry.item.for_page;
  byId("words").textContent = entry.words;
  byId("words").className = !shown || shown.flagged ? "alert" : "";
  byId("details").replaceChildren(...details(entry.item));
  byId("viewer").hidden = !shown;
  if (shown) {
    const last = shown.slices.length - 1;
    byId("picture").onload = fitting(shown);
    byId("frame").querySelectorAll("span").forEach((mark, place) => { mark.textContent = shown.sides?.[place] ?? ""; });
    byId("scroller").hidden = !last;
    Object.assign(byId("slice"), { max: last, value: shown.first_slice });
    byId("marked").replaceChildren(...shown.marked.map(at => element("span", { style: `left: ${100 * at / last}%` })));
  }
  entry.heatTrouble = null;
  showHeatChoices();
  showPlace();
  if (!byId("large").open) byId("large").showModal();
}

function moveSlice(event, step) {
  if (!(viewed.item.for_page?.slices.length > 1)) return;
  event.preventDefault();
  byId("slice").valueAsNumber += step;
  showSlice();
}

const moveOn = step => view(visible[visible.indexOf(viewed) + step]);
byId("slice").oninput = byId("heat-of").onchange = showSlice;
byId("heat").onchange = () => {
  viewed.heatTrouble = null;
  showHeatChoices();
};
byId("frame").onwheel = event => moveSlice(event, Math.sign(event.deltaY));
byId("previous").onclick = () => moveOn(-1);
byId("next").onclick = () => moveOn(1);
byId("close").onclick = () => byId("large").close();
byId("large").onclose = () => viewed.tile.focus();
document.onkeydown = event => {
  if (!byId("large").open || event.target.matches("#slice, select, .scroll") || event.altKey || event.metaKey) return;
  if (event.key === "ArrowLeft" || event.key === "ArrowRight") moveOn(event.key === "ArrowLeft" ? -1 : 1);
  if (event.key === "ArrowDown" || event.key === "ArrowUp") moveSlice(event, event.key === "ArrowDown" ? 1 : -1);
};
