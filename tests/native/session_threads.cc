// For ThreadSanitizer: `session_threads LIBRARY MODEL`. Eight threads call one new session of ONNX Runtime,
// each with a shape of its own. The model has the input `input`, [N, 8, H, W], and the output `output`.
#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <future>

namespace {

std::vector<float> run(Ort::Session& session, int index) {
  const int64_t shape[] = {1 + index % 2, 8, 4 + 3 * index, 30 - index};
  Ort::Value input = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape, 4);
  const size_t count = input.GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t i = 0; i < count; ++i) input.GetTensorMutableData<float>()[i] = std::sin(double(i));
  const char *input_name = "input", *output_name = "output";
  const auto results = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
  const float* y = results[0].GetTensorData<float>();
  return {y, y + results[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

}  // namespace

int main(int, char** arguments) {
  Ort::Env env;
  Ort::SessionOptions options;
  // The runtime is not instrumented, so the locks of its thread pool and its arena would be invisible.
  options.SetIntraOpNumThreads(1).DisableCpuMemArena().RegisterCustomOpsLibrary(arguments[1]);
  for (int round = 0; round < 5; ++round) {
    options = options.Clone();
    // Whether a clone has our ops already depends on the runtime. Either way this must work.
    options.RegisterCustomOpsLibrary(arguments[1]).RegisterCustomOpsLibrary(arguments[1]);
    Ort::Session session(env, arguments[2], options);
    std::vector<std::future<std::vector<float>>> results;
    for (int index = 0; index < 8; ++index) {
      results.push_back(std::async(std::launch::async, run, std::ref(session), index));
    }
    for (int index = 0; index < 8; ++index) {
      if (results[index].get() != run(session, index)) return 1;
    }
  }
}
