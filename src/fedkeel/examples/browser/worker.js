// A device: it draws its own rows, and then asks for requests, trains and replies until the run ends.

import { Device } from "./fedkeel.mjs";

const SIDE = 8;
const KINDS = 4;
const ROWS = 100;
const PAUSE_MS = 250;
const MOST_STEPS = 10000;
const ROUND_AT = 40; // in a request's bytes

/** As in strokes.py, except that each tab has one kind more often than the others. */
function drawRows() {
  const below = (count) => Math.floor(Math.random() * count);
  const favourite = below(KINDS);
  const labels = Int32Array.from({ length: ROWS }, () => (Math.random() < 0.3 ? favourite : below(KINDS)));
  const pictures = Array.from(labels, (kind) => {
    const offset = below(5) - 2;
    return Array.from({ length: SIDE * SIDE }, (_, pixel) => {
      const y = Math.floor(pixel / SIDE);
      const x = pixel % SIDE;
      const fromTheMiddle = [y - SIDE / 2, x - SIDE / 2, y - x, y + x - SIDE + 1][kind];
      return (fromTheMiddle === offset ? 0.5 : 0) + 0.5 * Math.random();
    });
  });
  postMessage({ samples: pictures.slice(0, 16) });
  return { inputs: Float32Array.from(pictures.flat(), (pixel) => 4 * pixel - 1.25), labels };
}

class Unreachable extends Error {}

let token = null;

async function call(path, method = "GET", body = undefined) {
  try {
    const response = await fetch(path, { method, body, headers: token ? { Authorization: `Bearer ${token}` } : {} });
    // This example's back end forgets its logins when it is restarted.
    if (response.status === 401) token = null;
    if (!response.ok) throw new Error(`${path} gave ${response.status}`);
    return await response.arrayBuffer();
  } catch (error) {
    throw new Unreachable(error.message);
  }
}

const callForJson = async (...given) => JSON.parse(new TextDecoder().decode(await call(...given)));

const { inputs, labels } = drawRows();
let device = null;
let accepted = 0;
// The states after this device's last two accepted visits. A server that is resumed may ask for the last one again.
let states = [];
// A reply is sent until there is a receipt, since only that says whether to keep its state.
let unsent = null;

async function join() {
  device = await Device.load(await call("fedkeel.wasm"), await call("plan.bin"));
  const joined = await callForJson("join", "POST");
  token = joined.token;
  states = [];
  unsent = null;
  postMessage({ device: joined.device });
}

function train(request) {
  const round = new DataView(request).getUint32(ROUND_AT, true);
  const before = states.findLast((kept) => kept.round < round);
  postMessage({ activity: `Training for round ${round}.` });
  return { round, before, ...device.visit(request, inputs, labels, { state: before?.state, mostSteps: MOST_STEPS }) };
}

async function send({ round, before, reply, state, loss }) {
  const receipt = await callForJson("reply", "POST", reply);
  if (["accepted", "repeated"].includes(receipt.reason)) {
    states = [...(before ? [before] : []), { round, state }];
    accepted += 1;
  }
  postMessage({ activity: `Round ${round}: ${receipt.detail}`, accepted, loss: loss.toFixed(3) });
}

/** Whether the run goes on. */
async function showStatus() {
  const { status, round, rounds, replies, needed, accuracy } = await callForJson("status");
  postMessage({
    progress: round / rounds,
    round: `${round} of ${rounds}`,
    replies: status === "running" ? `${replies} of ${needed}` : "–",
    accuracy: accuracy === null ? "–" : `${(100 * accuracy).toFixed(1)}%`,
  });
  if (status !== "running") postMessage({ activity: `The run has ended: ${status}.` });
  return status === "running";
}

for (;;) {
  try {
    if (!token) await join();
    if (!unsent) {
      const request = await call("request", "POST");
      if (request.byteLength) unsent = train(request);
    }
    if (unsent) await send(unsent);
    unsent = null;
    if (!(await showStatus())) break;
  } catch (error) {
    const mayPass = error instanceof Unreachable;
    postMessage({ activity: `${mayPass ? "Waiting for the server" : "It stopped"}: ${error.message}` });
    if (!mayPass) break;
  }
  await new Promise((resume) => setTimeout(resume, PAUSE_MS));
}
