#include "support/tiny_models.h"

#include "jobs/synth/synth.h"
#include "models/h3/family.h"
#include "models/qwen/family.h"

namespace halfbyte::test {

models::SynthModel tiny_qwen3() {
  models::SynthModel model{.config = Json::parse(R"({"model_type": "qwen3", "vocab_size": 150, "hidden_size": 192,
      "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "tie_word_embeddings": true, "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1})",
                                                 "test")};
  model.tensors = models::qwen::tensors_of(models::qwen::Config::read(model.config), "model.");
  for (nn::TensorSpec& spec : model.tensors) {
    if (spec.role != nn::TensorRole::projection) spec.init.deviation = 0.1F;
  }
  return model;
}

TinyModels::TinyModels() {
  constexpr models::h3::Config kDenoiser{
      .hidden = 256, .blocks = 4, .refiner_blocks = 1, .heads = 2, .ffn = 256, .text_width = 64};
  jobs::synth(tiny_qwen3(), language);
  jobs::synth(models::h3::describe_h3(kDenoiser), denoiser);
  jobs::synth(models::h3::describe_h3_lora(kDenoiser, 8), lora);
}

const TinyModels& tiny_models() {
  static const TinyModels kModels;
  return kModels;
}

LoadOptions load_options(const Backend& backend, int threads) {
  return {.device = name_of(backend.device), .kernels = std::string(name_of(backend.kernels)), .threads = threads};
}

H3SampleOptions tiny_clip(uint64_t seed) {
  return {.width = 32, .height = 32, .frames = 5, .steps = 1, .seed = seed, .text_tokens = 3};
}

}  // namespace halfbyte::test
