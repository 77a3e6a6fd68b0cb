// The worker trains and talks to the server. This only shows what it says, and always as text.

const element = (id) => document.getElementById(id);

function draw(pixels) {
  const side = Math.sqrt(pixels.length);
  const canvas = Object.assign(document.createElement("canvas"), { width: side, height: side });
  const greys = Uint8ClampedArray.from([...pixels].flatMap((pixel) => [...Array(3).fill(255 * pixel), 255]));
  canvas.getContext("2d").putImageData(new ImageData(greys, side), 0, 0);
  return canvas;
}

const worker = new Worker("worker.js", { type: "module" });
worker.onerror = (error) => (element("activity").textContent = `It stopped: ${error.message ?? "no worker"}`);
worker.onmessage = ({ data: { samples, progress, ...texts } }) => {
  if (samples) element("samples").replaceChildren(...samples.map(draw));
  if (progress !== undefined) element("progress").value = progress;
  for (const [id, text] of Object.entries(texts)) element(id).textContent = text;
};
