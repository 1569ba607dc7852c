// Runs a model with onnxshift's kernels: `run_model LIBRARY MODEL`.
// The model has one float32 input of a fixed shape. It gets a sine wave, and the first output is printed.
#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <cstdio>

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: run_model LIBRARY MODEL");
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);  // the only line that concerns onnxshift
  Ort::Session session(env, arguments[2], options);

  Ort::AllocatorWithDefaultOptions allocator;
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  Ort::Value input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  const size_t inputs = input.GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t i = 0; i < inputs; ++i) input.GetTensorMutableData<float>()[i] = std::sin(double(i));

  const auto input_name = session.GetInputNameAllocated(0, allocator);
  const auto output_name = session.GetOutputNameAllocated(0, allocator);
  const char *input_names[] = {input_name.get()}, *output_names[] = {output_name.get()};
  const auto results = session.Run(Ort::RunOptions(), input_names, &input, 1, output_names, 1);
  const size_t outputs = results[0].GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t i = 0; i < outputs; ++i) std::printf("%.9g\n", results[0].GetTensorData<float>()[i]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
