// One download of what `predict` wrote for each sample. It needs no service, so it works after that has stopped.
const bytesOf = base64 => Uint8Array.from(atob(base64), letter => letter.charCodeAt(0));

// Tables of one name become one. A column that some samples lack stays empty for them.
function joined(tables) {
  const columns = [...new Set(tables.flatMap(([header]) => header))];
  const rows = tables.flatMap(([header, ...body]) => body.map(row => columns.map(name => row[header.indexOf(name)] ?? "")));
  const cell = text => /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  return new TextEncoder().encode([columns, ...rows].map(row => row.map(cell).join(",") + "\r\n").join(""));
}

// As in `predict`, masks mirror the folders below the one that all samples share, and namesakes keep their suffixes.
function masksOf(items) {
  let shared = folderOf(items[0]?.path ?? "");
  while (!items.every(item => item.path.startsWith(shared))) shared = folderOf(shared.slice(0, -1));
  const placeOf = item => folderOf(item.path) + item.for_page.mask.stem, taken = new Set();
  const namesakes = grouped(items, item => placeOf(item).toLowerCase());
  return items.map(item => {
    let place = namesakes.get(placeOf(item).toLowerCase()).length > 1 ? item.path : placeOf(item);
    while (taken.has(place.toLowerCase())) place += "_";
    taken.add(place.toLowerCase());
    return [place.slice(shared.length) + item.for_page.mask.suffix, bytesOf(item.for_page.mask.content)];
  });
}

const CRC_TABLE = Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});
const crc32 = bytes => ~bytes.reduce((crc, byte) => CRC_TABLE[(crc ^ byte) & 255] ^ (crc >>> 8), -1);

// A ZIP file without compression, as masks are compressed already.
function zipped(files) {
  const two = number => [number & 255, (number >>> 8) & 255], four = number => [...two(number), ...two(number >>> 16)];
  const now = new Date(), time = now.getHours() << 11 | now.getMinutes() << 5;
  const day = (now.getFullYear() - 1980) << 9 | (now.getMonth() + 1) << 5 | now.getDate();
  const body = [], directory = [], version = two(20), utf8 = two(0x800);
  let offset = 0;
  for (const [text, content] of files) {
    const name = new TextEncoder().encode(text), size = four(content.length);
    const facts = [version, utf8, two(0), two(time), two(day), four(crc32(content)), size, size, two(name.length), two(0)].flat();
    body.push(Uint8Array.from([...four(0x04034b50), ...facts, ...name]), content);
    directory.push(Uint8Array.from([...four(0x02014b50), ...version, ...facts, ...Array(10).fill(0), ...four(offset), ...name]));
    offset += body.at(-2).length + content.length;
  }
  const count = two(files.length), length = four(new Blob(directory).size);
  return new Blob([...body, ...directory, Uint8Array.from([four(0x06054b50), four(0), count, count, length, four(offset), two(0)].flat())]);
}

function download(answered) {
  const items = [...answered].sort((a, b) => byName(a.path, b.path));
  const tables = grouped(items.flatMap(item => Object.entries(item.for_page.tables)), ([name]) => name);
  const files = [...tables].map(([name, parts]) => [name, joined(parts.map(([, rows]) => rows))]);
  const masks = masksOf(items.filter(item => item.for_page.mask));
  const [name, content] = files.length + masks.length > 1 ? ["predictions.zip", zipped([...files, ...masks])] : files[0];
  const href = URL.createObjectURL(new Blob([content]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
