// The device runtime in a browser, a worker or Node. It needs fedkeel.wasm, which imports nothing. Build that with:
//
//   clang --target=wasm32-wasi -O3 -msimd128 -mexec-model=reactor -s fedkeel.c -o fedkeel.wasm

const ALIGNMENT = 16;
const PAGE = 65536;
// The sizes of fedkeel_input and fedkeel_output, in which every field has four bytes here.
const INPUT_BYTES = 68;
const OUTPUT_BYTES = 24;

/** `status` is a fedkeel_status. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.name = "Refusal";
    this.status = status;
  }
}

const isBytes = (value) => value == null || ArrayBuffer.isView(value) || value instanceof ArrayBuffer;
const isLimit = (value) => value === undefined || value === 0 || (typeof value === "number" && Math.fround(value) > 0);
const isCount = (value) => value === undefined || value === value >>> 0;
const OPTIONS = new Map([
  ["state", [isBytes, "bytes"]],
  ["entropy", [isBytes, "bytes"]],
  ["mostSteps", [isCount, "a whole number from 0 to 2^32 - 1"]],
  ["mostClip", [isLimit, "0 or a positive float32"]],
  ["leastNoise", [isLimit, "0 or a positive float32"]],
]);

/** An option that was overlooked or read as 0 could send a residual without its noise. */
function checked(options) {
  if (Object.prototype.toString.call(options) !== "[object Object]") throw new TypeError("The options should be an object.");
  for (const [name, value] of Object.entries(options)) {
    if (!OPTIONS.has(name)) throw new TypeError(`There is no option ${name}. There are ${[...OPTIONS.keys()].join(", ")}.`);
    const [fits, expected] = OPTIONS.get(name);
    if (!fits(value)) throw new TypeError(`The option ${name} should be ${expected}.`);
  }
  return options;
}

function bytesOf(data) {
  return ArrayBuffer.isView(data) ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : new Uint8Array(data);
}

export class Device {
  #exports;
  #plan;
  #base;
  #free;

  /** From the contents of fedkeel.wasm and of plan.bin. */
  static async load(wasm, plan) {
    const { instance } = await WebAssembly.instantiate(wasm);
    return new Device(instance.exports, plan);
  }

  constructor(exports, plan) {
    exports._initialize();
    this.#exports = exports;
    this.#free = exports.memory.buffer.byteLength;
    this.#plan = this.#put(plan);
    const model = this.#take(16);
    this.#base = this.#free;
    this.#check(exports.fedkeel_describe(...this.#plan, model));
    const [inputs, outputs, loss, parameters] = new Uint32Array(exports.memory.buffer, model, 4);
    this.model = { inputs, outputs, loss: ["cross_entropy", "mse", "bce"][loss], parameters };
  }

  /**
   * One visit. `inputs` are a Float32Array, or bytes if the plan takes those. `targets` are an Int32Array of labels
   * for cross-entropy, and otherwise a Float32Array. The options are `state`, `entropy`, `mostSteps`, `mostClip` and
   * `leastNoise`. Gives `{reply, state, degraded, loss, blockBytes}`.
   */
  visit(request, inputs, targets, options = {}) {
    const { state, entropy, mostSteps = 0, mostClip = 0, leastNoise = 0 } = checked(options);
    const exports = this.#exports;
    const areBytes = inputs instanceof Uint8Array || inputs instanceof Uint8ClampedArray;
    const Targets = this.model.loss === "cross_entropy" ? Int32Array : Float32Array;
    if (!(areBytes || inputs instanceof Float32Array) || !(targets instanceof Targets)) {
      throw new TypeError(`The inputs should be a Float32Array or Uint8Array, and the targets a ${Targets.name}.`);
    }
    this.#free = this.#base;
    const secret = entropy ?? crypto.getRandomValues(new Uint8Array(32));
    const parts = [request, state ?? [], secret, inputs, targets].map((part) => this.#put(part));
    const input = this.#take(INPUT_BYTES);
    const output = this.#take(OUTPUT_BYTES);
    this.#check(exports.fedkeel_memory(...this.#plan, ...parts[0], output));
    const [blockBytes] = new Uint32Array(exports.memory.buffer, output, 1);
    const block = this.#take(blockBytes);

    const memory = exports.memory.buffer;
    const rows = Math.floor(inputs.length / this.model.inputs);
    new Uint32Array(memory, input).set([...this.#plan, ...parts.flat(), rows, Number(areBytes), mostSteps]);
    new Float32Array(memory, input + INPUT_BYTES - 8).set([mostClip, leastNoise]);
    this.#check(exports.fedkeel_visit(input, block, blockBytes, output));
    const [reply, replySize, kept, keptSize, degraded] = new Uint32Array(memory, output, 5);
    return {
      reply: new Uint8Array(memory, reply, replySize).slice(),
      state: new Uint8Array(memory, kept, keptSize).slice(),
      degraded: degraded !== 0,
      loss: new Float32Array(memory, output, 6)[5],
      blockBytes,
    };
  }

  #take(size) {
    const memory = this.#exports.memory;
    const at = this.#free;
    this.#free += Math.ceil(size / ALIGNMENT) * ALIGNMENT;
    memory.grow(Math.max(0, Math.ceil((this.#free - memory.buffer.byteLength) / PAGE)));
    return at;
  }

  /** Gives its address and its size. */
  #put(data) {
    const bytes = bytesOf(data);
    const at = this.#take(bytes.length);
    new Uint8Array(this.#exports.memory.buffer).set(bytes, at);
    return [at, bytes.length];
  }

  #check(status) {
    if (status === 0) return;
    const text = new Uint8Array(this.#exports.memory.buffer, this.#exports.fedkeel_explain(status));
    throw new Refusal(new TextDecoder().decode(text.subarray(0, text.indexOf(0))), status);
  }
}
