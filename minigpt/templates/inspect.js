const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const SHORT = 64; // pieces of a text that each show their loss
const LABELLED = 48; // rows of a map that each have a label
const cut = (text, most) => ([...text].length > most ? [...text].slice(0, most).join("") + "…" : text);
const visible = (text) => text.replaceAll("\n", "↵");
const name = (text) => (text.is_held_out ? `Held-out text, ${text.tokens + 1} tokens` : cut(text.text, 40));
const range = (count) => Array.from({ length: count }, (_, number) => String(number));

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.append(text, ...children); // as text, never as markup
  return made;
}

function showLosses() {
  const scaling = data.scalings[$("scaling").selectedIndex];
  const shown = data.texts.map((text) => {
    const isLong = text.pieces.length > SHORT;
    const pieces = element("div", "");
    let place = 1;
    for (const piece of text.pieces) {
      if (place < data.training_length && place + piece.tokens >= data.training_length && text.tokens >= data.training_length)
        pieces.append(element("b", " [the training length ends here] "));
      place += piece.tokens;
      const loss = piece.loss[scaling];
      const span = isLong ? element("span", piece.text) : element("span", visible(piece.text), element("small", loss.toFixed(1)));
      Object.assign(span, { className: "piece", title: `${loss.toFixed(2)} nats` });
      span.style.background = `rgba(230, 120, 20, ${Math.min(0.8, loss / piece.tokens / 14)})`;
      pieces.append(span);
    }
    Object.assign(pieces, { className: "pieces", dir: "auto", tabIndex: 0 });
    const nats = text.nats[scaling];
    const rest = ` in ${text.tokens} tokens, ${(nats / Math.LN2 / Math.max(1, text.bytes)).toFixed(2)} bits per byte`;
    const total = element("p", text.is_held_out ? "Held-out text: " : "", element("b", `${nats.toFixed(2)} nats`), rest);
    return Object.assign(element("div", total, pieces), { className: isLong ? "long" : "" });
  });
  $("texts").replaceChildren(...shown);
  for (const figure of document.querySelectorAll("figure"))
    figure.style.display = figure.dataset.scaling === scaling ? "" : "none";
}

// A map holds one byte for each cell on or below its diagonal, on a logarithmic scale.
function chosenMap() {
  const map = data.maps[$("text").selectedIndex];
  const side = map.queries.length;
  const heads = map.levels[$("scaling").selectedIndex][$("layer").selectedIndex].map(atob);
  const chosen = $("head").selectedIndex ? [heads[$("head").selectedIndex - 1]] : heads;
  function weight(row, column) {
    const levels = chosen.map((head) => head.charCodeAt((row * (row + 1)) / 2 + column));
    return levels.reduce((sum, level) => sum + (level ? data.faintest ** (1 - level / 255) : 0), 0) / chosen.length;
  }
  const margin = map.step === 1 && side <= LABELLED ? 230 : 130;
  return { ...map, side, weight, margin, size: ($("map").width - margin) / side };
}

function showMap() {
  const { side, weight, margin, size, step, labels } = (current = chosenMap());
  const pen = $("map").getContext("2d");
  pen.reset();
  for (let row = 0; row < side; row++)
    for (let column = 0; column <= row; column++) {
      pen.fillStyle = `hsl(203 90% ${97 - 78 * Math.sqrt(weight(row, column))}%)`;
      pen.fillRect(Math.floor(margin + column * size), Math.floor(row * size), Math.ceil(size), Math.ceil(size));
    }
  const hasWords = step === 1 && side <= LABELLED;
  const every = hasWords ? 1 : Math.ceil(side / 8);
  Object.assign(pen, { fillStyle: "#1b1b1b", textAlign: "right", textBaseline: "middle" });
  pen.font = `${Math.min(42, size * every * 0.85)}px system-ui, sans-serif`;
  for (let at = 0; at < side; at += every) {
    const [label, middle] = [hasWords ? cut(visible(labels[at]), 12) : String(at * step), (at + 0.5) * size];
    pen.fillText(label, margin - 12, Math.max(middle, hasWords ? 0 : 20), margin - 16);
    pen.save();
    pen.translate(margin + middle, side * size + 12);
    pen.rotate(-Math.PI / 2);
    pen.fillText(label, 0, 0, margin - 16);
    pen.restore();
  }
  const isPast = labels.length > data.training_length;
  if (isPast) {
    pen.strokeStyle = "#d55e00";
    pen.lineWidth = 3;
    pen.setLineDash([12, 10]);
    pen.moveTo(margin, (data.training_length / step) * size);
    pen.lineTo(margin + (side - data.training_length / step) * size, side * size);
    pen.stroke();
  }
  $("about").textContent =
    "Each row is a query, and shows how it shares its attention among the keys so far. Darker is more." +
    (step > 1 ? ` A column sums ${step} keys, and one query in ${step} is shown.` : "") +
    (isPast ? " Keys below the dashed line are further back than any was in training." : "");
  $("reading").textContent = "Point at a cell to read it.";
}

function read(event) {
  const { side, weight, margin, size, step, labels, queries } = current;
  const scale = $("map").width / $("map").clientWidth;
  const [row, column] = [event.offsetY * scale, event.offsetX * scale - margin].map((x) => Math.floor(x / size));
  if (column < 0 || column > row || row >= side) return;
  const keys = labels.slice(column * step, (column + 1) * step).join("");
  $("reading").textContent =
    `“${visible(labels[queries[row]])}” at ${queries[row]} gives about ${(100 * weight(row, column)).toPrecision(2).replace("1.0e+2", "100")}% ` +
    `of its attention to “${cut(visible(keys), 60)}” at ${column * step}.`;
}

let current;
const layers = data.maps[0].levels[0].length;
const heads = data.maps[0].levels[0][0]?.length ?? 0;
const options = { scaling: data.scalings, text: data.texts.map(name), layer: range(layers), head: ["mean of all", ...range(heads)] };
for (const [id, names] of Object.entries(options)) {
  $(id).append(...names.map((text) => element("option", text)));
  if (layers) $(id).addEventListener("change", showMap);
}
$("scaling").addEventListener("change", showLosses);
showLosses();
if (layers) {
  for (const kind of ["pointermove", "pointerdown"]) $("map").addEventListener(kind, read);
  showMap();
} else {
  $("about").textContent = "This model gives no attention weights.";
  $("map").remove();
}
