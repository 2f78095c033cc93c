// Photos and maps on canvases. Nothing reads pixels back, which a page opened from disk may not do.

const bytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const palettes = data.palettes.map(bytes);
const CANVAS_SIDE = 384;
const SMOOTH_SIDE = 96;
let opacity = data.alpha;

// Levels are interpolated before they are coloured: blending colours would invent some that mean nothing.
function colourSketch(sketch, signed) {
  const levels = bytes(sketch.levels), palette = palettes[Number(signed)];
  const width = sketch.width, height = levels.length / width;
  const between = (pixel, cells) => {
    const at = Math.min(Math.max(((pixel + 0.5) * cells) / SMOOTH_SIDE - 0.5, 0), cells - 1);
    return [Math.floor(at), Math.ceil(at), at % 1];
  };
  const mix = (from, to, share) => from + (to - from) * share;
  const columns = Array.from({ length: SMOOTH_SIDE }, (_, x) => between(x, width));
  const image = new ImageData(SMOOTH_SIDE, SMOOTH_SIDE), pixels = image.data;
  for (let y = 0, at = 0; y < SMOOTH_SIDE; y++) {
    const [above, below, down] = between(y, height);
    const row = Array.from({ length: width }, (_, x) => mix(levels[above * width + x], levels[below * width + x], down));
    for (const [left, right, across] of columns) {
      const colour = 3 * Math.round(mix(row[left], row[right], across));
      for (let channel = 0; channel < 3; channel++) pixels[at++] = palette[colour + channel];
      pixels[at++] = 255;
    }
  }
  const canvas = element("canvas", { width: SMOOTH_SIDE, height: SMOOTH_SIDE });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const loadPicture = (src) =>
  new Promise((resolve) => {
    if (!src) return resolve(null);
    const image = element("img", { onload: () => resolve(image), onerror: () => resolve(null), src });
  });

// Draws the photo with `map` on it, if one is given. `sharp` allows a saved picture in place of the sketch.
async function drawMap(canvas, details, map, sharp) {
  const [width, height] = details.size, method = map && data.methods[map.method];
  const scale = CANVAS_SIDE / Math.max(width, height);
  canvas.width = Math.max(1, Math.round(width * scale));
  canvas.height = Math.max(1, Math.round(height * scale));
  const photo = await loadPicture(details.photo);
  const saved = map && (!photo || (sharp && method.fine)) && (await loadPicture(map.files.overlay ?? map.files.heatmap));
  const colours = map?.sketch && !saved && !map.flags.includes("blank") && colourSketch(map.sketch, method.signed);
  const rectangle = ([left, top, right, bottom]) => [left, top, right - left, bottom - top].map((side) => side * scale);
  const whole = [0, 0, canvas.width, canvas.height], seen = rectangle(details.box);
  const context = canvas.getContext("2d");
  canvas.paint = () => {
    context.globalAlpha = 1;
    context.fillStyle = "#777";
    context.fillRect(...whole);
    if (photo) context.drawImage(photo, ...whole);
    if (map) {
      context.beginPath();
      context.rect(...whole);
      context.rect(...seen);
      context.fillStyle = "rgb(0 0 0 / 0.65)";
      context.fill("evenodd");
      // An overlay has the run's own opacity baked in, and cannot be made stronger.
      context.globalAlpha = saved && map.files.overlay ? Math.min(1, opacity / (data.alpha || 1)) : opacity;
      if (saved) context.drawImage(saved, ...whole);
      if (colours) context.drawImage(colours, ...seen);
    }
    context.globalAlpha = 1;
    context.strokeStyle = "#fff";
    context.lineWidth = 2;
    if (sharp) for (const box of details.boxes) context.strokeRect(...rectangle(box));
  };
  canvas.paint();
}

function setOpacity(value) {
  opacity = value;
  for (const slider of $$(".opacity")) slider.value = value;
  for (const canvas of $$("canvas")) canvas.paint?.();
}
