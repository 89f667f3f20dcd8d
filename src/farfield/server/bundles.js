// Splitting dropped files into bundles, each of which is one request. The service decides what the samples are,
// so a bundle may hold several; but the files of one sample must never be parted.
const CLUTTER = /(^|\/)(\.|~\$|readme(\.[^/]*)?$|(__macosx|@eadir)\/|(thumbs\.db|desktop\.ini|dicomdir)$)/i;
const SUFFIX = /(\.(nii|nrrd|nhdr|mha|mhd|raw|zraw|gz|png|jpe?g|jfif|tiff?|gif|bmp|webp|p[pg]m|avif|dcm|dicom|ima))+$/i;
const HEADER_BYTES = 2 ** 18;
const folderOf = name => name.slice(0, name.lastIndexOf("/") + 1);
const byName = new Intl.Collator("en", { numeric: true }).compare;

function grouped(things, keyOf) {
  const groups = new Map();
  for (const thing of things) {
    const key = keyOf(thing);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(thing);
  }
  return groups;
}

// A DICOM file's SeriesInstanceUID; "" if that cannot be found; null for any other file.
function seriesOf(bytes) {
  const view = new DataView(bytes), text = (at, length) => new TextDecoder("latin1").decode(bytes.slice(at, at + length));
  let at = text(128, 4) === "DICM" ? 132 : 0;
  if (!at && !(/^[\x02\x08]\0/.test(text(0, 2)) && text(0, 512).includes("1.2.840.10008."))) return null;
  for (let depth = 0; at + 12 <= bytes.byteLength;) {
    const tag = view.getUint16(at, true) * 0x10000 + view.getUint16(at + 2, true), kind = text(at + 4, 2);
    const explicit = tag < 0xfffe0000 && /^[A-Z]{2}$/.test(kind), long = explicit && /O.|SQ|U[CNRTV]|SV/.test(kind);
    const length = explicit && !long ? view.getUint16(at + 6, true) : view.getUint32(at + (long ? 8 : 4), true);
    at += long ? 12 : 8;
    if (!depth && tag >= 0x0020000e) return tag === 0x0020000e ? text(at, length).replace(/[\0 ]/g, "") : "";
    if (length === 0xffffffff) depth += 1;  // a sequence or an item, which runs to its end mark
    else if (tag === 0xfffee00d || tag === 0xfffee0dd) depth -= 1;
    else at += length;
  }
  return "";
}

function withoutModality(name) {
  if (MODEL.modalities.length < 2) return name;
  const words = [...MODEL.modalities].sort((a, b) => b.length - a.length).map(word => word.replace(/\W/g, "\\$&"));
  const whole = name.replace(/\/$/, ""), own = whole.slice(folderOf(whole).length);
  return folderOf(whole) + own.replace(/_\d{4}$/, "").replace(new RegExp(words.join("|"), "gi"), "");
}

// Each file is {name, file}, and each bundle {name, files, amongOthers}.
async function bundlesOf(given, onProgress) {
  const files = given.filter(({ name }) => !CLUTTER.test(name));
  const keyOf = name => withoutModality(name.replace(SUFFIX, "")).normalize().toLowerCase();
  if (!MODEL.scans && MODEL.modalities.length < 2) return files.map(each => ({ name: each.name, files: [each] }));

  const voxelFiles = new Map(), whole = new Set(), seen = new Set();
  for (const [done, each] of files.entries()) {
    onProgress(done, files.length);
    const start = await each.file.slice(0, HEADER_BYTES).arrayBuffer().catch(() => new ArrayBuffer(0));
    each.series = MODEL.scans ? seriesOf(start) : null;
    const named = /\.(mhd|nhdr)$/i.test(each.name) && new TextDecoder().decode(start).match(/^(?:ElementDataFile\s*=|data ?file:)(.+)$/im);
    if (named) voxelFiles.set(folderOf(each.name) + named[1].trim(), each.name);
    // A folder's DICOM files stay together if one of them could be any series' slice, or has another's name.
    if (each.series === "" || (each.series && seen.has(each.name))) whole.add(folderOf(each.name));
    seen.add(each.name);
  }
  const bundles = [...grouped(files, ({ name, series }) => {
    if (series === null) return keyOf(voxelFiles.get(name) ?? name);
    if (MODEL.modalities.length > 1) return `${keyOf(folderOf(name))}\0`;
    return `${folderOf(name)}\0${whole.has(folderOf(name)) ? "" : series}`;
  }).values()];
  const isSeries = bundle => bundle.length > 1 && bundle[0].series !== null;
  const series = grouped(bundles.filter(isSeries), bundle => folderOf(bundle[0].name));
  return bundles.map(bundle => ({
    name: bundle[0].name + (bundle.length > 1 ? ` and ${bundle.length - 1} more` : ""),
    files: bundle,
    amongOthers: series.get(folderOf(bundle[0].name))?.length > 1,
  }));
}

async function filesOf(entry) {
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), file: await new Promise((done, fail) => entry.file(done, fail)) }];
  const reader = entry.createReader(), found = [];
  for (let some; (some = await new Promise((done, fail) => reader.readEntries(done, fail))).length;) {
    for (const child of some) found.push(await filesOf(child));
  }
  return found.flat();
}
