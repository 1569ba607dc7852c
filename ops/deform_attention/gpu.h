// DeformAttention on a GPU.
#pragma once

#include "core/op.h"
#include "deform_attention/problem.h"

namespace onnxshift::gpu {

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Attributes& attributes) : attributes_(attributes) {}

  // Heads that are read in packs, with the softmax and the reference points; then heads that are not.
  static std::vector<Trial> trials() {
    const Trial::Input levels{{2, 2}, {4, 8, 2, 2}};
    return {{{{"points", Shape{7, 4}}, {"softmax", int64_t{1}}},
             {{{2, 36, 3, 24}},
              levels,
              {{2, 5, 3, 11, 2}},
              {{2, 5, 3, 11}},
              {{2}, {4, 0}},
              {{2, 5, 1, 2, 2}},
              {{1, 1, 3, 11, 2}}}},
            {{{"coordinates", std::string("grid")}},
             {{{1, 36, 2, 5}}, levels, {{1, 9, 2, 4, 2}}, {{1, 9, 2, 4}}}}};
  }

  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  AttentionAttributes attributes_;
};

}  // namespace onnxshift::gpu
