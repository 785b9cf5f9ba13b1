const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const SHORT = 64; // the most pieces in a text that prints the loss under each
const MARGIN = 76; // pixels to the left of the map and below it, for its labels
const SMALLEST_LABEL = 11; // pixels. A map with smaller cells is labelled by position, not by token
const visible = (text) => text.replaceAll("\n", "↵");
const clamp = (number, least, most) => Math.max(least, Math.min(most, number));
const range = (count) => Array.from({ length: count }, (_, number) => String(number));

function cut(text, most) {
  const characters = [...text];
  if (characters.length <= most) return text;
  return characters.slice(0, most).join("") + "…";
}

// A string among the children goes in as text, never as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The handler of a key press: `targets` says where each key leads, and `go` goes there.
function followKey(event, targets, go) {
  const isShortcut = event.altKey || event.ctrlKey || event.metaKey; // such as Alt+← for Back
  if (event.key in targets && !isShortcut) {
    event.preventDefault(); // or the page would scroll too
    go(targets[event.key]);
  }
}

// The loss of each token

function showLosses() {
  const scaling = data.scalings[$("scaling").selectedIndex];
  $("texts").replaceChildren(...data.texts.map((text) => textWithLosses(text, scaling)));
  for (const figure of document.querySelectorAll("figure")) figure.hidden = figure.dataset.scaling !== scaling;
}

function textWithLosses(text, scaling) {
  const isLong = text.pieces.length > SHORT;
  const pieces = element("div", { className: "pieces", dir: "auto", role: "toolbar", ariaLabel: textName(text) });
  const reading = element("p", { className: "reading" });
  let place = 1;
  for (const piece of text.pieces) {
    if (place <= data.training_length && data.training_length < place + piece.tokens)
      pieces.append(element("b", {}, " [the training length ends here] "));
    const loss = piece.loss[scaling];
    const sentence = `“${visible(piece.text)}” at ${place} has a loss of ${loss.toFixed(2)} nats.`;
    const token = element("span", { className: "piece", tabIndex: -1, role: "img", ariaLabel: sentence });
    if (isLong) {
      token.append(piece.text.replaceAll("\n", "↵\n"));
    } else {
      token.append(visible(piece.text), element("small", {}, loss.toFixed(1)));
    }
    token.style.background = `rgba(230, 120, 20, ${Math.min(0.8, loss / piece.tokens / 14)})`;
    token.onfocus = token.onpointermove = () => (reading.textContent = sentence);
    pieces.append(token);
    place += piece.tokens;
  }
  if (text.pieces.length > 0) makeOneTabStop(pieces);

  const nats = text.nats[scaling];
  const bitsPerByte = nats / Math.LN2 / Math.max(1, text.bytes);
  const total = element("p", { className: "total" }, element("b", {}, `${nats.toFixed(2)} nats`));
  total.append(` in ${text.tokens} tokens, ${bitsPerByte.toFixed(2)} bits per byte`);
  if (text.is_held_out) total.prepend("Held-out text: ");
  const whole = element("div", {}, total, pieces, reading);
  whole.classList.toggle("long", isLong);
  return whole;
}

// Tab stops only at the token that last had the focus, and the arrow keys lead to the others.
function makeOneTabStop(pieces) {
  const tokens = [...pieces.querySelectorAll(".piece")];
  let at = 0;
  tokens[at].tabIndex = 0;
  pieces.addEventListener("focusin", (event) => {
    tokens[at].tabIndex = -1;
    at = Math.max(0, tokens.indexOf(event.target));
    tokens[at].tabIndex = 0;
  });
  pieces.addEventListener("keydown", (event) => {
    let right = 1;
    if (getComputedStyle(pieces).direction === "rtl") right = -1;
    const last = tokens.length - 1;
    const targets = { ArrowLeft: at - right, ArrowRight: at + right, ArrowUp: at - 10, ArrowDown: at + 10, Home: 0, End: last };
    followKey(event, targets, (target) => tokens[clamp(target, 0, last)].focus());
  });
}

function textName(text) {
  if (text.is_held_out) return "Held-out text";
  return cut(text.text, 40);
}

// Attention

let map; // the map that is drawn
let cell = [0, 0]; // the row and the column that were last read

// A map holds one byte for each cell on or below its diagonal, on a logarithmic scale.
function chosenMap() {
  const chosen = data.maps[$("text").selectedIndex];
  const side = chosen.queries.length;
  let heads = chosen.levels[$("scaling").selectedIndex][$("layer").selectedIndex].map(atob);
  if ($("head").selectedIndex > 0) heads = [heads[$("head").selectedIndex - 1]]; // The first choice is their mean.
  function weight(row, column) {
    let sum = 0;
    for (const head of heads) {
      const level = head.charCodeAt((row * (row + 1)) / 2 + column);
      if (level > 0) sum += data.faintest ** (1 - level / 255);
    }
    return sum / heads.length;
  }
  return { ...chosen, side, weight, size: ($("map").clientWidth - MARGIN) / side };
}

