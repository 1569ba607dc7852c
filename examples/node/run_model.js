// Usage: node run_model.js MODEL SIZE...
// Runs a model from `onnxshift lower` on one float32 input of that shape, and prints its first output.
const ort = require("onnxruntime-node");

async function main(path, ...sizes) {
  const session = await ort.InferenceSession.create(path);
  const shape = sizes.map(Number);
  const values = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, index) => Math.sin(index));
  const outputs = await session.run({ [session.inputNames[0]]: new ort.Tensor("float32", values, shape) });
  console.log(outputs[session.outputNames[0]].data.join("\n"));
}

main(...process.argv.slice(2));