// The map is drawn at its size on the screen, so that its labels do not shrink on a phone.
function showMap() {
  map = chosenMap();
  const { side, weight, size, step, labels } = map;
  $("map").width = $("map").height = $("map").clientWidth * devicePixelRatio; // which also clears it
  const pen = $("map").getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (let row = 0; row < side; row++)
    for (let column = 0; column <= row; column++) {
      pen.fillStyle = `hsl(203 90% ${97 - 78 * Math.sqrt(weight(row, column))}%)`;
      pen.fillRect(Math.floor(MARGIN + column * size), Math.floor(row * size), Math.ceil(size), Math.ceil(size));
    }
  drawLabels(pen);
  $("about").textContent = "";
  if (step > 1) $("about").append(`A column sums ${step} keys, and one query in ${step} is shown. `);
  if (labels.length > data.training_length) {
    Object.assign(pen, { strokeStyle: "#d55e00", lineWidth: 2 });
    pen.setLineDash([6, 5]);
    pen.moveTo(MARGIN, (data.training_length / step) * size);
    pen.lineTo(MARGIN + (side - data.training_length / step) * size, side * size);
    pen.stroke();
    $("about").append("Keys below the dashed line are further back than any was in training.");
  }
  if (!$("marker").hidden) readCell(cell);
}

function drawLabels(pen) {
  const { side, size, step, labels } = map;
  let every = Math.ceil(side / 8);
  let label = (at) => String(at * step);
  if (step === 1 && size >= SMALLEST_LABEL) {
    every = 1;
    label = (at) => cut(visible(labels[at]), 10);
  }
  Object.assign(pen, { fillStyle: "#1b1b1b", textAlign: "right", textBaseline: "middle" });
  pen.font = `${Math.min(15, size * every)}px system-ui, sans-serif`;
  for (let at = 0; at < side; at += every) {
    const middle = (at + 0.5) * size;
    pen.fillText(label(at), MARGIN - 6, Math.max(middle, 7), MARGIN - 8);
    pen.save();
    pen.translate(MARGIN + middle, side * size + 6);
    pen.rotate(-Math.PI / 2);
    pen.fillText(label(at), 0, 0, MARGIN - 8);
    pen.restore();
  }
}

// Mark the cell, or the nearest one that the map has, and put its weight in words.
function readCell([row, column]) {
  const { side, weight, size, step, labels, queries } = map;
  row = clamp(row, 0, side - 1);
  column = clamp(column, 0, row);
  cell = [row, column];
  $("marker").hidden = false;
  $("marker").style.cssText = `top: ${row * size}px; left: ${MARGIN + column * size}px; width: ${size}px; height: ${size}px`;
  const keys = labels.slice(column * step, (column + 1) * step).join("");
  const percent = Number((100 * weight(row, column)).toPrecision(2));
  $("reading").textContent =
    `“${visible(labels[queries[row]])}” at ${queries[row]} gives about ${percent}% ` +
    `of its attention to “${cut(visible(keys), 40)}” at ${column * step}.`;
}

function readAtPointer(event) {
  const row = Math.floor(event.offsetY / map.size);
  const column = Math.floor((event.offsetX - MARGIN) / map.size);
  if (0 <= column && column <= row && row < map.side) readCell([row, column]);
}

function readAtKey(event) {
  const [row, column] = cell;
  const targets = {
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    Home: [row, 0],
    End: [row, row],
  };
  followKey(event, targets, (target) => {
    readCell(target);
    $("marker").scrollIntoView({ block: "nearest" });
  });
}

// The menus, and the first drawing

const layers = data.maps[0].levels[0];
const menus = {
  scaling: data.scalings,
  text: data.texts.map(textName),
  layer: range(layers.length),
  head: ["mean of all", ...range(layers[0]?.length ?? 0)],
};
for (const [id, names] of Object.entries(menus)) $(id).append(...names.map((name) => element("option", {}, name)));
$("scaling").addEventListener("change", showLosses);
showLosses();
if (layers.length > 0) {
  for (const id in menus) $(id).addEventListener("change", showMap);
  $("map").onpointermove = $("map").onpointerdown = readAtPointer;
  $("map").onkeydown = readAtKey;
  $("map").onfocus = () => readCell(cell);
  $("reading").textContent = "Point at a cell to read it, or reach the map with Tab and use the arrow keys.";
  showMap();
  new ResizeObserver(showMap).observe($("plot"));
} else {
  $("about").parentElement.textContent = "This model gives no attention weights.";
  $("attention").remove();
}
